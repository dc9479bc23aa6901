"""Reading lists of recordings: Kaldi, NeMo, fairseq, s3prl and other tables."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from orchestra import InputError, InputFile, find_files

AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".w64", ".rf64"),
    # These cannot be decoded. They are found so that they are reported, not passed over.
    *(".m4a", ".aac", ".wma"),
)
LIST_SUFFIXES = (".scp", ".jsonl", ".json", ".csv", ".tsv", ".txt", ".lst")
HEADER_WITHIN = 20
PATH_COLUMNS = ("file_path", "filepath", "audio_filepath", "path", "file", "filename", "file_name")
SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id")
KALDI_OVERSHOOT_S = 0.5

Line = tuple[str, str]
"""Where a line is, for messages, and its text."""


@dataclass(frozen=True)
class Entry:
    """What a list says of one recording. A listed length is never used."""

    path: str
    place: str
    name: str | None = None
    speaker: str | None = None
    start: float = 0.0
    end: float | None = None
    overshoot: float = math.inf
    """How many seconds `end` may lie beyond the file's."""
    channel: int | None = None
    root: str = ""
    unused: bool = False
    """In a wav.scp, but in none of its segments."""


def read_list(path: InputFile) -> list[Entry]:
    suffix = _suffix(path)
    reader = {".scp": _kaldi, ".jsonl": _nemo, ".json": _nemo}.get(suffix, _table)
    entries = list(reader(path))
    if not entries:
        raise InputError(f"{path} lists no recording. Add some, or give a folder of audio instead.")
    for entry in entries:
        if entry.path.endswith("|"):
            raise InputError(
                f"{entry.place}: this entry is a shell command, and Orchestra never runs one. "
                "List the audio file itself; any common format and sample rate will do."
            )
        if re.search(r"(\.(ark|wav):\d+(\[.*\])?|\.npy)$", entry.path, re.IGNORECASE):
            raise InputError(
                f"{entry.place}: {entry.path} is a place in an archive or a file of features, "
                "not a recording. List the audio files themselves."
            )
    return entries


def _suffix(file: InputFile) -> str:
    return PurePath(file.uri).suffix.lower()


def _beside(file: InputFile, name: str) -> InputFile | None:
    uri = f"{file.uri.rpartition('/')[0]}/{name}"
    with suppress(InputError):
        return next((found for found in find_files(uri) if found.uri == uri), None)
    return None


def _lines(file: InputFile) -> Iterator[Line]:
    """The lines that hold anything."""
    for number, text in enumerate(file.lines(), 1):
        if text.strip(" \t\xa0,;|"):
            yield f"{file}, line {number}", text


def _seconds(value: Any, place: str, what: str) -> float:
    try:
        if not isinstance(value, bool) and 0 <= (seconds := float(value)) < 1e9:
            return seconds
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{place}: the {what} is {value!r}. Write it in seconds, such as 12.5.")


def _kaldi(path: InputFile) -> Iterator[Entry]:
    speakers = {}
    if utt2spk := _beside(path, "utt2spk"):
        speakers = {key: rest for _, key, rest in _keyed(utt2spk, "a speaker")}
    recordings = {
        key: Entry(_unquoted(rest), place, key, speakers.get(key))
        for place, key, rest in _keyed(path, "a path")
    }
    if not (segments := _beside(path, "segments")):
        yield from recordings.values()
        return
    unused = dict(recordings)
    for place, name, rest in _keyed(segments, "a recording, a start and an end"):
        fields = rest.split()
        if len(fields) not in (3, 4) or not all(re.fullmatch("[0-9]{1,4}", f) for f in fields[3:]):
            raise InputError(
                f"{place}: write an utterance, a recording, a start, an end, "
                "and optionally a channel from 0."
            )
        if fields[0] not in recordings:
            raise InputError(f"{place}: {path} has no recording '{fields[0]}'. Add it there.")
        unused.pop(fields[0], None)
        to_the_end = re.fullmatch(r"-1(\.0*)?", fields[2])
        yield replace(
            recordings[fields[0]],
            name=name,
            speaker=speakers.get(name),
            start=_seconds(fields[1], place, "start"),
            end=None if to_the_end else _seconds(fields[2], place, "end"),
            overshoot=KALDI_OVERSHOOT_S,
            channel=int(fields[3]) if fields[3:] else None,
        )
    if len(unused) == len(recordings):
        raise InputError(f"{segments} lists no segment. Add some, or remove it to use whole files.")
    yield from (replace(entry, unused=True) for entry in unused.values())


