"""From `data.path` and `data.valid_path` to the recordings that they name."""

import logging
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from orchestra import InputError, InputFile, find_files
from orchestra.workloads.audio.lists import AUDIO_SUFFIXES, LIST_SUFFIXES, Entry, read_list
from orchestra.workloads.audio.paths import Finder, absolute, in_bucket, is_folder
from orchestra.workloads.audio.settings import MAX_SAMPLE_RATE, MAX_UPSAMPLING, AudioData

logger = logging.getLogger(__name__)

MISSING = "missing recordings"
UNREADABLE = "unreadable recordings"
EMPTY = "empty recordings"
TOO_SHORT = "recordings shorter than a frame"
NOT_FINITE = "recordings with NaN or infinite samples"
NO_CHANNEL = "recordings without the chosen channel"
LOW_RATE = f"recordings at under 1/{MAX_UPSAMPLING} of data.sample_rate"
HIGH_RATE = f"recordings at over {MAX_SAMPLE_RATE:,} Hz"
OUT_OF_RANGE = "segments outside their recording"
FAULTS = (
    MISSING,
    UNREADABLE,
    EMPTY,
    TOO_SHORT,
    NOT_FINITE,
    NO_CHANNEL,
    LOW_RATE,
    HIGH_RATE,
    OUT_OF_RANGE,
)
"""The reasons that count towards `data.max_skipped_fraction`."""
REPEATED = "repeated entries"
UNUSED = "recordings with no segment"
OVERLAPPING = "training recordings that overlap a held-out one"

_ROUNDING_S = 0.001


class Unusable(Exception):
    """A recording must be skipped. Its text is one of the reasons above."""


class Cancelling(Unusable):
    """Its channels are out of phase, so their mean is silent."""


@dataclass(frozen=True, slots=True)
class Recording:
    """A file, or the segment of one that a list names."""

    file: InputFile
    name: str
    speaker: str | None = None
    start: float = 0.0
    end: float | None = None
    overshoot: float = math.inf
    channel: int | None = None
    member: tuple[int, int] | None = None
    """The offset and size of the audio, if the file is an archive."""
    valid: bool = False
    problem: str | None = None
    """Why it is skipped, if that is known before it is decoded."""
    shortened: bool = False
    """Whether the file's name is only the end of its path, for want of a root."""
    slack: float = 0.0
    in_samples: bool = False
    """These two are the list's, and are settled once the file's header is read."""

    @property
    def whole(self) -> bool:
        return self.start == 0 and self.end is None

    @property
    def stream(self) -> tuple[str, tuple[int, int] | None]:
        """Equal for the segments of one piece of audio."""
        return self.file.uri, self.member


def find_recordings(settings: AudioData) -> list[Recording]:
    """In input order. What `data.valid_path` names is held out even if `data.path` has it too."""
    train = list(_named_by(settings.path, "data.path", settings))
    valid = (
        list(_named_by(settings.valid_path, "data.valid_path", settings))
        if settings.valid_path
        else []
    )
    if valid:
        train = list(_apart_from(valid, train))
        if all(recording.problem for recording in train):
            raise InputError(
                "data.valid_path holds or overlaps every recording of data.path, which leaves "
                "none to train on. Correct one of them."
            )
    seen, recordings = set(), []
    for recording in (*train, *(replace(recording, valid=True) for recording in valid)):
        sound = _sound(recording)
        recordings.append(replace(recording, problem=REPEATED) if sound in seen else recording)
        seen.add(sound)
    return recordings


def printable(name: str) -> str:
    """The same text from any file system, even for a name that is not UTF-8."""
    text = name.encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", text)


def _sound(recording: Recording) -> object:
    return recording.stream, recording.start, recording.end, recording.channel


def _apart_from(valid: list[Recording], train: list[Recording]) -> Iterator[Recording]:
    """`train` less what is held out, by any path. What only overlaps that is marked as skipped."""
    real = cache(os.path.realpath)
    held = defaultdict(list)
    for one in valid:
        if one.problem != UNUSED:
            held[real(one.file.uri), one.member].append(one)
    for one in train:
        others = held.get((real(one.file.uri), one.member), ())
        if any((o.start, o.end, o.channel) == (one.start, one.end, one.channel) for o in others):
            continue
        overlaps = not one.problem and any(overlap(one, other) for other in others)
        yield replace(one, problem=OVERLAPPING) if overlaps else one


def overlap(one: Recording, other: Recording) -> bool:
    if one.channel != other.channel and None not in (one.channel, other.channel):
        return False
    if one.in_samples != other.in_samples:
        return False  # They are compared again, in seconds.
    end = min(math.inf if each.end is None else each.end for each in (one, other))
    return end - max(one.start, other.start) > _ROUNDING_S


