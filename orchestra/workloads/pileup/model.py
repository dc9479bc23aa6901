"""The variant model of PEPPER r0.7."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from orchestra.workloads.pileup.settings import GENOTYPES, PileupModel

_ALLELE_PAIRS = 28


class Pepper(nn.Module):
    """From images of shape (rows, positions, features) to the genotypes' logits."""

    def __init__(self, positions: int, features: int, settings: PileupModel) -> None:
        super().__init__()
        width, linear = settings.width, settings.linear_width
        self.encoder = nn.LSTM(features, width, batch_first=True, bidirectional=True)
        self.decoder = nn.LSTM(2 * width, width, batch_first=True, bidirectional=True)
        # As published, there is no activation between these.
        self.linears = nn.Sequential(nn.Dropout(0.3), nn.Linear(2 * width * positions, linear))
        for dropout in (0.2, 0.2, 0.2, 0.5):
            self.linears.extend([nn.Dropout(dropout), nn.Linear(linear, linear)])
        self.genotype_head = nn.Linear(linear, len(GENOTYPES))
        # In no loss, but counted among the published model's parameters.
        self.base_head = nn.Linear(linear, _ALLELE_PAIRS)

    def encode(self, images: Tensor) -> Tensor:
        # In bf16, autocast would run cuDNN in fp16, whose gradients underflow with no loss scaling.
        in_bf16 = torch.get_autocast_dtype("cuda") == torch.bfloat16
        on_cuda = torch.autocast("cuda", enabled=False) if in_bf16 else nullcontext()
        # oneDNN has a half-precision LSTM for some CPUs only.
        with torch.autocast("cpu", enabled=False), on_cuda:
            states, final = self.encoder(images.float())
            states, _ = self.decoder(states, final)
        features: Tensor = self.linears(states.flatten(1))
        return features

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.genotype_head(self.encode(images))
        return logits
