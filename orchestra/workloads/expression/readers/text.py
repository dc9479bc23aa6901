"""Text as people save it: packed or not, in any usual encoding, with any usual separator."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from itertools import chain, islice
from typing import Any

from orchestra import InputError, InputFile
from orchestra.workloads.expression.readers.files import leading_bytes

MAX_LINE = 1 << 28
_HEAD_LINES = 30
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_WINDOWS_FALLBACK = "orchestra-cp1252"

Record = tuple[int, list[str]]


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS_FALLBACK, _as_windows_text)


def lines(file: InputFile) -> Iterator[str]:
    start = leading_bytes(file)
    if start.startswith(_WORKBOOKS):
        raise InputError(f"{file} is a workbook or a zip archive. Unpack it, or save it as CSV.")
    opener = next(
        (known for magic, known in _OPENERS.items() if start.startswith(magic)), nullcontext
    )
    try:
        with file.open() as raw, opener(raw) as stream:
            encoding = _encoding(stream.peek(4)[:4])
            with io.TextIOWrapper(stream, encoding, errors=_WINDOWS_FALLBACK) as text:
                while line := text.readline(MAX_LINE):
                    if len(line) == MAX_LINE or "\0" in line:
                        raise InputError(
                            f"{file} is not text in lines of under {MAX_LINE:,} characters. "
                            "Check that it is the right file; .h5ad serves for any matrix."
                        )
                    yield line
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{file} is damaged or cut short ({error}). Copy it again.") from None


def records(file: InputFile, separators: str = "\t;,|") -> Iterator[Record]:
    """The number and the fields of each line that is not blank."""
    with closing(lines(file)) as stream:  # type: ignore[type-var]
        head = list(islice(stream, _HEAD_LINES))
        if head and head[0].strip().strip('"').lower().startswith("sep=") and len(head[0]) < 9:
            head[0] = ""  # Excel's hint.
        number = 0
        try:
            separator = _separator(head, separators)
            for number, line in enumerate(chain(head, stream), 1):
                if any(fields := _split(line, separator)):
                    yield number, fields
        except csv.Error as error:
            raise InputError(
                f"{file}, line {number or 1}: {error}. Check the quotes there, and that this is "
                "the right file."
            ) from None


def is_counter(column: Sequence[str]) -> bool:
    """Whether these are the row numbers that R and pandas write."""
    return any(
        all(name == str(number) for number, name in enumerate(column, first)) for first in (0, 1)
    )


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start[1::2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if start[::2] == b"\0\0" else "utf-8-sig"


def _separator(head: list[str], candidates: str) -> str:
    """The first candidate that most lines hold. Commas come late, as they may be decimal."""
    filled = [line for line in head if line.strip() and not line.startswith("#")]
    for candidate in candidates:
        split = sum(candidate in line and len(_split(line, candidate)) > 1 for line in filled)
        if 2 * split > len(filled):
            return candidate
    return "\t"


def _split(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line.rstrip("\n")
    fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return list(map(str.strip, fields))
