"""Mamba's selective scan, without ever holding batch × length × width × state.

    h[t] = exp(delta[t]·A)·h[t−1] + delta[t]·B[t]·u[t]        y[t] = Σ C[t]·h[t]

`u` and `delta` are (batch, length, width), `A` is (width, state), and `B` and `C` are
(batch, length, state). Only the state that enters each chunk is saved; the backward pass
recomputes the rest.
"""

import logging
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

logger = logging.getLogger(__name__)

CHUNK = 32
# A CPU takes only so many rows at once that a chunk of their states stays in its cache.
_CACHED_STATES = 1 << 14
Scan = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def selective_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, triton: bool = True
) -> Tensor:
    """`y` in float32, by the Triton kernel where that has proved itself on this device."""
    if torch.compiler.is_compiling():  # Tracing would unroll a loop over every position.
        y: Tensor = torch.compiler.disable(_scan)(u, delta, A, B, C, triton)
        return y
    return _scan(u, delta, A, B, C, triton)


def _scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, triton: bool) -> Tensor:
    with torch.autocast(u.device.type, enabled=False):
        scan = _best_scan(u.device, *A.shape) if triton else portable_scan
        return scan(u.float(), delta.float(), A.float(), B.float(), C.float())


def portable_scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    rows = max(1, _CACHED_STATES // A.numel()) if u.is_cpu else len(u)
    groups = zip(*(one.split(rows) for one in (u, delta, B, C)), strict=True)
    parts = [_PortableScan.apply(u, delta, A, B, C) for u, delta, B, C in groups]  # type: ignore[no-untyped-call]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def check_kernel(device: torch.device, width: int, state_size: int) -> str:
    """Raise unless the scan that this device would use agrees with the portable one."""
    if not _wants_kernel(device):
        return "portable scan"
    _verified_kernel(device, width, state_size)
    return "the Triton scan agrees with the portable one"


def _wants_kernel(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def _best_scan(device: torch.device, width: int, state_size: int) -> Scan:
    if _wants_kernel(device):
        try:
            return _verified_kernel(device, width, state_size)
        except torch.OutOfMemoryError:
            raise  # It says nothing of the kernel, so the verdict waits for a smaller batch.
        except Exception as error:  # A missing package, compiler or architecture: each has its own.
            logger.warning("Using the slower portable scan on %s: %s", device, error)
    return portable_scan


def _verified_kernel(device: torch.device, width: int, state_size: int) -> Scan:
    # Not even tried, because a compiler that fails may take the process with it.
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise RuntimeError("Triton needs compute capability 8.0 or later")
    from orchestra.workloads.genome.scan_triton import triton_scan

    # The first call may come from an evaluation, or from a layer that is being checkpointed.
    own_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), own_saving:
        generator = torch.Generator().manual_seed(0)
        # The model's own sizes, since Triton compiles a kernel for them; and a partial chunk.
        wide, narrow = (2, CHUNK + 5, width), (2, CHUNK + 5, state_size)
        shapes = [wide, wide, (width, state_size), narrow, narrow, wide]
        u, delta, A, B, C, upstream = (
            torch.randn(shape, generator=generator).to(device) for shape in shapes
        )
        inputs = [one.requires_grad_() for one in (u, delta.sigmoid() / 4, -A.exp(), B, C)]
        outputs = triton_scan(*inputs), portable_scan(*inputs)
        results = [(y.detach(), *torch.autograd.grad(y, inputs, upstream)) for y in outputs]
    names = ("y", "∂u", "∂delta", "∂A", "∂B", "∂C")
    for name, ours, expected in zip(names, *results, strict=True):
        error = float((ours - expected).abs().max() / expected.abs().max())
        if not error < 2e-3:  # The portable path may be using TF32.
            raise ArithmeticError(f"the Triton scan's {name} is off by {error:.1e} of its size")
    return triton_scan


class _Chunks:
    """Time-major buffers of (position, batch, state, width) that every chunk reuses."""

    def __init__(self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor) -> None:
        self.u, self.delta, self.B = (one.transpose(0, 1) for one in (u, delta, B))
        self.A = A.T.contiguous()
        self.A_in_bits = self.A / math.log(2)  # A CPU finds powers of 2 in half the time.
        batch, length, _ = u.shape
        self.spans = [slice(at, min(at + CHUNK, length)) for at in range(0, length, CHUNK)]
        self.decay = u.new_empty(min(CHUNK, length), batch, *self.A.shape)
        self.states = u.new_empty(len(self.decay) + 1, batch, *self.A.shape)
        self.decay_at, self.state_at = self.decay.unbind(), self.states.unbind()

    def advance(self, span: slice, entering: Tensor) -> Tensor:
        """The entering state, then the state after each position of the span."""
        size = span.stop - span.start
        delta = self.delta[span, :, None]
        torch.mul(delta, self.A_in_bits, out=self.decay[:size]).exp2_()
        self.states[0] = entering
        drive = delta * self.u[span, :, None]
        torch.mul(self.B[span, :, :, None], drive, out=self.states[1 : size + 1])
        for t in range(size):
            self.state_at[t + 1].addcmul_(self.decay_at[t], self.state_at[t])
        return self.states[: size + 1]


class _PortableScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        chunks = _Chunks(u, delta, A, B)
        entering = u.new_zeros(len(chunks.spans) + 1, *chunks.states.shape[1:])
        y = u.new_empty(u.shape)
        for number, span in enumerate(chunks.spans):
            states = chunks.advance(span, entering[number])
            entering[number + 1] = states[-1]
            y[:, span] = _over_states(C.transpose(0, 1)[span], states[1:]).transpose(0, 1)
        ctx.save_for_backward(u, delta, A, B, C, entering)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast(dy.device.type, enabled=False):
            return _gradients(dy, *ctx.saved_tensors)


def _gradients(
    dy: Tensor, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, entering: Tensor
) -> tuple[Tensor, ...]:
    chunks = _Chunks(u, delta, A, B)
    du, ddelta, dB, dC = (one.new_empty(one.shape).transpose(0, 1) for one in (u, delta, B, C))
    dA = torch.zeros_like(chunks.A)
    dy, C = dy.transpose(0, 1), C.transpose(0, 1)
    buffer = torch.empty_like(chunks.decay)
    grad_at = buffer.unbind()
    from_later = torch.zeros_like(entering[0])
    for number, span in reversed(list(enumerate(chunks.spans))):
        size = span.stop - span.start
        states = chunks.advance(span, entering[number])
        u, delta, decay = chunks.u[span], chunks.delta[span], chunks.decay[:size]
        # First `grad` is the gradient of each state, and so of what was added to it.
        grad = torch.mul(C[span, :, :, None], dy[span, :, None], out=buffer[:size])
        grad[-1] += from_later
        for t in range(size - 2, -1, -1):
            grad_at[t].addcmul_(chunks.decay_at[t + 1], grad_at[t + 1])
        dC[span] = _over_width(dy[span], states[1:])
        dB[span] = _over_width(delta * u, grad)
        ddrive = _over_states(chunks.B[span], grad)
        du[span] = ddrive * delta
        from_later.copy_(grad.mul_(decay)[0])
        # Now it becomes the gradient of delta·A, and the decays' buffer is free.
        grad.mul_(states[:-1])
        ddelta[span] = torch.mul(grad, chunks.A, out=decay).sum(2).addcmul_(ddrive, u)
        dA += grad.mul_(delta[:, :, None]).sum((0, 1))
    du, ddelta, dB, dC = (one.transpose(0, 1) for one in (du, ddelta, dB, dC))
    return du, ddelta, dA.T, dB, dC


def _over_states(weights: Tensor, states: Tensor) -> Tensor:
    return (weights[:, :, None] @ states)[:, :, 0]


def _over_width(weights: Tensor, states: Tensor) -> Tensor:
    return (weights[:, :, None] @ states.mT)[:, :, 0]
