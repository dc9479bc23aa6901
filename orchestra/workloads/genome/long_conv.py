"""A causal convolution as long as the row, by FFT."""

from typing import Any

import torch
from torch import Tensor, view_as_complex, view_as_real
from torch.autograd.function import once_differentiable
from torch.fft import irfft, rfft
from torch.nn.functional import pad


def long_conv(signal: Tensor, taps: Tensor) -> Tensor:
    """`signal` is (batch, channels, length), and `taps` is (channels, length or fewer)."""
    length = signal.shape[-1]
    size = _fft_size(2 * length)
    signal, taps = (pad(one, (0, size - one.shape[-1])) for one in (signal, taps))
    wrapped: Tensor = _Circular.apply(signal, taps)  # type: ignore[no-untyped-call]
    return wrapped[..., :length]


def _fft_size(least: int) -> int:
    """A size with small factors: twice 1,023 has the factor 31, which is slow."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5))


def _convolve(signal: Tensor, taps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the two conjugate spectra as pairs of real numbers."""
    spectrum, response = rfft(signal), rfft(taps)
    wrapped = irfft(spectrum * response, signal.shape[-1])
    return wrapped, view_as_real(spectrum.conj_physical_()), view_as_real(response.conj_physical_())


def _correlate(grad: Tensor, spectrum: Tensor, response: Tensor) -> tuple[Tensor, Tensor]:
    size, upstream = grad.shape[-1], rfft(grad)
    dtaps = irfft((upstream * view_as_complex(spectrum)).sum(0), size)
    return irfft(upstream.mul_(view_as_complex(response)), size), dtaps


def _opaque(function: Any) -> Any:
    """The compiler has no complex numbers. As an operator, this has it lay the rows out."""
    name, tags = f"orchestra::{function.__name__[1:]}", torch.Tag.needs_contiguous_strides
    operator = torch.library.custom_op(name, function, mutates_args=(), tags=[tags])
    operator.register_fake(function)
    return operator


_convolve_operator, _correlate_operator = _opaque(_convolve), _opaque(_correlate)


class _Circular(torch.autograd.Function):
    """Its gradients are correlations. Autograd would use complex transforms of twice the cost."""

    @staticmethod
    def forward(ctx: Any, signal: Tensor, taps: Tensor) -> Tensor:
        convolve = _convolve_operator if torch.compiler.is_compiling() else _convolve
        wrapped, *spectra = convolve(signal.contiguous(), taps.contiguous())
        ctx.save_for_backward(*spectra)
        return wrapped

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        correlate = _correlate_operator if torch.compiler.is_compiling() else _correlate
        return correlate(grad.contiguous(), *ctx.saved_tensors)
