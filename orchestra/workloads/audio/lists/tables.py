"""Tables with a column of paths, fairseq's lists, and plain lists of paths."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from orchestra import InputError, InputFile
from orchestra.workloads.audio.lists.entries import (
    SPEAKER_COLUMNS,
    Entry,
    Line,
    filled_lines,
    is_audio,
    suffix_of,
    unquoted,
    without_titles,
)

HEADER_WITHIN = 20
PATH_COLUMNS = ("file_path", "filepath", "audio_filepath", "path", "file", "filename", "file_name")
_WITH_LENGTH = re.compile(r"[^\s./]*[./]\S*\t\d+\s*$")
# What follows a path where another separator has replaced the tab: a length, and empty cells.
_LENGTH_AFTER = re.compile(r"([\s,;|]{1,9}\"?\d{1,18}\"?)?[,;]{0,99}$")


def read_table(path: InputFile) -> Iterable[Entry]:
    lines = filled_lines(path)
    head = list(itertools.islice(lines, HEADER_WITHIN))
    for index, line in enumerate(head):
        for delimiter in "\t,;| ":
            header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in _cells(line, delimiter)]
            column = next((name for name in PATH_COLUMNS if name in header), None)
            below = head[index + 1 :]
            # A title or a path may also hold the word `file` between spaces.
            if column and (delimiter != " " or _heads_audio(header, column, below)):
                _require_no_recording(head[:index], delimiter)
                return _columns(itertools.chain(below, lines), delimiter, header, column, line[1])
    cells = [text.strip().split("\t") for _, text in head]
    with_audio = {place for row in cells for place, cell in enumerate(row) if is_audio(cell)}
    if (suffix_of(path) == ".csv" and head) or min(with_audio, default=0) > 0:
        raise InputError(
            f"{path} has no column of paths in its first {HEADER_WITHIN} lines. "
            f"Head that column with one of {', '.join(PATH_COLUMNS)}."
        )
    return _fairseq(itertools.chain(head, lines), suffix_of(path) == ".tsv")


def _require_no_recording(titles: list[Line], delimiter: str) -> None:
    for line in titles:
        if not line[1].startswith("#") and any(map(is_audio, _cells(line, delimiter))):
            raise InputError(f"{line[0]} stands above the header. Move the header to the top.")


def _heads_audio(header: list[str], column: str, below: list[Line]) -> bool:
    cells = _cells(below[0], " ") if below else []
    is_header = not any(map(is_audio, header)) and len(cells) == len(header)
    return is_header and is_audio(cells[header.index(column)])


def _cells(line: Line, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line[1]], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{line[0]}: {error}. Shorten or remove that cell.") from None
    return [cell.strip() for cell in cells]


def _columns(
    lines: Iterator[Line], delimiter: str, header: list[str], path: str, header_text: str
) -> Iterable[Entry]:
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


def _fairseq(lines: Iterator[Line], tsv: bool) -> Iterable[Entry]:
    """A root, then paths and lengths; or a plain list of paths."""

    def first_cell(text: str) -> str:
        cell = text.split("\t")[0].strip()
        path = unquoted(_LENGTH_AFTER.sub("", cell))
        return path if is_audio(path) else unquoted(cell.rstrip(",;"))

    rest = (line for line in lines if not line[1].startswith("# "))
    head = list(itertools.islice(rest, HEADER_WITHIN))
    audio = [is_audio(first_cell(text)) or bool(_WITH_LENGTH.match(text)) for _, text in head]
    first = audio.index(True) if any(audio) else min(1, len(head))
    if not tsv and not any("\t" in text.strip() for _, text in head[first:]):
        first = 0
    above = [first_cell(text) for _, text in reversed(head[:first])] or [""]
    root = next((cell for cell in above if cell.startswith(("/", ".", "~"))), above[0])
    lines = itertools.chain(head[first:], rest)
    return without_titles([Entry(first_cell(text), place, root=root) for place, text in lines])
