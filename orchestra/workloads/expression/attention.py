"""Softmax attention that never holds the weights of all pairs of positions.

torch's fused kernel does that on a GPU, and on a CPU without dropout. With dropout it keeps every
weight and draws a number for each, so long rows take the way below, which draws only the gaps
between the dropped ones.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.amp.autocast_mode import custom_bwd, custom_fwd
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# Not cuDNN's, which makes a plan for every new shape: each batch has its own lengths.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SHORT_ROW = 256
_QUERY_CHUNK = 256


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, dropout: float) -> Tensor:
    """On (cells, heads, positions, width). `visible` is (cells, keys)."""
    if not dropout or not query.is_cpu or key.shape[-2] <= _SHORT_ROW:
        mask = visible[:, None, None]
        with sdpa_kernel(_KERNELS):
            return scaled_dot_product_attention(query, key, value, mask, dropout)
    apply = torch.compiler.disable(_in_chunks) if torch.compiler.is_compiling() else _in_chunks
    mixed: Tensor = apply(query, key, value, visible, dropout)
    return mixed


def _in_chunks(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, rate: float) -> Tensor:
    seed = int(torch.randint(2**62, ()))
    mixed: Tensor = _Attention.apply(query, key, value, visible, rate, seed)  # type: ignore[no-untyped-call]
    return mixed


def dropped(random: np.random.Generator, size: int, rate: float) -> Tensor:
    """The places below `size` at which independent trials with this chance come up."""
    expected, found, last = size * rate, [], -1
    while last < size:
        waits = random.standard_exponential(int(expected + 2 * math.sqrt(expected)) + 1)
        gaps = np.minimum(waits / -math.log1p(-rate), size).astype(np.int64) + 1
        found.append(last + gaps.cumsum())
        last = found[-1][-1]
    places = np.concatenate(found)
    return torch.from_numpy(places[: places.searchsorted(size)])


def _heads(query: Tensor, visible: Tensor) -> Iterator[tuple[tuple[int, int], Tensor]]:
    """Each cell and head that sees anything, and the keys that it sees."""
    for cell, mask in enumerate(visible):
        if len(seen := mask.nonzero()[:, 0]):
            yield from (((cell, head), seen) for head in range(query.shape[1]))


def _spans(query: Tensor) -> list[slice]:
    return [slice(at, at + _QUERY_CHUNK) for at in range(0, query.shape[-2], _QUERY_CHUNK)]


class _Attention(torch.autograd.Function):
    """In base 2, whose powers a CPU finds in half the time."""

    @staticmethod
    @custom_fwd(device_type="cpu", cast_inputs=torch.float32)  # type: ignore[untyped-decorator]
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, rate: float, seed: int
    ) -> Tensor:
        random, in_bits = np.random.default_rng(seed), query.shape[-1] ** -0.5 / math.log(2)
        mixed = query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[-1])
        mixed, log_totals = mixed.transpose(1, 2), query.new_zeros(*query.shape[:-1], 1)
        for head, seen in _heads(query, visible):
            keys = key[head].index_select(0, seen).mul_(in_bits).T.contiguous()
            values = value[head].index_select(0, seen).div_(1 - rate)
            for span in _spans(query):
                scores = query[head][span] @ keys
                peak = scores.amax(-1, keepdim=True)
                total = scores.sub_(peak).exp2_().sum(-1, keepdim=True)
                scores.view(-1).index_fill_(0, dropped(random, scores.numel(), rate), 0)
                torch.div(scores @ values, total, out=mixed[head][span])
                torch.add(peak, total.log2_(), out=log_totals[head][span])
        ctx.rate, ctx.seed = rate, seed
        ctx.save_for_backward(query, key, value, visible, mixed, log_totals)
        return mixed

    @staticmethod
    @once_differentiable
    @custom_bwd(device_type="cpu")  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dmixed: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, visible, mixed, log_totals = ctx.saved_tensors
        random, scale = np.random.default_rng(ctx.seed), query.shape[-1] ** -0.5
        dquery, dkey, dvalue = (torch.zeros_like(one) for one in (query, key, value))
        for head, seen in _heads(query, visible):
            keys = key[head].index_select(0, seen).mul_(scale)
            values = value[head].index_select(0, seen).div_(1 - ctx.rate).T.contiguous()
            # One more column makes the product subtract each query's total.
            queries, upstream = torch.cat([query[head], log_totals[head]], 1), dmixed[head]
            in_bits = torch.cat([keys.T / math.log(2), keys.new_full((1, len(seen)), -1)])
            mean = (upstream * mixed[head]).sum(-1, keepdim=True)
            dkeys, dvalues = (keys.new_zeros(keys.T.shape) for _ in range(2))
            for span in _spans(query):
                weights, dweights = (queries[span] @ in_bits).exp2_(), upstream[span] @ values
                places = dropped(random, weights.numel(), ctx.rate)
                dweights.view(-1).index_fill_(0, places, 0)
                dscores = dweights.sub_(mean[span]).mul_(weights)
                dquery[head][span] = dscores @ keys
                dkeys.addmm_(queries[span, :-1].T, dscores, alpha=scale)
                weights.view(-1).index_fill_(0, places, 0)
                dvalues.addmm_(upstream[span].T, weights, alpha=1 / (1 - ctx.rate))
            dkey[head].index_copy_(0, seen, dkeys.T.contiguous())
            dvalue[head].index_copy_(0, seen, dvalues.T.contiguous())
        return dquery, dkey, dvalue, None, None, None