def _keyed(path: InputFile, expected: str) -> Iterator[tuple[str, str, str]]:
    """Each line's place, its first word, and the rest."""
    seen = set()
    for place, text in _lines(path):
        key, *rest = text.strip().split(maxsplit=1) or [""]
        if key.startswith("#"):
            continue
        if not rest:
            raise InputError(f"{place}: write an id, a space, then {expected}.")
        if key in seen:
            raise InputError(f"{place}: the id '{key}' is used twice. Rename or remove one.")
        seen.add(key)
        yield place, key, rest[0]


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] and text[0] in "'\"" else text


def _nemo(path: InputFile) -> Iterator[Entry]:
    entries = []
    for place, text in _lines(path):
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{place} is not a JSON object. Write one whole object on each line.")
        file = record.get("audio_filepath") or record.get("audio_filename")
        if not isinstance(file, str):
            raise InputError(f'{place} names no recording. Give its path as "audio_filepath".')
        speaker = next((record[key] for key in SPEAKER_COLUMNS if key in record), None)
        entry = Entry(file, place, speaker=None if speaker in (None, "") else str(speaker))
        entries.append((entry, record.get("offset"), record.get("duration")))
    # Without an offset, a duration only repeats the file's length, and may be wrong.
    cut = {entry.path for entry, offset, _ in entries if offset is not None}
    for entry, offset, duration in entries:
        if entry.path in cut:
            start = _seconds(offset or 0, entry.place, "offset")
            end = start + _seconds(duration, entry.place, "duration") if duration else None
            entry = replace(entry, start=start, end=end)
        yield entry


def _table(path: InputFile) -> Iterator[Entry]:
    lines = _lines(path)
    head = list(itertools.islice(lines, HEADER_WITHIN))
    for index, line in enumerate(head):
        for delimiter in "\t,;|":
            header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in _cells(line, delimiter)]
            if set(header) & set(PATH_COLUMNS):
                rows = itertools.chain(head[index + 1 :], lines)
                return _columns(rows, delimiter, header, line[1])
    if _suffix(path) == ".csv" and head:
        raise InputError(
            f"{path} has no column of paths in its first {HEADER_WITHIN} lines. "
            f"Head that column with one of {', '.join(PATH_COLUMNS)}."
        )
    return _fairseq(head, lines, _suffix(path) == ".tsv")


def _cells(line: Line, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line[1]], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{line[0]}: {error}. Shorten or remove that cell.") from None
    return [cell.strip() for cell in cells]


def _columns(
    lines: Iterator[Line], delimiter: str, header: list[str], header_text: str
) -> Iterator[Entry]:
    path = next(name for name in PATH_COLUMNS if name in header)
    speaker = next((name for name in SPEAKER_COLUMNS if name in header), None)
    for place, text in _records(lines, delimiter):
        row = dict(zip(header, _cells((place, text), delimiter), strict=False))
        if text == header_text or not any(row.values()):
            continue
        if row.get(path):
            yield Entry(row[path], place, speaker=(speaker and row.get(speaker)) or None)
        elif not text.startswith("#"):
            raise InputError(f"{place} has nothing under '{path}'. Add a path, or remove the line.")


def _records(lines: Iterator[Line], delimiter: str) -> Iterator[Line]:
    """Join the lines of a quoted cell. In tab-separated transcripts a quote may never close."""
    opened = re.compile(rf'(^|[{delimiter}])"([^"]|"")*+$')
    for place, text in lines:
        while delimiter != "\t" and text.count('"') % 2 and opened.search(text):
            if (more := next(lines, None)) is None or len(text) > csv.field_size_limit():
                raise InputError(f"{place}: a quotation mark is never closed. Close or remove it.")
            text += " " + more[1]
        yield place, text


def _fairseq(head: list[Line], rest: Iterator[Line], tsv: bool) -> Iterator[Entry]:
    """A root, then paths and lengths; or a plain list of paths."""

    def first_cell(text: str) -> str:
        return _unquoted(text.split("\t")[0].strip())

    audio = [first_cell(text).lower().endswith(AUDIO_SUFFIXES) for _, text in head]
    first = audio.index(True) if any(audio) else min(1, len(head))
    if not tsv and not any("\t" in text.strip() for _, text in head[first:]):
        first = 0
    root = first_cell(head[first - 1][1]) if first else ""
    for place, text in itertools.chain(head[first:], rest):
        if not text.startswith("# "):
            yield Entry(first_cell(text), place, root=root)
