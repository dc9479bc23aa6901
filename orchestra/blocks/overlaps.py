"""Finding rows that one source of a mixture trains on, and another holds out.

Each row is marked as an interval on one axis, and rows are copies where their marks overlap. The
mark is the row's hash; or for a genome, its place in a contig that several sources have.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from orchestra.blocks.build import TaskMap
from orchestra.blocks.format import Block, Column, batch_columns, open_block
from orchestra.blocks.manifest import Manifest
from orchestra.blocks.order import Indices
from orchestra.contract.copies import hashes_of_long_rows
from orchestra.storage import Location

Contigs = Mapping[str, Any]
"""A source's: each one's `file`, `name`, `digest` and `length`; and rows of (contig, start, end)
that are `set_aside` from both splits."""
_ASIDE_BASES = 4096
_NO_ROW = -1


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

    def __call__(self, item: _Item) -> Indices:
        """`(marks, 4)`: start, end, source and row."""
        batch = open_block(self.directory, item.block)
        if self.places is None:
            columns = batch_columns(batch, self.columns, self.directory)
            if (hashes := hashes_of_long_rows(columns)) is None:
                return np.empty((0, 4), np.int64)
            # Blank rows are equal by chance.
            filled = [one.reshape(len(hashes), -1).any(axis=1) for one in columns.values()]
            rows = np.flatnonzero(np.any(filled, axis=0))
            starts = (hashes[rows] >> np.uint64(2)).astype(np.int64)
            ends = starts + 1
        else:
            table = pa.table(batch.select(["file", "name", "start", "end"]))
            table = table.append_column("row", pa.array(np.arange(batch.num_rows)))
            found = table.join(self.places[item.source], ["file", "name"], join_type="inner")
            offsets, rows = found["offset"].to_numpy(), found["row"].to_numpy()
            starts, ends = (offsets + found[side].to_numpy() for side in ("start", "end"))
        return np.column_stack(
            [starts, ends, np.full(len(rows), item.source), item.first_row + rows]
        )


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
    marks = [*tasks("Reading held-out rows", marker, _items(manifest, "valid", places)), *aside]
    if marks and len(held := np.concatenate(marks)):
        distinct, kinds = np.unique(held[:, :3], axis=0, return_inverse=True)
        items, is_seen = _items(manifest, "train", places), np.zeros(len(distinct), bool)
        results = tasks("Looking for copies", partial(_compare, marker, distinct, turns), items)
        for item, (rows, seen) in zip(items, results, strict=True):
            found[item.source]["train"].append(rows)
            is_seen[seen] = True
        lost = held[is_seen[kinds.ravel()] & (held[:, 3] != _NO_ROW)]
        for source in np.unique(lost[:, 2]).tolist():
            found[source]["valid"].append(lost[lost[:, 2] == source, 3])
    return [{split: _edges(rows) for split, rows in own.items()} for own in found]


def _compare(
    marker: _Marker, held: Indices, turns: Indices, item: _Item
) -> tuple[Indices, Indices]:
    """The block's rows that must go, and the `held` marks that must."""
    starts, ends, _, rows = marker(item).T
    longest = (held[:, 1] - held[:, 0]).max()
    low = np.searchsorted(held[:, 0], starts - longest, side="right")
    counts = np.searchsorted(held[:, 0], ends) - low
    own = np.repeat(np.arange(len(rows)), counts)
    other = np.arange(len(own)) + (low - counts.cumsum() + counts)[own]
    is_copy = (held[other, 1] > starts[own]) & (held[other, 2] != item.source)
    yields = turns[held[other, 2]] <= turns[item.source]
    return np.unique(rows[own[is_copy & yields]]), np.unique(other[is_copy & ~yields])


def _items(manifest: Manifest, split: str, places: list[pa.Table] | None) -> list[_Item]:
    items = []
    for source, span in enumerate(manifest.spans(split)):
        first = 0
        for block in manifest.blocks[split][span] if not places or len(places[source]) else ():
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
                aside.append(np.column_stack([spans, np.tile([source, _NO_ROW], (len(spans), 1))]))
    return places, aside


def _edges(rows: list[Indices]) -> list[int]:
    """The start and stop of each unbroken stretch."""
    numbers = np.unique(np.concatenate([np.empty(0, np.int64), *rows]))
    edges: list[int] = np.setxor1d(numbers, numbers + 1, assume_unique=True).tolist()
    return edges
