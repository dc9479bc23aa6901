"""A source's rows as blocks, and beside them a list of every item in order, with a row or not."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestra.blocks.piece import origin_column
from orchestra.contract.columns import numeric_column
from orchestra.contract.copies import row_hashes
from orchestra.contract.inputs import InputFile
from orchestra.contract.source import Dataset, Rows, Skipped, Source
from orchestra.contract.workload import Workload, unwrapped
from orchestra.preparation.input import as_source
from orchestra.storage import Location

REASON, CONTENT = "reason", "window_content"
PLACE = {"file": pa.string(), "name": pa.string(), "start": pa.int64(), "end": pa.int64()}
_TAKEN_NAMES = (REASON, "embedding")
_ENTRIES_IN_A_FILE = 1 << 15
ENTRIES_AT_ONCE = 1 << 12


class Listing(Source):
    """Every row is put in the split "train", so that the blocks keep their order."""

    def __init__(self, source: Source, directory: Location, hashed: bool = False) -> None:
        self._source, self._directory, self._hashed = source, directory, hashed

    def pieces(self) -> list[Any]:
        return list(enumerate(self._source.pieces()))

    def read(self, piece: Any, metadata: Mapping[str, Any]) -> Iterator[Any]:
        number, own = piece
        entries: list[pa.Table] = []
        waiting = listed = 0
        has_rows = False
        for item, table in with_entries(self._source.read(own, metadata), self._hashed):
            yield item
            if table is None:
                continue
            if isinstance(item, Rows) and not has_rows:
                has_rows = True
                _write(self._directory / "schema.arrow", [table.slice(0, 0)])
            entries.append(table)
            if (waiting := waiting + len(table)) >= _ENTRIES_IN_A_FILE:
                _write(self._file(number, listed), entries)
                entries, listed, waiting = [], listed + waiting, 0
        if entries:
            _write(self._file(number, listed), entries)

    def review(self, dataset: Dataset) -> None:
        self._source.review(dataset)

    def tables(self, at_once: int = ENTRIES_AT_ONCE) -> Iterator[pa.Table]:
        """The origin columns and the reason, which is null for an entry that has a row."""
        schema = _read(self._directory / "schema.arrow").schema
        for file in (self._directory / "entries").children():
            table = _read(file)
            columns = [
                table[name] if name in table.column_names else pa.nulls(len(table))
                for name in schema.names
            ]
            table = pa.table(columns, schema.names).cast(schema)
            for first in range(0, len(table), at_once):
                yield table.slice(first, at_once)

    def _file(self, piece: int, first: int) -> Location:
        return self._directory / f"entries/{piece:09d}-{first:012d}.arrow"


def item_source(workload: Workload, columns: Sequence[str] = ()) -> Source:
    """`columns` names what is wanted of each item."""
    own = unwrapped(workload)
    source = own.embedding_source(columns)
    return as_source(own.source() if source is None else source, own)


def with_entries(items: Iterable[Any], hashed: bool) -> Iterator[tuple[Any, pa.Table | None]]:
    """What a source yields, each with its lines of the list. `hashed` adds each row's `CONTENT`."""
    for item in items:
        table = None
        if isinstance(item, Rows):
            columns = {name: numeric_column(name, v) for name, v in item.columns.items()}
            table = _entries(item.origin, len(next(iter(columns.values()))), None)
            if hashed and len(table):
                hashes = row_hashes(columns[name] for name in sorted(columns))
                table = table.append_column(CONTENT, pa.array(hashes))
            item = Rows(columns, "train")
        elif isinstance(item, Skipped) and item.origin:
            sizes = [len(values) for values in item.origin.values() if not np.isscalar(values)]
            table = _entries(item.origin, max(sizes, default=1), item.reason)
        yield item, table or None


def placed(table: pa.Table, file_names: Mapping[str, str], first: int = 0) -> pa.Table:
    """With `file`, `name`, `start` and `end` first. Items with no name are numbered."""
    columns = {name: pa.nulls(len(table), kind) for name, kind in PLACE.items()}
    columns |= dict(zip(table.column_names, table.columns, strict=True))
    if "name" not in table.column_names:
        columns["name"] = pa.array(range(first, first + len(table))).cast(pa.string())
    files = columns["file"].cast(pa.string()).to_pylist()
    columns["file"] = pa.array([file_names.get(file, file) for file in files], pa.string())
    return pa.table(columns)


def file_names(files: Sequence[InputFile]) -> dict[str, str]:
    """A name for each address. Files of one name are named from the folder that holds them all."""
    by_name = defaultdict(set)
    for file in files:
        by_name[file.name].add(file.uri)
    names: dict[str, str] = {}
    for name, uris in by_name.items():
        shared = posixpath.commonprefix(list(uris)).rfind("/") + 1
        names |= {_text(uri): _text(uri[shared:] if len(uris) > 1 else name) for uri in uris}
    return names


def file_paths(files: Sequence[InputFile]) -> dict[str, str]:
    """For each of those names, its path from the folder that holds all the files."""
    names = file_names(files)
    shared = posixpath.commonprefix(list(names)).rfind("/") + 1
    return {name: uri[shared:] for uri, name in names.items()}


def _text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _entries(origin: Mapping[str, Any], count: int, reason: str | None) -> pa.Table:
    columns = {}
    for name, values in origin.items():
        array = origin_column(name, values, count)
        unknown = array.null_count == count  # Its type is that of the other entries.
        columns[f"origin.{name}" if name in _TAKEN_NAMES else name] = (
            pa.nulls(count) if unknown and reason else array
        )
    return pa.table({**columns, REASON: pa.repeat(pa.scalar(reason, pa.string()), count)})


def _write(location: Location, tables: list[pa.Table]) -> None:
    table = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    location.write_bytes(memoryview(sink.getvalue()), durable=False)


def _read(location: Location) -> pa.Table:
    return pa.ipc.open_stream(location.read_bytes()).read_all()
