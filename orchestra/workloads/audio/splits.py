"""Which recordings are held out."""

import logging
import os
from collections.abc import Sequence
from pathlib import PurePath

from orchestra import InputError, held_out, least_fraction
from orchestra.workloads.audio.recordings import Recording, printable
from orchestra.workloads.audio.settings import AudioData

logger = logging.getLogger(__name__)


def check_speakers(recordings: Sequence[Recording], settings: AudioData) -> None:
    if settings.split_by != "speaker" or settings.valid_path or not settings.valid_fraction:
        return
    for recording in recordings:
        if recording.speaker is None and not recording.problem:
            raise InputError(
                f"data.split_by=speaker, but the speaker of {recording.name} is not known. "
                "Name it in the list (utt2spk, or a 'speaker' field), set data.speaker_pattern, "
                "or use data.split_by=folder."
            )


def choose_held_out(recordings: Sequence[Recording], split_by: str, fraction: float) -> list[bool]:
    """Whether each is held out. The segments of one file always go together."""
    if not fraction or not recordings:
        return [False] * len(recordings)
    origins = split_origins(recordings, split_by)
    groups = set(origins)
    if len(groups) == 1:
        if split_by != "recording":
            logger.warning(
                f"The input has only one {split_by}, so it is split by recording instead."
            )
            return choose_held_out(recordings, "recording", fraction)
        logger.warning("There is only one recording, so none is held out. Set data.valid_path.")
        return [False] * len(recordings)
    held = {group for group in groups if held_out(group, fraction)}
    if not held or held == groups:
        ranked = sorted(sorted(groups), key=least_fraction)
        held = set(ranked[:-1] if held else ranked[:1])
        logger.info(
            f"With only {len(groups)} {split_by}s, data.valid_fraction={fraction:g} leaves one "
            f"split empty, so {len(held)} of them {'is' if len(held) == 1 else 'are'} held out."
        )
    return [origin in held for origin in origins]


def split_origins(recordings: Sequence[Recording], split_by: str) -> list[str]:
    if split_by == "speaker":
        return _speaker_groups(recordings)
    return [printable(_folder(r) if split_by == "folder" else _file(r)) for r in recordings]


def _file(recording: Recording) -> str:
    # Without the extension, so that a converted copy falls on the same side.
    stem = os.path.splitext(recording.file.name)[0]
    return f"{stem}:{recording.member[0]}" if recording.member else stem


def _folder(recording: Recording) -> str:
    return os.path.dirname(recording.file.name) or PurePath(recording.file.uri).parent.name


def _speaker_groups(recordings: Sequence[Recording]) -> list[str]:
    """Speakers who share a file form one group, named after the first of them."""
    leaders: dict[str, str] = {}

    def leader(speaker: str) -> str:
        while (above := leaders.setdefault(speaker, speaker)) != speaker:
            leaders[speaker] = speaker = leaders[above]
        return speaker

    speakers = [printable(recording.speaker or "") for recording in recordings]
    first_heard: dict[object, str] = {}
    for recording, speaker in zip(recordings, speakers, strict=True):
        pair = leader(speaker), leader(first_heard.setdefault(recording.stream, speaker))
        leaders[max(pair)] = min(pair)
    return [leader(speaker) for speaker in speakers]
