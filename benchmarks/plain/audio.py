"""APC and VQ-APC, on torch's GRU."""

from torch import nn
from torch.nn import functional

from orchestra.workloads.audio.model import Output


class APC(nn.Module):
    """For rows with no padding."""

    def __init__(self, ours):
        super().__init__()
        self.ours = ours

    def forward(self, features, length, uniform):
        states = features
        for layer, gru in enumerate(self.ours.rnn_layers):
            output = self.ours.dropout(nn.GRU.forward(gru, states)[0])
            states = output + states if layer else output
        if not self.ours.vq_layers:
            return Output(self.ours.postnet(states), states, None)
        (quantizer,) = self.ours.vq_layers
        noisy = quantizer.vq_logits(states) - (-uniform.clamp(min=2.0**-25).log()).log()
        soft = (noisy / quantizer.temperature).softmax(-1)
        codes = soft.argmax(-1)
        chosen = functional.one_hot(codes, soft.shape[-1]) - soft.detach() + soft
        return Output(self.ours.postnet(quantizer.codebook_CxE(chosen)), states, codes)
