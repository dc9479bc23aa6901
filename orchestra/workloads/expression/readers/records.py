"""The fields of a table's lines, whichever usual separator it has."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from orchestra import InputError, InputFile

MAX_LINE_BYTES = 1 << 28
MAX_COLUMNS = 10_000_000
_HEAD_LINES = 30
_EXCELS_HINT = re.compile(r'"?sep=.?"?\s*', re.IGNORECASE)

Record = tuple[int, list[str]]


def records(file: InputFile, separators: str = "\t;,| ") -> Iterator[Record]:
    """The number and the fields of each line that is not blank."""
    lines = _lines(file, separators)
    head = list(islice(lines, _HEAD_LINES))
    separator = _separator([line for _, line in head], separators)
    for number, line in chain(head, lines):
        try:
            fields = _split(line, separator)
        except csv.Error as error:
            raise InputError(
                f"{file}, line {number}: {error}. Check the quotes there, and that this is "
                "the right file."
            ) from None
        if any(fields):
            yield number, fields


def is_counter(column: Sequence[str]) -> bool:
    """Whether these are the row numbers that R and pandas write."""
    return any(
        all(name == str(number) for number, name in enumerate(column, first)) for first in (0, 1)
    )


def _lines(file: InputFile, separators: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file.lines(max_bytes=MAX_LINE_BYTES), 1):
        if len(line) >= MAX_COLUMNS and max(map(line.count, separators)) >= MAX_COLUMNS:
            raise InputError(
                f"{file}, line {number} has more than {MAX_COLUMNS:,} columns. "
                "Check that this is the right file; .h5ad serves for any matrix."
            )
        if line.strip() and not _EXCELS_HINT.fullmatch(line):
            yield number, line


def _separator(head: list[str], candidates: str) -> str:
    """The first candidate that most lines hold. Commas come late, as they may be decimal."""
    filled = [line for line in head if not line.startswith("#")]
    for candidate in candidates:
        with suppress(csv.Error):
            split = sum(candidate in line and len(_split(line, candidate)) > 1 for line in filled)
            if 2 * split > len(filled):
                return candidate
    return "\t"


def _split(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return list(map(str.strip, fields))
