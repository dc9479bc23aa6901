"""Sequences that are not in FASTA files: the cells of a table, or a text file for each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from orchestra import (
    InputError,
    InputFile,
    Rows,
    Skipped,
    Source,
    Table,
    distinct_names,
    find_files,
)
from orchestra.workloads.genome.items import EMPTY, UNKNOWN, runs_of
from orchestra.workloads.genome.rows import READ_BASES, encoded
from orchestra.workloads.genome.settings import GenomeData
from orchestra.workloads.genome.source import SUFFIXES
from orchestra.workloads.genome.tokens import LETTERS, A

_PACKINGS = ("", ".gz", ".bz2", ".xz")
_TABLES = (*(kind + one for kind in (".csv", ".tsv") for one in _PACKINGS), ".parquet", ".pq")
_TEXTS = tuple(f".txt{one}" for one in _PACKINGS)
_COLUMNS = {
    "sequence": (r"seq(uence)?s?|dna(_seq(uence)?)?|bases", r"\w+_seq(uence)?|text"),
    "name": ("name", "id", r"(seq(uence)?|sample|region)_?(name|id)"),
}
_OWN = re.compile(r"file|name|start|end|strand|interval|bases|reason|window_\w+")
_LIKE_BASES = re.compile(r"(?i)[ACGTUN]{8}[A-Z.-]*")
_NOT_A_BASE = re.compile(f"[^{re.escape(bytes(LETTERS).decode())}]")
_PIECE_BYTES, _PIECE_FILES = 8 << 20, 2000
_LONGEST_LINE = 1 << 27

Entry = tuple[str, str, dict[str, str]]
"""A name, the bases, and the table's other cells."""


def table_files(path: Any) -> list[InputFile]:
    """None if it has a FASTA file. Beside tables, a text file is taken for a note."""
    with suppress(InputError):
        files = find_files(path, [*SUFFIXES, *_TABLES, *_TEXTS])
        tables, texts = ([f for f in files if f.uri.lower().endswith(s)] for s in (_TABLES, _TEXTS))
        if len(tables) + len(texts) == len(files) and not _is_fasta((tables or texts)[0]):
            return tables or [file for file in texts if not re.match("(?i)readme", file.name)]
    return []


def _is_fasta(file: InputFile) -> bool:
    if _is_parquet(file):
        return False
    start = next(file.chunks(), b"").lstrip(b"\xef\xbb\xbf \t\r\n")
    return start.startswith(b">") or (start.startswith(b";") and b"\n>" in start)


class SequenceTables(Source):
    """Rows of `tokens`. A table's other columns come as origin columns."""

    def __init__(
        self, settings: GenomeData, files: list[InputFile], columns: Sequence[str]
    ) -> None:
        self.settings, self._files, self._with_bases = settings, files, "bases" in columns

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_files"}

    def files(self) -> list[InputFile]:
        return self._files

    def identity(self) -> object:
        return self.settings.length, self.settings.max_n_fraction, distinct_names(self._files)

    def pieces(self) -> list[tuple[list[InputFile], list[str]]]:
        groups: list[list[InputFile]] = [[]]
        size = 0
        for file in self._files:
            if size >= _PIECE_BYTES or len(groups[-1]) == _PIECE_FILES:
                groups.append([])
                size = 0
            groups[-1].append(file)
            size += file.size
        tables = [_Sequences(file) for file in self._files[:_PIECE_FILES]]
        for table in tables[:10]:
            table.report()
        others = list(dict.fromkeys(name for table in tables for name in table.others))
        return [(group, others) for group in groups]

    def read(
        self, piece: tuple[list[InputFile], list[str]], metadata: Mapping[str, Any]
    ) -> Iterator[Rows | Skipped]:
        files, others = piece
        waiting: list[tuple[str, Entry]] = []
        size = 0
        for file in files:
            for entry in _Sequences(file):
                waiting.append((file.uri, entry))
                if (size := size + len(entry[1]) + self.settings.length) >= READ_BASES:
                    yield from self._windows(waiting, others)
                    waiting, size = [], 0
        if waiting:
            yield from self._windows(waiting, others)

    def _windows(
        self, entries: list[tuple[str, Entry]], others: list[str]
    ) -> Iterator[Rows | Skipped]:
        length = self.settings.length
        windows = [
            (file, entry, start)
            for file, entry in entries
            for start in range(0, max(1, len(entry[1])), length)
        ]
        cut = [entry[1][start : start + length] for _, entry, start in windows]
        tokens = encoded("".join(one.ljust(length, "\0") for one in cut).encode(), length)
        sizes, starts = np.array(list(map(len, cut))), np.array([one[2] for one in windows])
        origin: dict[str, Any] = {
            "file": [file for file, _, _ in windows],
            "name": [entry[0] for _, entry, _ in windows],
            "start": starts,
            "end": starts + sizes,
            **{name: [entry[2].get(name, "") for _, entry, _ in windows] for name in others},
            "window_number": starts // length,
            "window_weight": sizes,
        }
        if self._with_bases:
            origin["bases"] = ["" if start else entry[1] for _, entry, start in windows]
        unknown = sizes - (tokens - np.uint8(A) < 4).sum(1)
        faults = np.where(sizes, unknown > self.settings.max_n_fraction * sizes, 2)
        for run in runs_of(faults):
            own = {name: values[run] for name, values in origin.items()}
            if fault := faults[run.start]:
                yield Skipped(EMPTY if fault == 2 else UNKNOWN, run.stop - run.start, origin=own)
            else:
                yield Rows({"tokens": tokens[run]}, origin=own)


