"""PEPPER, on torch's LSTM, which is one fused kernel of oneDNN or cuDNN."""

from torch import nn


class Pepper(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.ours = ours

    def forward(self, images):
        states, final = nn.LSTM.forward(self.ours.encoder, images.float())
        states, _ = nn.LSTM.forward(self.ours.decoder, states, final)
        return self.ours.genotype_head(self.ours.linears(states.flatten(1)))
