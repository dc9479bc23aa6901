"""What a user should know about the prepared audio."""

import logging
from collections.abc import Mapping, Sequence

from orchestra import Dataset, InputError
from orchestra.workloads.audio.recordings import FAULTS, OUT_OF_RANGE, TOO_SHORT, UNREADABLE
from orchestra.workloads.audio.settings import AudioData

logger = logging.getLogger(__name__)

_SUGGESTED_FRAMES = (25, 50, 75, 100, 150, 200, 300, 400, 500, 750, 1000, 1500, 2000, 3000)
_WELL_FILLED = 0.7
_NAMES_SHOWN = 10


def suggested_lengths(in_samples: bool) -> list[int]:
    return [frames * (160 if in_samples else 1) for frames in _SUGGESTED_FRAMES]


def refuse_too_many_skipped(
    counts: Mapping[str, float], names: Mapping[str, Sequence[str]], usable: int, share: float
) -> None:
    faults = {reason: int(counts[reason]) for reason in FAULTS if counts.get(reason)}
    # A click holds no sound to lose. But if most are so short, their times are wrong.
    short = faults.pop(TOO_SHORT) if 0 < faults.get(TOO_SHORT, 0) <= usable else 0
    skipped = sum(faults.values())
    total = skipped + short + usable
    if usable and skipped <= share * total:
        return
    details = "; ".join(_listed(reason, count, names[reason]) for reason, count in faults.items())
    remedy = "Repair or remove them"
    if UNREADABLE in faults:
        remedy += " (WAV, FLAC, Ogg and MP3 can be read; AAC cannot)"
    if OUT_OF_RANGE in faults:
        remedy += " (if a list's start and end are not seconds within its files, rename them)"
    if usable:
        remedy += f", or raise data.max_skipped_fraction from {share:g}"
    raise InputError(f"{skipped:,} of {total:,} recordings cannot be used: {details}. {remedy}.")


def review(dataset: Dataset, settings: AudioData) -> None:
    totals = dataset.totals
    usable = int(totals["recordings"])
    refuse_too_many_skipped(
        dataset.skipped, dataset.skipped_names, usable, settings.max_skipped_fraction
    )
    for reason, count in dataset.skipped.items():
        logger.warning(f"Skipped {_listed(reason, int(count), dataset.skipped_names[reason])}.")
    fill = totals["frames"] / (sum(dataset.rows.values()) * settings.length)
    logger.info(
        f"Kept {totals['seconds_kept']:,.1f} of {totals['seconds_decoded']:,.1f} seconds decoded, "
        f"from {usable:,} recording{'s' * (usable != 1)}. Rows are {fill:.0%} full."
    )
    if fill < 0.5:
        _suggest_length(dataset, settings.length, fill)
    report_losses(dataset, "Speech loses little; to keep higher sounds, raise data.sample_rate.")
    if not dataset.rows["valid"] and settings.valid_path:
        raise InputError("No recording of data.valid_path can be used. Repair them, or unset it.")


def _listed(reason: str, count: int, names: Sequence[str]) -> str:
    more = f" and {count - _NAMES_SHOWN:,} more" if count > _NAMES_SHOWN else ""
    return f"{reason} ({count:,}): {', '.join(names[:_NAMES_SHOWN])}{more}"


def _suggest_length(dataset: Dataset, current: int, fill: float) -> None:
    rows = dataset.totals["rows_at_suggested_lengths"]
    fills = {
        length: dataset.totals["frames"] / (count * length)
        for length, count in zip(suggested_lengths("waveform" in dataset.shapes), rows, strict=True)
        if length < current
    }
    if fills:
        length = max((n for n in fills if fills[n] >= _WELL_FILLED), default=min(fills))
        logger.warning(
            f"Rows of data.length={current} are {1 - fill:.0%} padding, which wastes storage and "
            f"time. With data.length={length} they would be {fills[length]:.0%} full."
        )


def report_losses(dataset: Dataset, advice: str) -> None:
    if count := int(dataset.totals.get("recordings_whose_channels_cancel", 0)):
        logger.warning(
            f"In {count:,} recording{'s' * (count != 1)} the channels are out of phase and cancel, "
            "so the first was used in place of their mean. data.channel chooses one for all."
        )
    counts = {
        int(key.removeprefix("downsampled_from_")): int(count)
        for key, count in dataset.totals.items()
        if key.startswith("downsampled_from_")
    }
    if counts:
        rate, files = dataset.metadata["sample_rate"], sum(counts.values())
        logger.warning(
            f"Resampling to {rate:,} Hz discards all sound above {rate // 2:,} Hz in {files:,} "
            f"file{'s' * (files != 1)}, recorded at up to {max(counts):,} Hz. {advice}"
        )
