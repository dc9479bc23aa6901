"""Kaldi's `wav.scp`, with the `segments` and `utt2spk` beside it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from orchestra import InputError, InputFile, find_files
from orchestra.workloads.audio.lists.entries import (
    OVERSHOOT_S,
    Entry,
    filled_lines,
    seconds_of,
    unquoted,
    without_titles,
)


def read_kaldi(path: InputFile) -> Iterable[Entry]:
    entries = list(_utterances(path))
    if not (utt2spk := _beside(path, "utt2spk")):
        return entries
    lines, names = list(_keyed(utt2spk, "a speaker")), {entry.name for entry in entries}
    speakers = {key: _speaker(place, rest) for place, key, rest in lines if key in names}
    if entries and lines and not speakers:
        raise InputError(
            f"{utt2spk} names none of the utterances, such as '{entries[0].name}'. "
            "Begin each of its lines with one, or remove it."
        )
    return (replace(entry, speaker=speakers.get(entry.name or "")) for entry in entries)


def _speaker(place: str, text: str) -> str:
    if len(text.split()) > 1 and unquoted(text) == text:
        raise InputError(f"{place}: write only an utterance and its speaker, one word each.")
    return unquoted(text)


def _utterances(path: InputFile) -> Iterable[Entry]:
    listed = [Entry(unquoted(rest), place, key) for place, key, rest in _keyed(path, "a path")]
    recordings = {entry.name: entry for entry in without_titles(listed)}
    if not (segments := _beside(path, "segments")):
        yield from recordings.values()
        return
    unused = dict(recordings)
    for place, name, rest in _keyed(segments, "a recording, a start and an end"):
        fields = list(map(unquoted, rest.split()))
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
            start=seconds_of(fields[1], place, "start"),
            end=None if to_the_end else seconds_of(fields[2], place, "end"),
            overshoot=OVERSHOOT_S,
            channel=int(fields[3]) if fields[3:] else None,
        )
    if len(unused) == len(recordings):
        raise InputError(f"{segments} lists no segment. Add some, or remove it to use whole files.")
    yield from (replace(entry, unused=True) for entry in unused.values())


def _beside(file: InputFile, name: str) -> InputFile | None:
    uri = f"{file.uri.rpartition('/')[0]}/{name}"
    with suppress(InputError):
        return next((found for found in find_files(uri) if found.uri == uri), None)
    return None


def _keyed(path: InputFile, expected: str) -> Iterator[tuple[str, str, str]]:
    """Each line's place, its first word, and the rest."""
    seen = set()
    for place, text in filled_lines(path):
        key, *rest = text.strip().split(maxsplit=1)
        key = unquoted(key)
        if key.startswith("#"):
            continue
        if not rest:
            raise InputError(f"{place}: write an id, a space, then {expected}.")
        if key in seen:
            raise InputError(f"{place}: the id '{key}' is used twice. Rename or remove one.")
        seen.add(key)
        yield place, key, rest[0]
