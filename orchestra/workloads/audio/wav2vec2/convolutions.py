"""The seven convolutions from samples to frames, as matrix products over rows laid end to end.

Each row takes a whole number of slots of 320 samples, and no more than it needs. A frame depends
only on its own row's samples; those that straddle two rows are computed and dropped.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from orchestra.workloads.audio.waveform import HOP_SAMPLES, frames_in

KERNELS, STRIDES = (10, 3, 3, 3, 3, 2, 2), (5, 2, 2, 2, 2, 2, 2)
_EPSILON = 1e-5


class Convolutions(nn.Module):
    def __init__(self, width: int, norm_each: bool) -> None:
        super().__init__()
        self.norm_each = norm_each
        self.conv_layers = nn.ModuleList(nn.Module() for _ in KERNELS)
        for depth, layer in enumerate(self.conv_layers):
            sizes = width if depth else 1, width, KERNELS[depth], STRIDES[depth]
            layer.conv = nn.Conv1d(*sizes, bias=norm_each)
            nn.init.kaiming_normal_(layer.conv.weight)
            if norm_each or not depth:
                layer.layer_norm = nn.LayerNorm(width)

    def forward(self, samples: Tensor, lengths: list[int]) -> Tensor:
        """Every row's frames, one row after another: `(frames, width)`."""
        slots = [max(1, -(-length // HOP_SAMPLES)) for length in lengths]
        rows = [
            functional.pad(row[:length], (0, count * HOP_SAMPLES - length + STRIDES[0]))
            for row, length, count in zip(samples, lengths, slots, strict=True)
        ]
        patches = [row.unfold(0, KERNELS[0], STRIDES[0]) for row in rows]
        first: Any
        first, *others = self.conv_layers
        if self.norm_each:
            weight, bias = first.conv.weight[:, 0], first.conv.bias
            x = first.layer_norm(functional.linear(torch.cat(patches), weight, bias))
        else:
            x = _normed_over_time(first, patches, lengths, slots)
        layer: Any
        for layer in others:
            x = _Halving.apply(x, layer.conv.weight)  # type: ignore[no-untyped-call]
            x = layer.layer_norm(x + layer.conv.bias) if self.norm_each else x
        pairs = zip(x.split(slots), lengths, strict=True)
        return functional.gelu(torch.cat([own[: frames_in(length)] for own, length in pairs]))


def _normed_over_time(
    layer: Any, patches: list[Tensor], lengths: list[int], slots: list[int]
) -> Tensor:
    """The first layer, with each channel normalised over a row's real samples.

    It is linear, so its moments follow from those of its ten inputs, and the norm becomes a change
    to each row's weights. The largest tensor of the model is then written once.
    """
    device = patches[0].device
    with torch.autocast(device.type, enabled=False):
        counts = (max(1, length // STRIDES[0] - 1) for length in lengths)
        real = [own[:count].double() for own, count in zip(patches, counts, strict=True)]
        means = torch.stack([own.mean(0) for own in real])
        squares = torch.stack([own.T @ own / len(own) for own in real])
        taps = layer.conv.weight[:, 0].T.double()
        covariances = squares - means[:, :, None] * means[:, None]
        gains = layer.layer_norm.weight / ((covariances @ taps * taps).sum(1) + _EPSILON).sqrt()
        shifts = layer.layer_norm.bias - means @ taps * gains
        weights = torch.cat([taps * gains[:, None], shifts[:, None]], dim=1).float()
    each = torch.cat([own.expand(count, -1, -1) for own, count in zip(weights, slots, strict=True)])
    inputs = functional.pad(torch.cat(patches), (0, 1), value=1)
    return (inputs.view(len(each), -1, inputs.shape[1]) @ each).flatten(0, 1)


class _Halving(torch.autograd.Function):
    """GELU, then a convolution of stride 2 on `(frames, channels)`.

    The GELU's output is computed again rather than kept, which halves the memory. A CPU takes so
    few frames at a time that it never leaves the cache.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        x, taps = x.to(dtype), weight.permute(2, 1, 0).to(dtype).contiguous()
        ctx.save_for_backward(x, taps)
        y = x.new_empty(len(x) // 2, x.shape[1])
        for start, stop in _spans(y):
            pairs = functional.gelu(x[2 * start : 2 * stop + 2]).view(-1, 2 * x.shape[1])
            torch.mm(pairs[: stop - start], taps[:2].flatten(0, 1), out=y[start:stop])
            if len(taps) == 3:
                y[start : start + len(pairs) - 1].addmm_(pairs[1:, : x.shape[1]], taps[2])
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, taps = ctx.saved_tensors
        width, dy = x.shape[1], dy.to(x.dtype).contiguous()
        dx, dtaps = torch.empty_like(x), torch.zeros_like(taps, dtype=torch.float32)
        for start, stop in _spans(dy):
            own = slice(2 * start, 2 * stop)
            pairs = functional.gelu(x[own]).view(-1, 2 * width)
            dpairs = dy[start:stop] @ taps[:2].flatten(0, 1).T
            dtaps[:2] += (pairs.T @ dy[start:stop]).view(2, width, width)
            if len(taps) == 3:  # A pair's first frame also ends the window before.
                earlier = dy[max(0, start - 1) : stop - 1]
                served = slice(len(pairs) - len(earlier), None)
                dpairs[served, :width].addmm_(earlier, taps[2].T)
                dtaps[2] += pairs[served, :width].T @ earlier
            torch.ops.aten.gelu_backward(dpairs.view(-1, width), x[own], grad_input=dx[own])
        return dx, dtaps.permute(2, 1, 0)


def _spans(outputs: Tensor) -> list[tuple[int, int]]:
    size = max(1024, (1 << 17) // outputs.shape[1]) if outputs.is_cpu else len(outputs)
    return [(at, min(at + size, len(outputs))) for at in range(0, len(outputs), size)]
