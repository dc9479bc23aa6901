"""Causal attention whose backward pass, on a CPU, skips more of the future than torch's does."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

_BLOCKS, _SHORTEST = 8, 512


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each is (batch, heads, length, width)."""
    is_trained_on_cpu = query.is_cpu and query.dtype == torch.float32 and query.requires_grad
    if not is_trained_on_cpu or query.shape[2] < _SHORTEST:
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    mixed: Tensor = _ByKeys.apply(query, key, value)  # type: ignore[no-untyped-call]
    return mixed


class _ByKeys(torch.autograd.Function):
    """torch takes 512 keys at a time, and so computes 3/4 of a 1,024 square. This computes 9/16."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        results: tuple[Tensor, Tensor] = attend(query, key, value, 0.0, True)
        ctx.save_for_backward(query, key, value, *results)
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        backward = _gradients_operator if torch.compiler.is_compiling() else _gradients
        return backward(grad, *ctx.saved_tensors)


def _gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mixed: Tensor, log_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A block of keys meets only the queries from its own first position on."""
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    dquery, dkey, dvalue = _empty_gradients(grad)
    dquery.zero_()
    size = -(-query.shape[2] // _BLOCKS)
    for start in range(0, query.shape[2], size):
        own, later = (slice(None), slice(None), slice(start, start + size)), slice(start, None)
        upstream, asking, *results = (one[:, :, later] for one in (grad, query, mixed, log_sums))
        part, dkey[own], dvalue[own] = backward(
            upstream, asking, key[own], value[own], *results, 0.0, True
        )
        dquery[:, :, later] += part
    return dquery, dkey, dvalue


def _empty_gradients(grad: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With a position's heads side by side, as the projections have them."""
    shape = grad.transpose(1, 2).shape
    query, key, value = (grad.new_empty(shape).transpose(1, 2) for _ in range(3))
    return query, key, value


# Opaque to the compiler, which would take long over the unrolled loop.
_gradients_operator = torch.library.custom_op(
    "orchestra::causal_gradients", _gradients, mutates_args=(), tags=[torch.Tag.needs_exact_strides]
)
_gradients_operator.register_fake(_empty_gradients)
