"""A row's frames as vectors: from the model, and without one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestra import Batch, Positions
from orchestra.workloads.audio.features import Filterbank
from orchestra.workloads.audio.model import APC, valid_frames
from orchestra.workloads.audio.wav2vec2.objective import normalised
from orchestra.workloads.audio.waveform import FRAME_SAMPLES, HOP_SAMPLES, frames_in


def frame_states(model: APC, batch: Batch) -> Positions:
    """The last layer's, before they are quantised."""
    length = batch["length"]
    states = model(batch["features"][:, : int(length.max())], length).embedding
    return Positions(states, valid_frames(length, states.shape[1]))


def waveform_states(model: Any, batch: Batch, by_row: bool) -> Positions:
    states = model(normalised(batch, by_row), batch["length"])
    real = valid_frames(frames_in(batch["length"]), states.shape[1])
    return Positions(states, real, most=frames_in(batch["waveform"].shape[1]))


def mel_frames(batch: Batch, metadata: Mapping[str, Any]) -> Tensor:
    """Of waveforms: one for each of wav2vec 2.0's frames, less each bin's mean over the row."""
    bank = Filterbank({**metadata, "window_samples": FRAME_SAMPLES, "hop_samples": HOP_SAMPLES})
    samples, lengths = normalised(batch, True).cpu().numpy(), batch["length"].tolist()
    frames = np.zeros((len(samples), frames_in(samples.shape[1]), bank.bins), np.float32)
    for own, row, length in zip(frames, samples, lengths, strict=True):
        found = np.concatenate(list(bank.stream([row[:length]])))
        own[: len(found)] = found - found.mean(0)
    return torch.from_numpy(frames)
