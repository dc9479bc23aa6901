"""NeMo's and Lhotse's manifests, with a JSON object on each line, and other JSON lists."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from orchestra import InputError, InputFile, Table
from orchestra.workloads.audio.lists.entries import (
    PATH_COLUMNS,
    SPEAKER_COLUMNS,
    Entry,
    filled_lines,
)
from orchestra.workloads.audio.lists.times import TIME_COLUMNS, segment, time_columns, units_of


def read_manifest(path: InputFile) -> Iterable[Entry]:
    return [entry for place, record in _records(path) for entry in _entries(place, record)]


def _records(path: InputFile) -> Iterator[tuple[str, dict[str, Any]]]:
    lines = list(filled_lines(path))
    whole = _parsed(" ".join(text for _, text in lines))
    if isinstance(whole, list):
        records = [(f"{path}, entry {n}", record) for n, record in enumerate(whole, 1)]
    elif whole and isinstance(whole, dict) and all(isinstance(r, dict) for r in whole.values()):
        records = [(f"{path}, entry {key!r}", {"id": key, **whole[key]}) for key in whole]
    else:
        records = [(place, _parsed(text)) for place, text in lines]
    for place, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{place} is not a JSON object. Write one whole object on each line.")
        yield place, record


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)


def _entries(place: str, record: dict[str, Any]) -> Iterator[Entry]:
    record = {key.lower(): value for key, value in record.items() if value is not None}
    name = str(record["id"]) if "id" in record else None
    entry = Entry("", place, name, _speaker(record))
    file = next((record[key] for key in PATH_COLUMNS if record.get(key)), None)
    if isinstance(file, dict) and "file" in file:  # SpeechBrain's segment.
        file, record = file["file"], file
    elif isinstance(file, dict):  # As Hugging Face's datasets are saved.
        file = file.get("path")
    times = time_columns(_time_keys(tuple(record)), record, place)
    units = units_of(times, isinstance(record.get("stop"), int), place)
    entry = segment(entry, record, times, units)
    entry = replace(entry, overshoot=math.inf)  # As in NeMo.
    if isinstance(file, str):
        yield replace(entry, path=file)
        return
    try:
        yield from _lhotse(entry, record)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(
            f'{place} names no recording. Give its path as "audio_filepath"; of Lhotse\'s '
            "manifests, give the recordings, or cuts that are not mixed or padded."
        ) from None


@lru_cache(64)
def _time_keys(keys: tuple[str, ...]) -> dict[str, str]:
    return {name: keys[place] for name, place in Table.find(TIME_COLUMNS, keys).items()}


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
