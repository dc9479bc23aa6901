"""APC (Chung et al., 2019) and VQ-APC (Chung, Tang and Glass, 2020), with s3prl's tensor names."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from orchestra.workloads.audio.gru import GRU
from orchestra.workloads.audio.settings import AudioModel


class Output(NamedTuple):
    prediction: Tensor
    """`(rows, frames, bins)`: at each frame, a later one."""
    embedding: Tensor
    """`(rows, frames, width)`: the last layer's state, before it is quantised."""
    codes: Tensor | None
    """`(rows, frames)`: VQ-APC's choice at each frame."""


def valid_frames(length: Tensor, frames: int) -> Tensor:
    """`(rows, frames)`: true before each row's length."""
    return torch.arange(frames, device=length.device) < length[:, None]


def without_padding(features: Tensor, length: Tensor) -> Tensor:
    """Zeros in place of the padding. A masked loss alone would let a NaN into the gradient."""
    return torch.where(valid_frames(length, features.shape[1])[..., None], features, 0)


class Quantizer(nn.Module):
    """Replaces each state by one vector of a codebook, chosen by a Gumbel softmax."""

    def __init__(self, width: int, codes: int, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature
        self.vq_logits = nn.Linear(width, codes)
        self.codebook_CxE = nn.Linear(codes, width, bias=False)

    def forward(self, states: Tensor, uniform: Tensor | None) -> tuple[Tensor, Tensor]:
        chosen, codes = self.choose(states, uniform)
        return self.codebook_CxE(chosen), codes

    def choose(self, states: Tensor, uniform: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each frame's code, one-hot and as a number."""
        logits = self.vq_logits(states).float()
        if self.training:
            uniform = torch.rand_like(logits) if uniform is None else uniform
            logits = logits - (-uniform.clamp(min=2.0**-25).log()).log()
        codes = logits.argmax(-1)
        chosen = torch.zeros_like(logits).scatter_(-1, codes[..., None], 1.0)
        if self.training:
            soft = (logits / self.temperature).softmax(-1)
            chosen = chosen + (soft - soft.detach())  # The one-hot's value, the softmax's gradient.
        return chosen, codes


class APC(nn.Module):
    """One-way GRUs that predict a later frame; with `settings.codes`, through a codebook."""

    def __init__(self, bins: int, settings: AudioModel) -> None:
        super().__init__()
        width = settings.width
        self.rnn_layers = nn.ModuleList(
            GRU(width if layer else bins, width) for layer in range(settings.layers)
        )
        self.dropout = nn.Dropout(settings.dropout)
        self.vq_layers = nn.ModuleList(
            [Quantizer(width, settings.codes, settings.temperature)] if settings.codes else []
        )
        self.postnet = nn.Linear(width, bins)

    def forward(
        self, features: Tensor, length: Tensor | None = None, uniform: Tensor | None = None
    ) -> Output:
        """`features` is `(rows, frames, bins)`. `uniform`, `(rows, frames, codes)` in [0, 1), is
        the source of VQ-APC's noise in training; by default torch's generator is."""
        states = features if length is None else without_padding(features, length)
        for layer, gru in enumerate(self.rnn_layers):
            output = self.dropout(gru(states, length=length)[0])
            states = output + states if layer else output
        if not self.vq_layers:
            return Output(self.postnet(states), states, None)
        quantizer = self.vq_layers[0]
        assert isinstance(quantizer, Quantizer)
        chosen, codes = quantizer.choose(states, uniform)
        # Each code's prediction is found once, rather than at every frame that chose it.
        predictions = self.postnet.weight @ quantizer.codebook_CxE.weight
        return Output(nn.functional.linear(chosen, predictions, self.postnet.bias), states, codes)
