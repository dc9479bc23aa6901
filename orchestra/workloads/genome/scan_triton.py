"""The selective scan as Triton kernels. `scan.py` defines it, and decides when these are used.

A program owns one row and a block of channels. It walks the row in chunks, and within a chunk
composes the steps h -> decay·h + drive with a parallel scan. Nothing is added atomically, so the
results are the same on every run.
"""

# Triton compiles these functions itself, and reads their annotations in its own way.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, misc"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

CHUNK = 32
WARPS = 8
_TILE = 256
"""Channels × states in a program."""


@triton.jit
def _compose(decay_1, drive_1, decay_2, drive_2):
    return decay_1 * decay_2, decay_2 * drive_1 + drive_2


@triton.jit
def _load(pointer, row, positions, length, columns, size):
    """Part of a (batch, length, size) tensor, with zeros beyond its edges."""
    at = (row * length + positions[:, None]) * size + columns[None, :]
    inside = (positions[:, None] < length) & (columns[None, :] < size)
    return tl.load(pointer + at, mask=inside, other=0.0)


@triton.jit
def _store(pointer, row, positions, length, columns, size, values):
    at = (row * length + positions[:, None]) * size + columns[None, :]
    inside = (positions[:, None] < length) & (columns[None, :] < size)
    tl.store(pointer + at, values, mask=inside)


@triton.jit
def _run(decay, drive, entering):
    """Every state of a chunk, as (position, channel, state)."""
    decay, drive = tl.associative_scan((decay, drive), 0, _compose)
    return decay * entering[None, :, :] + drive


@triton.jit
def _pick(values, position, CHUNK: tl.constexpr):
    return tl.sum(tl.where((tl.arange(0, CHUNK) == position)[:, None, None], values, 0.0), 0)


@triton.jit(do_not_specialize=["length"])
def forward_kernel(
    u_at, delta_at, A_at, B_at, C_at, y_at, entering_at, length, width, state_size,
    CHUNK: tl.constexpr, CHANNELS: tl.constexpr, STATES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    states = tl.arange(0, STATES)
    chunks = tl.cdiv(length, CHUNK)
    A = _load(A_at, 0, channels, width, states, state_size)
    entering = tl.zeros((CHANNELS, STATES), tl.float32)
    for chunk in range(chunks):
        _store(entering_at, row * chunks + chunk, channels, width, states, state_size, entering)
        positions = chunk * CHUNK + tl.arange(0, CHUNK)
        u = _load(u_at, row, positions, length, channels, width)
        delta = _load(delta_at, row, positions, length, channels, width)
        B = _load(B_at, row, positions, length, states, state_size)
        C = _load(C_at, row, positions, length, states, state_size)
        decay = tl.exp(delta[:, :, None] * A[None, :, :])
        h = _run(decay, (delta * u)[:, :, None] * B[:, None, :], entering)
        _store(y_at, row, positions, length, channels, width, tl.sum(h * C[:, None, :], 2))
        entering = _pick(h, CHUNK - 1, CHUNK)


@triton.jit(do_not_specialize=["length"])
def backward_kernel(
    u_at, delta_at, A_at, B_at, C_at, dy_at, entering_at, du_at, ddelta_at, dA_at, dB_at, dC_at,
    length, width, state_size,
    CHUNK: tl.constexpr, CHANNELS: tl.constexpr, STATES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    share = row * tl.num_programs(1) + tl.program_id(1)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    states = tl.arange(0, STATES)
    chunks = tl.cdiv(length, CHUNK)
    A = _load(A_at, 0, channels, width, states, state_size)
    dA = tl.zeros((CHANNELS, STATES), tl.float32)
    from_later = tl.zeros((CHANNELS, STATES), tl.float32)
    for done in range(chunks):
        chunk = chunks - 1 - done
        positions = chunk * CHUNK + tl.arange(0, CHUNK)
        entering = _load(entering_at, row * chunks + chunk, channels, width, states, state_size)
        u = _load(u_at, row, positions, length, channels, width)
        delta = _load(delta_at, row, positions, length, channels, width)
        dy = _load(dy_at, row, positions, length, channels, width)
        B = _load(B_at, row, positions, length, states, state_size)
        C = _load(C_at, row, positions, length, states, state_size)
        drive = (delta * u)[:, :, None] * B[:, None, :]
        h = _run(tl.exp(delta[:, :, None] * A[None, :, :]), drive, entering)
        _store(dC_at, share, positions, length, states, state_size, tl.sum(h * dy[:, :, None], 1))

        # The states' gradients follow the same recurrence backwards, with the next step's decay.
        next_delta = _load(delta_at, row, positions + 1, length, channels, width)
        decay = tl.exp(next_delta[:, :, None] * A[None, :, :])
        direct = dy[:, :, None] * C[:, None, :]
        decay, grad = tl.associative_scan((decay, direct), 0, _compose, reverse=True)
        grad += decay * from_later[None, :, :]
        from_later = _pick(grad, 0, CHUNK)

        ddrive = tl.sum(grad * B[:, None, :], 2)
        dexponent = grad * (h - drive)
        dA += tl.sum(dexponent * delta[:, :, None], 0)
        ddelta = tl.sum(dexponent * A[None, :, :], 2) + ddrive * u
        dB = tl.sum(grad * (delta * u)[:, :, None], 1)
        _store(du_at, row, positions, length, channels, width, ddrive * delta)
        _store(ddelta_at, row, positions, length, channels, width, ddelta)
        _store(dB_at, share, positions, length, states, state_size, dB)
    _store(dA_at, row, channels, width, states, state_size, dA)


def tile(state_size: int) -> dict[str, int]:
    """The kernels' compile-time sizes."""
    states = 1 << (state_size - 1).bit_length()
    return {"CHUNK": CHUNK, "CHANNELS": min(16, max(1, _TILE // states)), "STATES": states}


def triton_scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    y: Tensor = _TritonScan.apply(*(one.contiguous() for one in (u, delta, A, B, C)))
    return y


def _blocks(A: Tensor) -> int:
    return -(-len(A) // tile(A.shape[1])["CHANNELS"])


def _launch(kernel: Any, u: Tensor, delta: Tensor, A: Tensor, *others: Tensor) -> None:
    batch, length, _ = u.shape
    with torch.cuda.device_of(u):
        kernel[batch, _blocks(A)](
            u, delta, A, *others, length, *A.shape, **tile(A.shape[1]), num_warps=WARPS
        )


class _TritonScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        batch, length, _ = u.shape
        y = torch.empty_like(u)
        entering = u.new_empty(batch, -(-length // CHUNK), *A.shape)
        _launch(forward_kernel, u, delta, A, B, C, y, entering)
        ctx.save_for_backward(u, delta, A, B, C, entering)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        u, delta, A, B, C, entering = ctx.saved_tensors
        du, ddelta, dA = torch.empty_like(u), torch.empty_like(u), u.new_empty(len(u), *A.shape)
        # Each block of channels writes its own share of these two.
        dB, dC = (u.new_empty(len(u), _blocks(A), *B.shape[1:]) for _ in range(2))
        dy = dy.contiguous()
        _launch(backward_kernel, u, delta, A, B, C, dy, entering, du, ddelta, dA, dB, dC)
        return du, ddelta, dA.sum(0), dB.sum(1), dC.sum(1)
