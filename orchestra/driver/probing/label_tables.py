"""A table of labels as people save it, read into cells under each separator that it may use."""

import csv
import unicodedata
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from orchestra.contract.inputs import InputFile
from orchestra.errors import InputError

MAX_COLUMNS = 100_000
_SEPARATORS = ",\t;| "


class Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def readings(file: InputFile) -> list[list[Line]]:
    """The lines that are not blank, once for each separator that the text holds."""
    texts = [unicodedata.normalize("NFC", text) + "\n" for text in file.lines()]
    found, flaw = [], None
    for separator in _SEPARATORS:
        counts = [text.count(separator) for text in texts]
        if (most := max(counts, default=0)) >= MAX_COLUMNS:
            raise InputError(
                f"{file}, line {counts.index(most) + 1} has more than {MAX_COLUMNS:,} columns. "
                "Give each item a line of its own."
            )
        try:
            found += [_lines(texts, separator)] if most else []
        except csv.Error as error:
            flaw = flaw or error
    if not found:
        raise InputError(
            f"{file} is not a table{f' ({flaw})' if flaw else ''}. Give each item a line, with "
            "its name and its label separated by a comma or a tab."
        )
    return found


def _lines(texts: list[str], separator: str) -> list[Line]:
    split = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    reader = split([*texts, "\n"])
    rows = []
    with suppress(csv.Error):
        rows = [(reader.line_num, cells) for cells in reader]
    if not rows or rows[-1][1]:  # A quotation mark that is never closed took all the rest.
        rows = [(number, next(split([text]))) for number, text in enumerate(texts, 1)]
    lines = (Line(number, [cell.strip() for cell in cells]) for number, cells in rows)
    return [line for line in lines if any(line.cells)]
