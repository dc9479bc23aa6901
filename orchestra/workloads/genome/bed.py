"""Reading a BED file of regions, with the split of each in a fourth column."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestra import InputError, InputFile
from orchestra.workloads.genome.settings import GenomeData

MAX_LINE_BYTES = 100_000
MAX_TITLE_LINES = 100
_SEPARATORS = "\t;,|"
_FORM = "Each line needs a contig, a start, an end and optionally a split, with tabs between."
_ASIDE = re.compile(r"""["']?(#|(track|browser)\s|sep=)""")
_GROUPED = re.compile(r"\d{1,3}([,' \xa0\u202f]\d{3})+")
# R writes 1e+05, and pandas 100.0. But 1.000 may be a thousand, so it is refused.
_NUMBER = re.compile(r"\d{1,15}(\.00?)?|\d(\.\d{1,15})?[eE]\+?(0?\d|1[0-4])")


class Interval(NamedTuple):
    contig: str
    start: int
    end: int
    label: str
    line: int


def read_intervals(file: InputFile, settings: GenomeData) -> dict[str, list[Interval]]:
    """The intervals under "train", "valid" and "test"."""
    intervals = list(listed_intervals(file))
    if not intervals:
        raise InputError(f"{file} holds no interval. {_FORM}")
    valid = {label.lower() for label in settings.valid_labels}
    test = {label.lower() for label in settings.test_labels}
    labels = {interval.label for interval in intervals}
    trained = {"train", "training"}
    others = labels - valid - test - trained
    # Folds train unless they are named. Beside "train", an unknown label is more likely a slip.
    if valid and labels != {""} and others and (labels & trained or not labels & valid):
        first = next(interval for interval in intervals if interval.label in others)
        raise InputError(
            f"{file}, line {first.line}: {first.label!r} is not a known split; the fourth column "
            f"holds {_some(labels)}. Correct it, or name the held-out ones in data.valid_labels "
            "and those to leave out in data.test_labels. With data.valid_labels=[], "
            "data.split_by decides."
        )
    if others - {""} and (absent := test - labels - {"test"}):
        raise InputError(
            f"{file} has no label {min(absent)!r}, only {_some(labels)}. Correct data.test_labels."
        )
    splits: dict[str, list[Interval]] = {"train": [], "valid": [], "test": []}
    for interval in intervals:
        label = interval.label
        splits["valid" if label in valid else "test" if label in test else "train"].append(interval)
    return splits


def _some(labels: set[str]) -> str:
    return ", ".join(map(repr, sorted(labels)[:12])) + (" and more" if len(labels) > 12 else "")


def listed_intervals(file: InputFile) -> Iterator[Interval]:
    titles = 0
    started = False
    for number, line in enumerate(map(str.strip, file.lines(max_bytes=MAX_LINE_BYTES)), 1):
        separated = _separated(line)
        fields = separated or [word.strip('"') for word in line.split()]
        if _ASIDE.match(line) or not line.strip(_SEPARATORS + '" '):
            continue
        contig, first, last, label = [*fields, "", "", ""][:4]
        start, end = _position(first), _position(last)
        if start is None or end is None or not contig:
            # Above the first interval, a line is a title or a header unless it looks like a slip.
            slip = first.lstrip("-")[:1].isdigit() and (len(fields) == 2 or last[:1].isdigit())
            slip |= bool(separated or "\t" in line) and (start is not None or end is not None)
            if started or slip or (titles := titles + 1) > MAX_TITLE_LINES:
                raise InputError(f"{file}, line {number}: cannot read {line[:80]!r}. {_FORM}")
            continue
        if end < start:
            raise InputError(f"{file}, line {number}: {end} is before {start}. Swap the two.")
        started = True
        yield Interval(contig, start, end, label.lower(), number)


def _separated(line: str) -> list[str]:
    """The fields, if something other than spaces lies between them."""
    for separator in _SEPARATORS:
        if line.count(separator) >= 2:
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            fields = [field.strip() for field in fields]
            # In `chr1 1,000 2,000` the commas separate nothing.
            if len(fields) > 2 and not re.search(r"\s\d", fields[0]):
                return fields
    return []


def _position(field: str) -> int | None:
    if _GROUPED.fullmatch(field):
        field = re.sub(r"\D", "", field)
    if not _NUMBER.fullmatch(field) or not float(field).is_integer():
        return None
    return int(float(field))
