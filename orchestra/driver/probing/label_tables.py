"""A table of labels as people save it, read into cells under each separator that it may use."""

import codecs
import csv
import gzip
import io
import unicodedata
import zlib
from typing import NamedTuple

from orchestra.contract.inputs import InputFile
from orchestra.errors import InputError

_SEPARATORS = ",\t;| "
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def readings(file: InputFile) -> list[list[Line]]:
    """The lines that are not blank, once for each separator that the text holds."""
    text = _text(file)
    found, flaw = [], None
    for separator in (separator for separator in _SEPARATORS if separator in text):
        try:
            found.append(_lines(text, separator))
        except csv.Error as error:
            flaw = flaw or error
    if not found:
        raise InputError(
            f"{file} is not a table{f' ({flaw})' if flaw else ''}. Give each item a line, with "
            "its name and its label separated by a comma or a tab."
        )
    return found


def _lines(text: str, separator: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    lines = (Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [line for line in lines if any(line.cells)]


def _text(file: InputFile) -> str:
    try:
        with file.open() as stream:
            content = stream.read()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {file}: {error}. Copy it again.") from None
    if content.startswith(_WORKBOOKS):
        raise InputError(f"{file} is a workbook or a zip archive. Save it as CSV.")
    try:
        text = content.decode(_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
    if "\0" in text:
        raise InputError(f"{file} is not text. Save the labels as CSV.")
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\x1a", ""))


def _encoding(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in content[:2]:
        return "utf-16-be" if content[0] == 0 else "utf-16-le"
    return "utf-8"
