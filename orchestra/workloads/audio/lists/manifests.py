"""NeMo's and Lhotse's manifests, with a JSON object on each line, and SpeechBrain's JSON."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestra import InputError, InputFile
from orchestra.workloads.audio.lists.entries import (
    PATH_COLUMNS,
    SPEAKER_COLUMNS,
    Entry,
    filled_lines,
    seconds_of,
)


def read_manifest(path: InputFile) -> Iterable[Entry]:
    entries = [found for place, record in _records(path) for found in _entries(place, record)]
    # Without an offset, a duration only repeats the file's length, and may be wrong.
    cut = {entry.path for entry, offset, _ in entries if offset is not None}
    for entry, offset, duration in entries:
        if entry.path in cut:
            start = seconds_of(offset or 0, entry.place, "offset")
            end = start + seconds_of(duration, entry.place, "duration") if duration else None
            entry = replace(entry, start=start, end=end)
        yield entry


def _records(path: InputFile) -> Iterator[tuple[str, dict[str, Any]]]:
    lines = list(filled_lines(path))
    by_id = _object(" ".join(text for _, text in lines))
    if by_id and all(isinstance(record, dict) for record in by_id.values()):
        yield from ((f"{path}, entry {key!r}", {"id": key, **by_id[key]}) for key in by_id)
        return
    for place, text in lines:
        if (record := _object(text)) is None:
            raise InputError(f"{place} is not a JSON object. Write one whole object on each line.")
        yield place, record


def _object(text: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        return found if isinstance(found := json.loads(text), dict) else None
    return None


def _entries(place: str, record: dict[str, Any]) -> Iterator[tuple[Entry, Any, Any]]:
    """Each with its offset and its duration."""
    record = {key.lower(): value for key, value in record.items()}
    offset, duration = record.get("offset", record.get("start")), record.get("duration")
    name = None if record.get("id") is None else str(record["id"])
    entry = Entry("", place, name, _speaker(record))
    file = next((record[key] for key in PATH_COLUMNS if record.get(key)), None)
    if isinstance(file, dict) and "file" in file:  # SpeechBrain's segment.
        file, record = file["file"], file
    if isinstance(file, str) and (end := record.get("stop", record.get("end"))) is not None:
        in_samples = "stop" in record and isinstance(end, int)
        start, end = (
            seconds_of(record.get("start", offset or 0), place, "start"),
            seconds_of(end, place, "end"),
        )
        yield replace(entry, path=file, start=start, end=end, in_samples=in_samples), None, None
    elif isinstance(file, str):
        yield replace(entry, path=file), offset, duration
    else:
        try:
            yield from ((one, offset, duration) for one in _lhotse(entry, record))
        except (LookupError, TypeError, ValueError, AttributeError):
            raise InputError(
                f'{place} names no recording. Give its path as "audio_filepath"; of Lhotse\'s '
                "manifests, give the recordings, or cuts that are not mixed or padded."
            ) from None


def _lhotse(entry: Entry, record: dict[str, Any]) -> Iterator[Entry]:
    recording, wanted = record.get("recording", record), record.get("channel")
    speakers = {_speaker(one) for one in record.get("supervisions", ())}
    entry = replace(entry, speaker=speakers.pop()) if len(speakers) == 1 else entry
    for source in recording["sources"]:
        if source["type"] != "file" or recording.get("transforms"):
            raise InputError(
                f"{entry.place}: this recording comes from a command, a URL or a transform, "
                "which Orchestra never runs or fetches. List the audio file itself."
            )
        if not isinstance(wanted, int):
            yield replace(entry, path=str(source["source"]))
        elif wanted in (channels := source["channels"]):
            channel = channels.index(wanted) if len(channels) > 1 else None
            yield replace(entry, path=str(source["source"]), channel=channel)


def _speaker(record: dict[str, Any]) -> str | None:
    return next((str(record[k]) for k in SPEAKER_COLUMNS if record.get(k) not in (None, "")), None)