class _Sequences:
    """One file's. Those with no name are numbered from 1; a lone one is named for its file."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._table = file, None
        if _is_parquet(file):
            header, aside = self._parquet.schema_arrow.names, set[int]()
            self._at = Table.find(_COLUMNS, header)
        else:
            self._table = table = Table(file, _COLUMNS, is_row=_has_bases, max_bytes=_LONGEST_LINE)
            header, aside, self._at = table.header, table.numbering, dict(table.columns)
            if self._at.get("name") in aside:
                del self._at["name"]
        first = list(islice(self._rows(), 20))
        width = max([len(header), *(len(cells) for _, cells in first)])
        if "sequence" not in self._at:
            bases = {
                at
                for _, cells in first
                for at, one in enumerate(cells)
                if _LIKE_BASES.fullmatch(one)
            }
            if len(bases := bases or set(range(width == 1 and not header))) != 1:
                raise InputError(
                    f"{file} has {'several columns' if bases else 'no column'} of bases. Head the "
                    "one that you mean 'sequence', or give a FASTA file."
                )
            self._at["sequence"] = bases.pop()
        rest = [at for at in range(width) if at not in {*self._at.values(), *aside}]
        if header[:1] == [""] and 0 in rest:  # As pandas writes an index of names.
            self._at.setdefault("name", rest.pop(0))
        # With no header, what follows the bases is their label, and what precedes them their name.
        usual = {self._at["sequence"] + 1: "label"} if width - self._at["sequence"] == 2 else {}
        if not header and self._at["sequence"] - 1 in rest and usual:
            self._at["name"] = rest.pop(rest.index(self._at["sequence"] - 1))
        names = dict(enumerate(header)) if header else usual
        named = {names.get(at) or f"column{at + 1}": at for at in rest}
        self.others = {f"table.{n}" if _OWN.fullmatch(n) else n: at for n, at in named.items()}
        self._is_lone = width == 1 and len(first) == 1 and not header

    def report(self) -> None:
        if self._table and not self._is_lone:
            self._table.report(self._at)

    def __iter__(self) -> Iterator[Entry]:
        def cell(cells: list[str], at: int) -> str:
            return "".join(cells[at : at + 1])

        for number, (line, cells) in enumerate(self._rows(), 1):
            bases = cell(cells, self._at["sequence"])
            bases = "" if bases in ("NA", "NaN", "nan") else "".join(bases.split())
            if wrong := _NOT_A_BASE.search(bases):
                raise InputError(
                    f"{self._file}, {'line' if self._table else 'row'} {line}: {wrong[0]!r} is not "
                    "a base or an IUPAC code. Remove it, or replace it with N."
                )
            name = cell(cells, self._at["name"]) if "name" in self._at else str(number)
            name = self._file.name.rpartition("/")[2].partition(".")[0] if self._is_lone else name
            yield name, bases, {key: cell(cells, at) for key, at in self.others.items()}

    @cached_property
    def _parquet(self) -> Any:
        import pyarrow.parquet

        try:
            return pyarrow.parquet.ParquetFile(self._file.open())
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(
                f"Cannot read {self._file} as Parquet ({error}). Copy it again."
            ) from None

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        if self._table:
            return iter(self._table)
        rows = (row for batch in self._parquet.iter_batches(1024) for row in batch.to_pylist())
        return enumerate((list(map(_text, row.values())) for row in rows), 1)


def _text(value: Any) -> str:
    return (
        ";".join(map(_text, value))
        if isinstance(value, list)
        else ""
        if value is None
        else str(value)
    )


def _has_bases(cells: list[str]) -> bool:
    return any(map(_LIKE_BASES.fullmatch, cells[:50]))


def _is_parquet(file: InputFile) -> bool:
    return file.uri.lower().endswith((".parquet", ".pq"))
