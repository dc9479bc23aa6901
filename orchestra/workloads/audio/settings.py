"""The audio workload's `data.*`, `model.*` and `objective.*` keys."""

import re
from dataclasses import dataclass

from orchestra import ConfigError, DataSettings, setting

MAX_SAMPLE_RATE = 10_000_000
MAX_UPSAMPLING = 100
"""A header that claims 1 Hz would turn each megabyte into 16 GB of rows."""
MAX_WINDOW_SAMPLES = 1 << 18


@dataclass
class AudioData(DataSettings):
    length: int = setting(1500, "Frames in a row.", minimum=1)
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

    def __post_init__(self) -> None:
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
    width: int = setting(512, "Units in each GRU.", minimum=1)
    layers: int = setting(3, "GRU layers.", minimum=1)
    dropout: float = setting(0.1, "Dropout after each layer.", minimum=0, below=1)
    codes: int | None = setting(None, "VQ-APC's codebook size; null for APC.", minimum=2)
    temperature: float = setting(0.5, "The Gumbel softmax's temperature.", above=0)


@dataclass
class AudioObjective:
    frames_ahead: int = setting(5, "How far ahead the model predicts.", minimum=1)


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
