"""Kaldi's log-mel filterbank with a Hamming window, and mean and variance normalisation."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.fft
import scipy.sparse
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

Floats = NDArray[np.float32]

PREEMPHASIS = 0.97
ENERGY_FLOOR = 2.0**-23
DEVIATION_FLOOR = 1e-3
"""Keeps a constant bin, such as digital silence, at zero."""
# Small enough to stay in the processor's cache between passes.
_SAMPLES_AT_ONCE = 1 << 17


class Filterbank:
    """Made from the dataset's metadata. One is reused for many recordings, by one thread."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.rate: int = metadata["sample_rate"]
        self.window: int = metadata["window_samples"]
        self.hop: int = metadata["hop_samples"]
        self.bins: int = metadata["bins"]
        size = 1 << (self.window - 1).bit_length()
        self._taper = np.zeros(size, np.float32)
        self._taper[: self.window] = np.hamming(self.window)
        self._padded = np.zeros((max(1, _SAMPLES_AT_ONCE // size), size), np.float32)
        edges = np.linspace(_mel(metadata["min_hz"]), _mel(metadata["max_hz"]), self.bins + 2)
        mels = _mel(np.arange(size // 2 + 1) * self.rate / size)
        weights = np.minimum(mels - edges[:-2, None], edges[2:, None] - mels).clip(min=0)
        weights[:, -1] = 0  # Kaldi leaves out the Nyquist frequency.
        # Sparse is faster, and unlike BLAS gives the same bits on any number of threads.
        self._weights = scipy.sparse.csr_array(weights / (edges[1] - edges[0]), dtype=np.float32)
        self.empty_bins = int((~weights.any(axis=1)).sum())

    def stream(self, chunks: Iterable[Floats]) -> Iterator[Floats]:
        """The frames, as `(frames, bins)` arrays, of samples in [-1, 1] that come in chunks."""
        samples = np.empty(0, np.float32)
        for chunk in chunks:
            samples = np.concatenate([samples, chunk]) if len(samples) else chunk
            count = max(0, 1 + (len(samples) - self.window) // self.hop)
            for first in range(0, count, len(self._padded)):
                frames = min(len(self._padded), count - first)
                yield self._frames(samples[first * self.hop :][: self.span(frames)], frames)
            samples = samples[count * self.hop :]

    def span(self, frames: Any) -> Any:
        """The samples that so many frames cover."""
        return (frames - 1) * self.hop + self.window

    def _frames(self, samples: Floats, count: int) -> Floats:
        def framed(signal: Floats) -> Floats:
            step = signal.strides[0]
            return as_strided(signal, (count, self.window), (self.hop * step, step))

        # Kaldi takes each frame's mean away, then emphasises. Frames overlap, so it is cheaper to
        # emphasise the signal once and take away what is left of the mean.
        emphasised = samples.copy()
        emphasised[1:] -= PREEMPHASIS * samples[:-1]
        raw = framed(samples)
        mean = np.einsum("ij->i", raw) / self.window
        padded = self._padded[:count]
        left = (1 - PREEMPHASIS) * mean[:, None]
        np.subtract(framed(emphasised), left, out=padded[:, : self.window])
        padded[:, 0] = (1 - PREEMPHASIS) * (raw[:, 0] - mean)
        padded *= self._taper
        squares = scipy.fft.rfft(padded).view(np.float32)
        squares *= squares
        energy = self._weights @ (squares[:, ::2] + squares[:, 1::2]).T
        np.log(np.maximum(energy, ENERGY_FLOOR, out=energy), out=energy)
        return np.ascontiguousarray(energy.T)


class Samples(Filterbank):
    """In its place for waveforms: each sample is a frame of one bin."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.rate, self.window, self.hop, self.bins = metadata["sample_rate"], 1, 1, 1

    def stream(self, chunks: Iterable[Floats]) -> Iterator[Floats]:
        return (np.ascontiguousarray(chunk)[:, None] for chunk in chunks)


@dataclass(frozen=True)
class Moments:
    """Each bin's sums over frames, in float64."""

    frames: int = 0
    total: Any = 0.0
    squares: Any = 0.0

    @classmethod
    def of(cls, features: Floats) -> "Moments":
        wide = features.astype(np.float64)
        return cls(len(wide), np.einsum("ij->j", wide), np.einsum("ij,ij->j", wide, wide))

    def __add__(self, other: "Moments") -> "Moments":
        frames = self.frames + other.frames
        return Moments(frames, self.total + other.total, self.squares + other.squares)

    def mean_and_deviation(self) -> tuple[Floats, Floats]:
        mean = self.total / self.frames
        variance = (self.squares - self.total * mean) / max(self.frames - 1, 1)
        deviation = np.sqrt(np.maximum(variance, DEVIATION_FLOOR**2))
        return mean.astype(np.float32), deviation.astype(np.float32)


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)
