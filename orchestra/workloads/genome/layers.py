"""What the two architectures and their objectives share."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from orchestra.workloads.genome.tokens import LOGITS, A, T


def is_base(tokens: Tensor) -> Tensor:
    return (tokens >= A) & (tokens <= T)


def complement(tokens: Tensor) -> Tensor:
    return torch.where(is_base(tokens), A + T - tokens, tokens)


class Embeddings(nn.Module):
    """The token table, which is also the output head."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(LOGITS, width)
        self.dropout = nn.Dropout(dropout)
        nn.init.normal_(self.word_embeddings.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.dropout(self.word_embeddings(tokens.long()))
        return embedded

    def logits(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.word_embeddings.weight)


class CausalConv(nn.Conv1d):
    """A short convolution of each channel with its own past, on (batch, length, channels)."""

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__(channels, channels, taps, groups=channels, padding=taps - 1)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.mT)[..., : input.shape[1]].mT


def run_layer(layer: nn.Module, recompute: bool, *inputs: Tensor) -> Tensor:
    if recompute and torch.is_grad_enabled():
        output: Tensor = checkpoint(layer, *inputs, use_reentrant=False)
    else:
        output = layer(*inputs)
    return output
