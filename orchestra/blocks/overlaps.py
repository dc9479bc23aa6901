"""Finding rows that one source of a mixture trains on, and another holds out.

Each row is marked as an interval on one axis, and rows are copies where their marks overlap. One
mark is the row's hash. In a genome, another is its place in a contig that several sources have.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from orchestra.blocks.build import TaskMap
from orchestra.blocks.format import Block, Column, batch_columns, open_block
from orchestra.blocks.loader import Columns
from orchestra.blocks.manifest import Manifest
from orchestra.blocks.order import Indices, keyed
from orchestra.blocks.trees import from_bytes, to_bytes
from orchestra.contract.copies import hashes_of_long_rows
from orchestra.contract.notes import read_note, write_note
from orchestra.contract.source import Source
from orchestra.storage import Location

Contigs = Mapping[str, Any]
"""A source's: each one's `file`, `name`, `digest` and `length`; and rows of (contig, start, end)
that are `set_aside` from both splits."""
_ASIDE_BASES = 4096
_NO_ROW = -1
_FIRST_HASH = 1 << 62
_FIRST_WORDS = 4
_Marks = tuple[Indices, Indices, Indices]
"""Rows, starts and ends."""


class _Item(NamedTuple):
    source: int
    block: Block
    first_row: int


@dataclass(frozen=True)
class _Marker:
    directory: Location
    columns: list[Column]
    places: list[pa.Table] | None
    """For each source, the `offset` on the axis of each `file` and `name` that is shared."""

    def __call__(self, item: _Item, beginnings: Indices | None = None) -> Indices:
        """`(marks, 5)`: start, end, source, row, and a hash of the row's beginning.

        With `beginnings`, no more is read of a row that has none of them.
        """
        try:
            batch = open_block(self.directory, item.block, verify=beginnings is None)
        except pa.ArrowException:
            batch = open_block(self.directory, item.block)  # This names the damage.
        columns = batch_columns(batch, self.columns, self.directory)
        own = _beginnings(columns)
        found = [self._by_content(columns, own, beginnings), *self._by_place(batch, item.source)]
        rows, starts, ends = map(np.concatenate, zip(*found, strict=True))
        sources = np.full(len(rows), item.source)
        return np.column_stack([starts, ends, sources, item.first_row + rows, own[rows]])

    def _by_content(self, columns: Columns, own: Indices, wanted: Indices | None) -> _Marks:
        rows = np.arange(len(own))
        if wanted is not None:
            rows = rows[wanted[np.searchsorted(wanted, own) % len(wanted)] == own]
        columns = {name: values[rows] for name, values in columns.items()}
        if not len(rows) or (hashes := hashes_of_long_rows(columns)) is None:
            return rows[:0], rows[:0], rows[:0]
        # Blank rows are equal by chance.
        filled = np.any([one.reshape(len(rows), -1).any(axis=1) for one in columns.values()], 0)
        starts = (hashes[filled] >> np.uint64(3)).astype(np.int64) + _FIRST_HASH
        return rows[filled], starts, starts + 1

    def _by_place(self, batch: pa.RecordBatch, source: int) -> Iterator[_Marks]:
        if self.places and len(self.places[source]):
            table = pa.table(batch.select(["file", "name", "start", "end"]))
            table = table.append_column("row", pa.array(np.arange(batch.num_rows)))
            found = table.join(self.places[source], ["file", "name"], join_type="inner")
            rows, offsets, starts, ends = (
                found[name].to_numpy() for name in ("row", "offset", "start", "end")
            )
            yield rows, offsets + starts, offsets + ends


def _beginnings(columns: Columns) -> Indices:
    widest = max((columns[name] for name in sorted(columns)), key=lambda values: values.nbytes)
    first = widest.reshape(len(widest), -1).view(np.uint8)[:, : 8 * _FIRST_WORDS]
    words = np.zeros((len(first), _FIRST_WORDS), np.int64)
    words.view(np.uint8)[:, : first.shape[1]] = first
    mixed = np.zeros(len(words), np.uint64)
    for word in words.T:
        mixed = keyed(word, mixed)
    return mixed.view(np.int64)


def note_contigs(
    source: Source, root: Location, fingerprint: str, most: float = math.inf
) -> Contigs:
    """A source's, kept for when its input is gone, unless there are more than `most`."""
    contigs: Contigs = source._contigs()  # type: ignore[attr-defined]
    if len(contigs["name"]) <= most:
        write_note(root, f"contigs-{fingerprint}", to_bytes(contigs, "contigs"))
    return contigs


