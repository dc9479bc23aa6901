"""From a stream of rows' vectors to one for each item, which may have many rows or none."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestra.errors import ConfigError
from orchestra.inference.listing import REASON

Vectors = dict[str, NDArray[Any]]
"""Of each kind, one for each row or item."""

NOT_FINITE = "the model gave NaN or infinity"
NUMBER, WEIGHT = "window_number", "window_weight"


@dataclass(frozen=True)
class Items:
    table: pa.Table
    """Their origins, and the reason if one has no vectors."""
    vectors: Vectors
    weights: NDArray[np.float64]
    """The sum of each one's windows' weights."""
    firsts: NDArray[np.bool_]
    """Of windows that were not pooled, those that begin an item."""


@dataclass(frozen=True)
class _Sums:
    table: pa.Table
    weights: NDArray[np.float64]
    sums: Vectors


def pooled(entries: Iterable[pa.Table], rows: Iterable[Vectors], windows: bool) -> Iterator[Items]:
    """`rows` has the vectors of the entries that have no reason. With `windows`, none is pooled."""
    supply, open_item = _Supply(rows), None
    for table in entries:
        sums = _weighted(table, supply)
        if windows or NUMBER not in table.column_names:
            yield _finished(sums)
            continue
        sums = _by_item(sums if open_item is None else _joined(open_item, sums))
        count = len(sums.weights)
        open_item = _part(sums, count - 1, count)  # The next table may go on with it.
        if count > 1:
            yield _finished(_part(sums, 0, count - 1))
    if open_item is not None:
        yield _finished(open_item)


def count_rows(vectors: Vectors) -> int:
    return len(next(iter(vectors.values())))


def joined_vectors(parts: Sequence[Vectors]) -> Vectors:
    for name in parts[0]:
        if len(widths := {part[name].shape[1] for part in parts}) > 1:
            raise ConfigError(
                f"The workload's vectors have widths {sorted(widths)}. Give all one width."
            )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class _Supply:
    """Hands out any number of rows from results of any size."""

    def __init__(self, results: Iterable[Vectors]) -> None:
        self._results = iter(results)
        self._held = next(self._results, {})

    def take(self, count: int) -> Vectors:
        parts, kind = [self._held], next(iter(self._held), None)
        missing = count - len(self._held[kind]) if kind else 0
        while kind and missing > 0:
            parts.append(next(self._results))
            missing -= len(parts[-1][kind])
        joined = joined_vectors(parts)
        self._held = {name: vectors[count:] for name, vectors in joined.items()}
        return {name: vectors[:count] for name, vectors in joined.items()}


def _weighted(table: pa.Table, supply: _Supply) -> _Sums:
    has_row = table[REASON].is_null().to_numpy()
    weights = has_row.astype(np.float64)
    if WEIGHT in table.column_names:
        weights *= table[WEIGHT].fill_null(0).to_numpy()
    sums = {}
    for kind, vectors in supply.take(int(has_row.sum())).items():
        sums[kind] = np.zeros((len(table), vectors.shape[1]))
        sums[kind][has_row] = vectors * weights[has_row, None]
    return _Sums(table, weights, sums)


def _joined(one: _Sums, other: _Sums) -> _Sums:
    return _Sums(
        pa.concat_tables([one.table, other.table]),
        np.concatenate([one.weights, other.weights]),
        {kind: np.concatenate([one.sums[kind], other.sums[kind]]) for kind in one.sums},
    )


def _part(sums: _Sums, start: int, stop: int) -> _Sums:
    own = {kind: values[start:stop] for kind, values in sums.sums.items()}
    return _Sums(sums.table.slice(start, stop - start), sums.weights[start:stop], own)


def first_windows(entries: pa.Table) -> NDArray[np.int64]:
    """Where each item begins."""
    return np.union1d([0], np.flatnonzero(entries[NUMBER].fill_null(0).to_numpy() == 0))


def _by_item(windows: _Sums) -> _Sums:
    firsts = first_windows(windows.table)
    table = windows.table.take(firsts)
    if "end" in table.column_names:
        lasts = np.fromiter(chain(firsts[1:], [len(windows.table)]), np.int64) - 1
        ends = windows.table["end"].take(lasts)
        if {"start", "strand"} <= set(table.column_names):  # The - strand's windows run backwards.
            reverse = pc.equal(table["strand"].cast(pa.string()), "-").fill_null(False)
            starts = pc.if_else(reverse, windows.table["start"].take(lasts), table["start"])
            table = table.set_column(table.column_names.index("start"), "start", starts)
            ends = pc.if_else(reverse, table["end"], ends)
        table = table.set_column(table.column_names.index("end"), "end", ends)
    with np.errstate(invalid="ignore"):
        sums = {kind: np.add.reduceat(values, firsts) for kind, values in windows.sums.items()}
    return _Sums(table, np.add.reduceat(windows.weights, firsts), sums)


def _finished(sums: _Sums) -> Items:
    has_rows = sums.weights > 0
    divisors = np.where(has_rows, sums.weights, np.nan)[:, None]
    vectors = {kind: (values / divisors).astype(np.float32) for kind, values in sums.sums.items()}
    finite = np.logical_and.reduce([has_rows, *(np.isfinite(v).all(1) for v in vectors.values())])
    own = sums.table[REASON].fill_null("its windows have no weight")
    reasons = pc.if_else(finite, None, pc.if_else(has_rows, NOT_FINITE, own))
    origin = [name for name in sums.table.column_names if name not in (NUMBER, WEIGHT, REASON)]
    columns = {name: sums.table[name] for name in origin}
    firsts = np.ones(len(sums.table), bool)
    if NUMBER in sums.table.column_names:
        firsts = sums.table[NUMBER].fill_null(0).to_numpy() == 0
    return Items(pa.table({**columns, REASON: reasons}), vectors, sums.weights, firsts)
