"""A source's rows as blocks, and beside them a list of every item in order, with a row or not."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from orchestra.blocks.piece import origin_column
from orchestra.contract.columns import numeric_column
from orchestra.contract.source import Dataset, Rows, Skipped, Source
from orchestra.storage import Location

REASON = "reason"
_TAKEN_NAMES = (REASON, "embedding")
_ENTRIES_IN_A_FILE = 1 << 15
_ENTRIES_AT_ONCE = 1 << 12


class Listing(Source):
    """Every row is put in the split "train", so that the blocks keep their order."""

    def __init__(self, source: Source, directory: Location) -> None:
        self._source, self._directory = source, directory

    def pieces(self) -> list[Any]:
        return list(enumerate(self._source.pieces()))

    def read(self, piece: Any, metadata: Mapping[str, Any]) -> Iterator[Any]:
        number, own = piece
        entries: list[pa.Table] = []
        waiting = listed = 0
        has_rows = False
        for item in self._source.read(own, metadata):
            if isinstance(item, Rows):
                columns = {name: numeric_column(name, v) for name, v in item.columns.items()}
                yield Rows(columns, "train")
                table = _entries(item.origin, len(next(iter(columns.values()))), None)
                if len(table) and not has_rows:
                    has_rows = True
                    _write(self._directory / "schema.arrow", [table.slice(0, 0)])
            else:
                yield item
                if not (isinstance(item, Skipped) and item.origin):
                    continue
                sizes = [len(values) for values in item.origin.values() if not np.isscalar(values)]
                table = _entries(item.origin, max(sizes, default=1), item.reason)
            entries += [table] if len(table) else []
            if (waiting := waiting + len(table)) >= _ENTRIES_IN_A_FILE:
                _write(self._file(number, listed), entries)
                entries, listed, waiting = [], listed + waiting, 0
        if entries:
            _write(self._file(number, listed), entries)

    def review(self, dataset: Dataset) -> None:
        self._source.review(dataset)

    def tables(self) -> Iterator[pa.Table]:
        """The origin columns and the reason, which is null for an entry that has a row."""
        schema = _read(self._directory / "schema.arrow").schema
        for file in (self._directory / "entries").children():
            table = _read(file)
            columns = [
                table[name] if name in table.column_names else pa.nulls(len(table))
                for name in schema.names
            ]
            table = pa.table(columns, schema.names).cast(schema)
            for first in range(0, len(table), _ENTRIES_AT_ONCE):
                yield table.slice(first, _ENTRIES_AT_ONCE)

    def _file(self, piece: int, first: int) -> Location:
        return self._directory / f"entries/{piece:09d}-{first:012d}.arrow"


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
