"""The audio workload's `data.*`, `model.*` and `objective.*` keys."""

import math
import re
from dataclasses import dataclass
from typing import Any

from orchestra import ConfigError, DataSettings, setting
from orchestra.workloads.audio.waveform import FRAME_SAMPLES

CODE_GROUPS = 2
MAX_SAMPLE_RATE = 10_000_000
MAX_UPSAMPLING = 100
"""A header that claims 1 Hz would turn each megabyte into 16 GB of rows."""
MAX_WINDOW_SAMPLES = 1 << 18


@dataclass
class AudioData(DataSettings):
    length: int = setting(1500, "Frames in a row, or for waveforms, samples.", minimum=1)
    root: str | None = setting(
        None,
        "Where a list's relative paths start. Default: beside the list.",
        path=True,
        per_input=True,
    )
    split_by: str = setting(
        "recording",
        "What is held out as a whole.",
        choices=("recording", "folder", "speaker"),
        per_input=True,
    )
    speaker_pattern: str | None = setting(
        None,
        "A regular expression whose first group finds the speaker in a file's name.",
        per_input=True,
    )
    max_skipped_fraction: float = setting(
        0.01, "The share of recordings that may be unusable.", minimum=0, maximum=1
    )
    sample_rate: int = setting(
        16000,
        "Recordings are resampled to this rate, in Hz.",
        minimum=1,
        maximum=MAX_SAMPLE_RATE,
        fixed=True,
    )
    channel: int | None = setting(
        None, "Which to use, from 0. Default: their mean.", minimum=0, fixed=True
    )
    window_ms: float = setting(25.0, "The span of a frame.", above=0, maximum=60_000, fixed=True)
    hop_ms: float = setting(10.0, "The time from one frame to the next.", above=0, fixed=True)
    bins: int = setting(80, "Mel bins.", minimum=1, maximum=4096, fixed=True)
    min_hz: float = setting(20.0, "The lower edge of the first bin.", minimum=0, fixed=True)
    max_hz: float | None = setting(
        None, "The upper edge of the last bin. Default: half the sample rate.", above=0, fixed=True
    )
    normalize: str = setting(
        "recording",
        "Over what each bin gets mean 0 and variance 1. `dataset`: all the training recordings.",
        choices=("recording", "dataset", "none"),
        fixed=True,
    )
    features: str = setting(
        "mel",
        "What a row holds: log-mel frames, or samples.",
        choices=("mel", "waveform"),
        fixed=True,
    )
    item_seconds: float = setting(
        36.0,
        "Waveforms: `embed`, `probe`, `finetune` and `predict` take a recording whole up to this.",
        above=0,
    )

    def __post_init__(self) -> None:
        if self.is_waveform and min(self.length, self.item_samples) < FRAME_SAMPLES:
            raise ConfigError(
                f"A row of a waveform needs {FRAME_SAMPLES} samples or more. Raise data.length, "
                f"which counts samples ({self.sample_rate} make a second), or data.item_seconds."
            )
        if self.is_waveform and self.normalize == "dataset":
            raise ConfigError("A waveform has no bins. Set data.normalize to recording or none.")
        if self.top_hz > self.sample_rate / 2:
            raise ConfigError(
                f"data.max_hz={self.max_hz:g} is above half of data.sample_rate="
                f"{self.sample_rate}. Lower the first or raise the second."
            )
        if self.min_hz >= self.top_hz:
            raise ConfigError(
                f"data.min_hz={self.min_hz:g} is not below the top of the range, "
                f"{self.top_hz:g} Hz. Lower it, or raise data.max_hz and data.sample_rate."
            )
        if self.hop_ms > self.window_ms:
            raise ConfigError(
                f"data.hop_ms={self.hop_ms:g} exceeds data.window_ms={self.window_ms:g}, which "
                "would leave out the audio between frames. Lower the first or raise the second."
            )
        if self.window_samples < 2 or self.hop_samples < 1:
            raise ConfigError(
                f"At data.sample_rate={self.sample_rate} a frame has {self.window_samples} samples "
                f"and a hop {self.hop_samples}. Raise data.window_ms and data.hop_ms."
            )
        if self.window_samples > MAX_WINDOW_SAMPLES:
            raise ConfigError(
                f"At data.sample_rate={self.sample_rate} a frame has {self.window_samples:,} "
                f"samples, and the limit is {MAX_WINDOW_SAMPLES:,}. Lower data.window_ms."
            )
        if self.speaker_pattern is not None:
            _check_pattern(self.speaker_pattern)

    def meaning(self) -> dict[str, Any]:
        """What the rows' values depend on, which is their metadata."""
        return {
            "sample_rate": self.sample_rate,
            "channel": self.channel,
            "window_samples": self.window_samples,
            "hop_samples": self.hop_samples,
            "bins": self.bins,
            "min_hz": float(self.min_hz),
            "max_hz": self.top_hz,
            "normalize": self.normalize,
            **({"features": self.features} if self.is_waveform else {}),
        }

    @property
    def is_waveform(self) -> bool:
        return self.features == "waveform"

    @property
    def item_samples(self) -> int:
        return self._samples(1000 * self.item_seconds)

    @property
    def top_hz(self) -> float:
        return float(self.max_hz or self.sample_rate / 2)

    @property
    def window_samples(self) -> int:
        return self._samples(self.window_ms)

    @property
    def hop_samples(self) -> int:
        return self._samples(self.hop_ms)

    def _samples(self, milliseconds: float) -> int:
        return int(round(self.sample_rate * milliseconds / 1000, 6))  # Kaldi rounds down.