def _named_by(paths: Any, key: str, settings: AudioData) -> Iterator[Recording]:
    for path in paths if paths and isinstance(paths, list | tuple) else [paths]:
        for file in _files(path, key):
            if file.name.lower().endswith(LIST_SUFFIXES):
                found = _listed(file, settings.root)
            else:
                found = [Recording(file, printable(file.name))]
            for recording in found:
                yield _with_speaker(recording, settings.speaker_pattern)


def _with_speaker(recording: Recording, pattern: str | None) -> Recording:
    if not pattern or recording.speaker is not None:
        return recording
    if recording.shortened and not recording.problem:
        raise InputError(
            f"data.speaker_pattern cannot tell where the name of {recording.file} starts. "
            "Set data.root to the corpus's folder; the pattern is given the path below it."
        )
    match = re.search(pattern, recording.file.name)
    return replace(recording, speaker=match[1]) if match else recording


def _files(path: Any, key: str) -> list[InputFile]:
    """The audio that a path names; if there is none, its lists. A stray table is no list."""
    files = find_files(path, AUDIO_SUFFIXES + LIST_SUFFIXES, key=key)
    if audio := [file for file in files if file.name.lower().endswith(AUDIO_SUFFIXES)]:
        if scp := next((file for file in files if Path(file.name).name == "wav.scp"), None):
            logger.warning(
                f"{path} holds audio, so its files are read whole, and wav.scp, segments and "
                f"utt2spk are ignored. To use those, set {key}={scp}."
            )
        return audio
    if not is_folder(os.fspath(path), files):
        return files
    if kaldi := [file for file in files if file.name == "wav.scp"]:
        return kaldi
    raise InputError(
        f"{path} holds no audio file. Correct {key}; to use a list of recordings, name it outright."
    )


def _listed(file: InputFile, root: str | None) -> list[Recording]:
    entries, finder = read_list(file), Finder()
    recordings = [_locate(entry, os.path.dirname(file.uri), root, finder) for entry in entries]
    if all(recording.problem for recording in recordings):
        raise InputError(
            f"{entries[0].place}: {recordings[0].file} does not exist, nor does any other "
            "recording in this list. Set data.root to the folder where its paths start."
        )
    return recordings


def _locate(entry: Entry, beside: str, root: str | None, finder: Finder) -> Recording:
    written, member = entry.path, None
    if match := re.fullmatch(r"(.+\.zip):(\d{1,18}):(\d{1,18})", written, re.IGNORECASE):
        written, member = match[1], (int(match[2]), int(match[3]))
    own_root = os.path.join(beside, os.path.expanduser(entry.root))
    # Kaldi's and NeMo's paths start in the working directory.
    bases = [root, os.path.join(root, entry.root)] if root else [own_root, beside, entry.root]
    for base in bases:
        for spelling in _spellings(written):
            if file := finder.file_at(path := absolute(os.path.join(base, spelling))):
                name = _name(path, spelling, root or own_root)
                file = replace(file, name=name or os.path.join(*Path(path).parts[-2:]))
                found = _recording(entry, file, member, UNUSED if entry.unused else None)
                return found if name else replace(found, shortened=True)
    file = InputFile(absolute(os.path.join(bases[0], written)), written, 0)
    return _recording(entry, file, member, UNUSED if entry.unused else MISSING)


def _spellings(path: str) -> Iterator[str]:
    """The path as written, then as it would be had Windows or macOS saved the list."""
    yield os.path.expanduser(path)
    path = path.replace("\\", "/")
    yield from (unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    with suppress(UnicodeEncodeError):  # The file's own name may not be UTF-8 either.
        yield os.fsdecode(
            b"".join(c.encode("cp1252", "ignore") or c.encode("latin-1") for c in path)
        )


def _name(path: str, written: str, base: str) -> str | None:
    """A name that stays the same when the corpus moves. A path outside `base` has none."""
    if not (os.path.isabs(written) or in_bucket(written)):
        return os.path.normpath(written)
    if Path(path).is_relative_to(base := absolute(base)):
        return os.path.relpath(path, base)
    return None


def _recording(
    entry: Entry, file: InputFile, member: tuple[int, int] | None, problem: str | None
) -> Recording:
    name = entry.name or (f"{file.name}:{member[0]}" if member else file.name)
    return Recording(
        file,
        printable(name),
        speaker=entry.speaker,
        start=entry.start,
        end=entry.end,
        overshoot=entry.overshoot,
        channel=entry.channel,
        slack=entry.slack,
        in_samples=entry.in_samples,
        member=member,
        problem=problem,
    )
