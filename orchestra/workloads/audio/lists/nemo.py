"""NeMo's manifests: a JSON object on each line."""

import json
from collections.abc import Iterable
from dataclasses import replace

from orchestra import InputError, InputFile
from orchestra.workloads.audio.lists.entries import SPEAKER_COLUMNS, Entry, filled_lines, seconds_of


def read_nemo(path: InputFile) -> Iterable[Entry]:
    entries = []
    for place, text in filled_lines(path):
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{place} is not a JSON object. Write one whole object on each line.")
        record = {key.lower(): value for key, value in record.items()}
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
            start = seconds_of(offset or 0, entry.place, "offset")
            end = start + seconds_of(duration, entry.place, "duration") if duration else None
            entry = replace(entry, start=start, end=end)
        yield entry
