"""Waveforms in memory, as rows."""

import tempfile
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestra import ConfigError, Encoded, InputError
from orchestra.workloads.audio.features import Floats
from orchestra.workloads.audio.recordings import Unusable
from orchestra.workloads.audio.rows import PieceReader
from orchestra.workloads.audio.settings import MAX_SAMPLE_RATE, MAX_UPSAMPLING, AudioData
from orchestra.workloads.audio.waveform import FRAME_SAMPLES


def encode_waveforms(
    waveforms: Any, rate: Any, settings: AudioData, metadata: Mapping[str, Any]
) -> Encoded:
    least = settings.sample_rate / MAX_UPSAMPLING
    if not (isinstance(rate, Real) and least <= float(rate) <= MAX_SAMPLE_RATE):
        raise ConfigError(
            f"sample_rate={rate} is no rate of a recording. Give that of these waveforms in Hz, "
            "as in encode(waveforms, sample_rate=16000)."
        )
    given = [_samples(one, f"Waveform {n}") for n, one in enumerate(_listed(waveforms))]
    if not given:
        raise InputError("There is no waveform to encode. Give an array, or a list of them.")
    length = settings.length
    if settings.is_waveform:  # Whole, as `embed` takes a recording.
        longest = int(np.ceil(max(map(len, given)) * settings.sample_rate / float(rate)))
        length = min(settings.item_samples, max(FRAME_SAMPLES, longest))
    reader, parts, numbers = PieceReader(metadata, lambda: Path(tempfile.gettempdir())), [], []
    for number, samples in enumerate(given):
        try:
            for rows in reader.read_samples(samples, round(float(rate)), length):
                parts.append({name: column.copy() for name, column in rows.columns.items()})
                numbers += [number] * len(rows.split)
        except Unusable as why:
            raise InputError(
                f"Waveform {number}, of {len(samples):,} samples, is one of the {why}. "
                "Leave it out."
            ) from None
    return Encoded(
        {name: np.concatenate([one[name] for one in parts]) for name in parts[0]}, numbers
    )


def _listed(waveforms: Any) -> list[Any]:
    """An array's rows are waveforms, unless it is (samples, channels) as soundfile gives it."""
    if shape := getattr(waveforms, "shape", None):
        is_one = len(shape) == 1 or (len(shape) == 2 and shape[0] > shape[1])
        return [waveforms] if is_one and waveforms.dtype != object else list(waveforms)
    if isinstance(waveforms, str | bytes | Mapping) or not isinstance(waveforms, Iterable):
        return [waveforms]
    listed = list(waveforms)
    return [listed] if listed and isinstance(listed[0], Real) else listed


def _samples(waveform: Any, what: str) -> Floats:
    """(samples, channels), with integers scaled as in a file."""
    if isinstance(waveform, torch.Tensor):
        waveform = waveform.detach().cpu()
        waveform = waveform.float() if waveform.is_floating_point() else waveform
    values = np.asarray(waveform)
    is_pcm = values.dtype in (np.int16, np.int32)
    if values.ndim not in (1, 2) or not (is_pcm or values.dtype.kind == "f"):
        raise InputError(
            f"{what} is a {type(waveform).__name__} of type {values.dtype} and shape "
            f"{values.shape}. Give samples, or samples by channels, as floats, int16 or int32."
        )
    if not values.size:
        raise InputError(f"{what} has no samples. Leave it out.")
    if values.ndim == 1 or values.shape[0] < values.shape[1]:
        values = np.atleast_2d(values).T
    scale = 2.0 ** (1 - 8 * values.itemsize) if is_pcm else 1
    return np.ascontiguousarray(values, np.float32) * np.float32(scale)