@dataclass
class AudioModel:
    width: int = setting(512, "Channels at each frame.", minimum=1)
    layers: int = setting(3, "The number of layers.", minimum=1)
    dropout: float = setting(0.1, "Dropout after each layer.", minimum=0, below=1)
    codes: int | None = setting(
        None,
        "VQ-APC's codebook size; null for APC. wav2vec2: of each of two, by default 320.",
        minimum=2,
    )
    temperature: float = setting(
        0.5, "The Gumbel softmax's temperature. wav2vec2 cools to it from 2.", above=0
    )
    architecture: str = setting(
        "apc", "`apc` reads mel frames, and `wav2vec2` waveforms.", choices=("apc", "wav2vec2")
    )
    heads: int | None = setting(
        None, "wav2vec2: attention heads. Default: one for each 64 channels.", minimum=1
    )
    feed_forward_width: int | None = setting(
        None, "wav2vec2: the inner size of each layer. Default: four times `width`.", minimum=1
    )
    conv_width: int | None = setting(
        None, "wav2vec2: the convolutions' channels. Default: `width`, up to 512.", minimum=1
    )
    code_width: int | None = setting(
        None, "wav2vec2: the size of a target. Default: `width`, up to 256.", minimum=2
    )
    norm_first: bool = setting(
        False, "wav2vec2: a layer norm before each part and in each convolution, as in XLS-R."
    )
    activation_checkpointing: bool = setting(
        False, "wav2vec2: recompute each layer in the backward pass, to save memory."
    )

    def __post_init__(self) -> None:
        if self.architecture == "wav2vec2" and self.width % self.head_count:
            raise ConfigError(
                f"model.width={self.width} is shared among model.heads={self.head_count}. "
                "Make the first a multiple of the second."
            )

    @property
    def head_count(self) -> int:
        return self.heads or max(1, self.width // 64)

    @property
    def inner_width(self) -> int:
        return self.feed_forward_width or 4 * self.width

    @property
    def channels(self) -> int:
        return self.conv_width or min(512, self.width)

    @property
    def target_width(self) -> int:
        return -(-(self.code_width or min(256, self.width)) // CODE_GROUPS) * CODE_GROUPS

    @property
    def code_count(self) -> int:
        return self.codes or 320

    @property
    def position_groups(self) -> int:
        return math.gcd(self.width, 16)


@dataclass
class AudioObjective:
    frames_ahead: int = setting(5, "APC: how far ahead it predicts.", minimum=1)
    mask_fraction: float = setting(
        0.65,
        "wav2vec2: the share of frames that masks would hide if none overlapped.",
        above=0,
        maximum=1,
    )
    mask_span: int = setting(10, "wav2vec2: frames that a mask hides.", minimum=2)
    negatives: int = setting(100, "wav2vec2: other frames' codes to tell a target from.", minimum=1)
    diversity_weight: float = setting(0.1, "wav2vec2: of the loss on unused codes.", minimum=0)
    cooling_steps: int | None = setting(
        None,
        "wav2vec2: steps until `model.temperature`. Default: 70% of `optim.decay_steps`.",
        minimum=1,
    )


def _check_pattern(pattern: str) -> None:
    try:
        problem = None if re.compile(pattern).groups else "it has no group in parentheses"
    except re.error as error:
        problem = str(error)
    if problem:
        raise ConfigError(
            f"data.speaker_pattern={pattern} cannot be used: {problem}. "
            "For example, '^([^/]+)/' takes the top folder."
        )
