"""Rows of samples: how they are stored, and how many frames wav2vec 2.0 makes of them."""

from typing import Any

FRAME_SAMPLES, HOP_SAMPLES = 400, 320
PCM_SCALE = 2.0**-15


def frames_in(samples: Any) -> Any:
    """Of a number, an array or a tensor."""
    return ((samples - FRAME_SAMPLES) // HOP_SAMPLES + 1) * (samples >= FRAME_SAMPLES)


def as_int16(samples: Any) -> tuple[Any, float]:
    """And their scale: that of 16-bit PCM if it loses nothing, else one that fills the range."""
    import numpy as np

    peak, whole = max(samples.max() / 32767, samples.min() / -32768), samples / PCM_SCALE
    is_pcm = peak <= PCM_SCALE and (whole == whole.round()).all()
    scale = PCM_SCALE if is_pcm else float(2.0 ** np.ceil(np.log2(max(peak, 2.0**-100))))
    return (samples / scale).round().astype(np.int16), scale
