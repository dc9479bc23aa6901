"""What the readers of every kind of list share."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from orchestra import InputError, InputFile

AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".w64", ".rf64"),
    # These cannot be decoded. They are found so that they are reported, not passed over.
    *(".m4a", ".aac", ".wma"),
)
PATH_COLUMNS = (
    *("file_path", "filepath", "audio_filepath", "path", "file", "filename", "file_name"),
    *("audio_filename", "audio_path", "audio_file", "wav", "wav_path", "wav_filename", "audio"),
)
SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id", "spk_id", "spk", "speakerid")
OVERSHOOT_S = 0.5
"""As in Kaldi."""
_LIKE_A_PATH = re.compile(r"[/\\]|\.\w+(:\d+)*$|\|$")

Line = tuple[str, str]
"""Where a line is, for messages, and its text."""


@dataclass(frozen=True)
class Entry:
    """What a list says of one recording."""

    path: str
    place: str
    name: str | None = None
    speaker: str | None = None
    start: float = 0.0
    end: float | None = None
    overshoot: float = math.inf
    """How many seconds `end` may lie beyond the file's."""
    slack: float = 0.0
    """An `end` within this many seconds of the file's is the file's."""
    in_samples: bool = False
    """Whether `start` and `end` count samples, not seconds."""
    channel: int | None = None
    root: str = ""
    unused: bool = False
    """In a wav.scp, but in none of its segments."""


def filled_lines(file: InputFile) -> Iterator[Line]:
    """The lines that hold anything."""
    for number, text in enumerate(file.lines(), 1):
        if re.search(r'[^\s,;|"]', text):
            yield f"{file}, line {number}", text


def without_titles(entries: list[Entry]) -> list[Entry]:
    """A title has neither folder nor extension, and stands above paths that all name audio."""
    titles = next((n for n, entry in enumerate(entries) if _LIKE_A_PATH.search(entry.path)), 0)
    return entries[titles:] if all(is_audio(entry.path) for entry in entries[titles:]) else entries


def is_audio(path: str) -> bool:
    return path.lower().endswith(AUDIO_SUFFIXES)


def suffix_of(file: InputFile) -> str:
    return PurePath(file.uri.lower().removesuffix(".gz")).suffix


def seconds_of(value: Any, place: str, what: str) -> float:
    try:
        if not isinstance(value, bool) and 0 <= (seconds := float(value)) < 1e12:
            return seconds
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{place}: the {what} is {value!r}. Write it in seconds, such as 12.5.")


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] and text[0] in "'\"" else text