def noted_contigs(root: Location, fingerprint: str) -> Contigs | None:
    return from_bytes(note) if (note := read_note(root, f"contigs-{fingerprint}")) else None


def rows_to_leave_out(
    manifest: Manifest, contigs: Sequence[Contigs] | None, tasks: TaskMap
) -> list[dict[str, list[int]]]:
    """Each source's `Part.left_out`.

    The training copy goes, unless its source joined earlier: it may have been trained on by then,
    so the held-out one goes instead.
    """
    places, aside = _placed(contigs) if contigs else (None, [])
    marker = _Marker(manifest.directory, manifest.columns, places)
    turns = np.array([part.turn for part in manifest.mix])
    found: list[dict[str, list[Indices]]] = [{"train": [], "valid": []} for _ in manifest.mix]
    marks = [*tasks("Reading held-out rows", marker, _items(manifest, "valid")), *aside]
    if marks and len(held := np.concatenate(marks)):
        distinct, kinds = np.unique(held[:, :3], axis=0, return_inverse=True)
        items, is_seen = _items(manifest, "train"), np.zeros(len(distinct), bool)
        results = tasks(
            "Looking for copies",
            partial(_compare, marker, distinct, np.unique(held[:, 4]), turns),
            items,
        )
        for item, (rows, seen) in zip(items, results, strict=True):
            found[item.source]["train"].append(rows)
            is_seen[seen] = True
        lost = held[is_seen[kinds.ravel()] & (held[:, 3] != _NO_ROW)]
        for source in np.unique(lost[:, 2]).tolist():
            found[source]["valid"].append(lost[lost[:, 2] == source, 3])
    return [{split: _edges(rows) for split, rows in own.items()} for own in found]


def _compare(
    marker: _Marker, held: Indices, beginnings: Indices, turns: Indices, item: _Item
) -> tuple[Indices, Indices]:
    """The block's rows that must go, and the `held` marks that must."""
    starts, ends, _, rows, _ = marker(item, beginnings).T
    longest = (held[:, 1] - held[:, 0]).max()
    low = np.searchsorted(held[:, 0], starts - longest, side="right")
    counts = np.searchsorted(held[:, 0], ends) - low
    own = np.repeat(np.arange(len(rows)), counts)
    other = np.arange(len(own)) + (low - counts.cumsum() + counts)[own]
    is_copy = (held[other, 1] > starts[own]) & (held[other, 2] != item.source)
    yields = turns[held[other, 2]] <= turns[item.source]
    return np.unique(rows[own[is_copy & yields]]), np.unique(other[is_copy & ~yields])


def _items(manifest: Manifest, split: str) -> list[_Item]:
    items = []
    for source, span in enumerate(manifest.spans(split)):
        first = 0
        for block in manifest.blocks[split][span]:
            items.append(_Item(source, block, first))
            first += block.rows
    return items


def _placed(contigs: Sequence[Contigs]) -> tuple[list[pa.Table], list[Indices]]:
    """Lay the shared contigs end to end. Also gives the marks of what is set aside in them."""
    own = [np.unique(np.column_stack([one["digest"], one["length"]]), axis=0) for one in contigs]
    kinds, owners = np.unique(np.concatenate(own), axis=0, return_counts=True)
    digests, lengths = kinds[owners > 1].T
    offsets, places, aside = lengths.cumsum() - lengths, [], []
    for source, one in enumerate(contigs):
        shared = np.flatnonzero(np.isin(one["digest"], digests))
        at = dict(
            zip(
                shared.tolist(),
                offsets[np.searchsorted(digests, one["digest"][shared])],
                strict=True,
            )
        )
        names = {key: pa.array([one[key][n] for n in at], pa.string()) for key in ("file", "name")}
        places.append(pa.table(names | {"offset": pa.array(list(at.values()), pa.int64())}))
        for contig, start, end in one["set_aside"].tolist():
            if contig in at:
                starts = np.arange(start, end, _ASIDE_BASES)
                spans = at[contig] + np.column_stack([starts, np.append(starts[1:], end)])
                aside.append(
                    np.column_stack([spans, np.tile([source, _NO_ROW, 0], (len(spans), 1))])
                )
    return places, aside


def _edges(rows: list[Indices]) -> list[int]:
    """The start and stop of each unbroken stretch."""
    numbers = np.unique(np.concatenate([np.empty(0, np.int64), *rows]))
    edges: list[int] = np.setxor1d(numbers, numbers + 1, assume_unique=True).tolist()
    return edges
