"""What the architectures and their objectives share."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from orchestra.workloads.genome.settings import GenomeModel
from orchestra.workloads.genome.tokens import LOGITS, PAD, A, N, T


def is_base(tokens: Tensor) -> Tensor:
    return (tokens >= A) & (tokens <= T)


def complement(tokens: Tensor) -> Tensor:
    return torch.where(is_base(tokens), A + T - tokens, tokens)


def as_read(tokens: Tensor, model: GenomeModel) -> Tensor:
    """The published Caduceus saw N as [PAD], though it is a position like any other."""
    return tokens.masked_fill(tokens == N, PAD) if model.is_caduceus else tokens


class Cache:
    """What a causal model keeps of its input, so that each further token costs one position.

    The first call may bring any number of tokens, and each later call brings one.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.kept: dict[Hashable, Tensor] = {}

    def joined(self, key: Hashable, new: Tensor) -> Tensor:
        """`new`, (batch, positions, ...), after all that came earlier under `key`."""
        if key not in self.kept:
            self.kept[key] = new.new_empty(len(new), self.capacity, *new.shape[2:])
        end = self.length + new.shape[1]
        self.kept[key][:, self.length : end] = new
        return self.kept[key][:, :end]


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
        length, taps = input.shape[1], self.kernel_size[0]
        if not torch.compiler.is_compiling():
            return super().forward(input.mT)[..., :length].mT
        # As a sum it is fused with its neighbours, and nothing is transposed.
        assert self.bias is not None
        past, total = nn.functional.pad(input, (0, 0, taps - 1, 0)), spread(self.bias, input)
        for tap, weight in enumerate(self.weight[:, 0].T.contiguous()):
            total = total + spread(weight, input) * past[:, tap : tap + length]
        return total.to(input.dtype)


def spread(vector: Tensor, like: Tensor) -> Tensor:
    """`vector`, for each position of `like`, in compiled code.

    On a CPU that code would sum its gradient a column at a time, and miss the cache at each row.
    """
    return _Spread.apply(vector, like.shape) if like.is_cpu else vector  # type: ignore[no-untyped-call]


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vector: Tensor, shape: torch.Size) -> Tensor:
        return vector.expand(shape).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rows = grad.flatten(0, -2)
        return (rows.new_ones(1, len(rows)) @ rows)[0].to(grad.dtype), None


def run_layer(layer: nn.Module, recompute: bool, *inputs: Tensor | Cache | None) -> Tensor:
    if recompute and torch.is_grad_enabled():
        output: Tensor = checkpoint(layer, *inputs, use_reentrant=False)
    else:
        output = layer(*inputs)
    return output
