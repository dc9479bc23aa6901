"""Gathering rows from mapped blocks."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from orchestra.blocks.format import Block, batch_columns, cache_key, local_copy, open_block
from orchestra.blocks.grouping import GroupedOrder
from orchestra.blocks.manifest import Manifest
from orchestra.blocks.mixture import MixedOrder
from orchestra.blocks.order import ROW_BITS, Indices, Order, share
from orchestra.config.mix import WEIGHT, history
from orchestra.config.schema import Config
from orchestra.errors import DamagedBlockError
from orchestra.storage import Location
from orchestra.storage.cache import node_cache

_THREADS = 8


class Fetcher:
    """It only saves time: whoever opens a block waits for it, or fetches it, and sees any error."""

    def __init__(self, directory: Location, on_fetch: Callable[[], None]) -> None:
        self._directory, self._on_fetch = directory, on_fetch
        self._wanted: deque[Block] = deque()
        self._threads = 0
        self._lock = threading.Lock()

    def want(self, blocks: Iterable[Block]) -> None:
        """These, in order, in place of those wanted before, as far as the cache can hold them."""
        cache, missing, size = node_cache(), deque[Block](), 0
        for block in blocks:
            if (size := size + block.size) > cache.bound:
                break
            if not cache.refresh(cache_key(block)):
                missing.append(block)
        with self._lock:
            self._wanted = missing
            # Unlike an executor's, these threads do not keep the process alive in an outage.
            for _ in range(min(_THREADS - self._threads, len(missing))):
                self._threads += 1
                threading.Thread(target=self._work, name="orchestra-fetch", daemon=True).start()

    def _work(self) -> None:
        while block := self._next():
            with suppress(Exception), local_copy(self._directory, block):
                self._on_fetch()

    def _next(self) -> Block | None:
        with self._lock:
            self._threads -= not self._wanted
            return self._wanted.popleft() if self._wanted else None


_MAPPED_BLOCKS = 2048
_CHUNK_BYTES = 4 << 20
_CHUNK_ROWS = 16384
_CHUNKS_AHEAD = 8
_ROWS_ORDERED_AT_ONCE = 1 << 15
_LOOKS_PER_WINDOW = 8
_VALID_IDS = 1 << 62
_ODD = np.uint64(0x9E3779B97F4A7C15)

Columns = dict[str, NDArray[Any]]
AnyOrder = Order | MixedOrder | GroupedOrder
LENGTH = "length"


class HostBatch(NamedTuple):
    ids: Indices
    columns: Columns


class Reader:
    """One split's rows by number.

    A block's checksum is checked at its first use. A mapped file may change after that, so a sum
    of each row is then taken, and every row that is given out is checked against it.
    """

    def __init__(
        self, manifest: Manifest, split: str, on_fetch: Callable[[], None] = lambda: None
    ) -> None:
        self._directory = manifest.directory
        self._blocks = manifest.blocks[split]
        self._columns = [column for column in manifest.columns if not column.origin]
        self._starts = np.cumsum([0] + [block.rows for block in self._blocks])
        gaps = manifest.left_out(split)
        self._skipped = np.cumsum([0, *np.diff(gaps)[:, 0]])
        self._gaps = gaps[:, 0] - self._skipped[:-1]
        most = _MAPPED_BLOCKS + len(manifest.mix)
        self._row_sums = lru_cache(most)(self._verify)
        self.is_remote = manifest.directory.is_remote
        self._fetcher = Fetcher(manifest.directory, on_fetch) if self.is_remote else None
        # A mapped file keeps its room after the cache has evicted it.
        self._mapped = lru_cache(0 if self.is_remote else most)(self._map)
        row_bytes = sum(column.row_bytes for column in self._columns)
        self.chunk_rows = min(_CHUNK_ROWS, _CHUNK_BYTES // row_bytes)

    def blocks_of(self, rows: Indices) -> Indices:
        return np.searchsorted(self._starts, self._stored(rows), side="right") - 1

    def lengths(self, rows: Indices) -> Indices:
        """Of the column `length`, without reading the others."""
        blocks, stored, found = self.blocks_of(rows), self._stored(rows), np.empty_like(rows)
        self.fetch_ahead([blocks])
        ascending = np.argsort(blocks)
        numbers, edges = np.unique(blocks[ascending], return_index=True)
        for block, own in zip(numbers.tolist(), np.split(ascending, edges[1:]), strict=True):
            self._row_sums(block)
            found[own] = self._mapped(block)[LENGTH][stored[own] - self._starts[block]]
        return found

    def fetch_ahead(self, groups: Sequence[Indices]) -> None:
        """Have these groups of blocks brought from the bucket, the first one first."""
        wanted = dict.fromkeys(index for group in groups for index in np.unique(group).tolist())
        if self._fetcher:
            self._fetcher.want(self._blocks[index] for index in wanted)

    def gather(self, rows: Indices) -> Columns:
        """Block by block and then into order: two copies with `take` beat one with a scatter."""
        ascending = np.argsort(rows)
        rows = self._stored(rows[ascending])
        if not 0 <= rows[0] <= rows[-1] < self._starts[-1]:
            raise IndexError(f"rows {rows[0]} to {rows[-1]} of {self._starts[-1]}")
        edges = np.searchsorted(rows, self._starts)
        staged = {c.name: np.empty((len(rows), *c.shape), c.dtype) for c in self._columns}
        blocks = np.flatnonzero(counts := np.diff(edges))
        within = rows - np.repeat(self._starts[blocks], counts[blocks])
        expected = np.empty(len(rows), np.uint32)
        for block, start, stop in np.array([blocks, edges[blocks], edges[blocks + 1]]).T.tolist():
            self._row_sums(block).take(within[start:stop], 0, expected[start:stop], "clip")
            for name, values in self._mapped(block).items():
                # Any mode but "clip" copies again.
                values.take(within[start:stop], 0, staged[name][start:stop], "clip")
        if (wrong := _sums(staged) != expected).any():
            self._refuse(self._blocks[np.repeat(blocks, counts[blocks])[wrong][0]])
        places = np.empty_like(ascending)
        places[ascending] = np.arange(len(rows))
        return {name: values.take(places, 0) for name, values in staged.items()}

    def _stored(self, rows: Indices) -> Indices:
        """Their places among all rows, with those that a mixture leaves out."""
        if not len(self._gaps):
            return rows
        stored: Indices = rows + self._skipped[np.searchsorted(self._gaps, rows, side="right")]
        return stored

    def _map(self, index: int) -> Columns:
        batch = open_block(self._directory, self._blocks[index], verify=False)
        return batch_columns(batch, self._columns, self._directory)

    def _verify(self, index: int) -> NDArray[np.uint32]:
        batch = open_block(self._directory, self._blocks[index])
        sums = _sums(batch_columns(batch, self._columns, self._directory))
        open_block(self._directory, self._blocks[index])  # Or the sums might be of damaged rows.
        return sums

    def _refuse(self, block: Block) -> NoReturn:
        open_block(self._directory, block)  # This also clears a bucket's block from the cache.
        message = f"The block {block.place(self._directory)} changed while it was read."
        raise DamagedBlockError(message, block.file)


def _sums(columns: Columns) -> NDArray[np.uint32]:
    """A number for each row, from its bytes taken as the widest words that fit."""
    total: Any = 0
    for values in columns.values():
        rows = values.reshape(len(values), -1).view(np.uint8)
        words = rows.view(f"u{math.gcd(rows.shape[1], 8)}")
        total = (total + np.einsum("ij->i", words, dtype=np.uint64)) * _ODD
    sums: NDArray[np.uint32] = (total >> np.uint64(32)).astype(np.uint32)
    return sums


def training_order(manifest: Manifest, seed: int, batch_size: int) -> Order:
    return Order([block.rows for block in manifest.blocks["train"]], seed, batch_size)


def mixed_order(manifest: Manifest, config: Config) -> MixedOrder:
    assert config.mix
    rows = manifest.block_rows("train")
    histories = [history(config.mix[part.name][WEIGHT]) for part in manifest.mix]
    sources = [rows[span] for span in manifest.spans("train")]
    return MixedOrder(sources, histories, config.run.seed, config.train.batch_size)


def order_of(manifest: Manifest, config: Config, reader: Reader) -> AnyOrder:
    """That of a run with these settings."""
    seed, train = config.run.seed, config.train
    order: Order | MixedOrder
    if manifest.mix:
        order = mixed_order(manifest, config)
    else:
        order = training_order(manifest, seed, train.batch_size)
    return GroupedOrder(order, seed, reader.lengths) if train.group_by_length else order


def training_batches(
    reader: Reader, order: AnyOrder, steps: range, slots: range
) -> Iterator[list[HostBatch]]:
    """A rank's rows for each step, several steps at a time, which costs less than one by one."""
    stride = max(1, reader.chunk_rows // len(slots))
    look = max(1, order.window_steps // _LOOKS_PER_WINDOW)
    if reader.is_remote:  # Or one gather could need more blocks than the cache holds.
        stride = min(stride, look)
    try:
        for end, ids in _chunks_of_rows(order, steps, slots, stride):
            rows = ids & ROW_BITS
            if reader.is_remote:
                soon = order.blocks_open_at(min(end + look, steps[-1]), slots)
                reader.fetch_ahead([reader.blocks_of(rows), soon])
            yield _cut(ids, reader.gather(rows), len(slots))
    finally:
        reader.fetch_ahead([])


def _chunks_of_rows(
    order: AnyOrder, steps: range, slots: range, stride: int
) -> Iterator[tuple[int, Indices]]:
    """The rows of `stride` steps at a time, and the step that follows them."""
    step, at_once = steps.start, stride * max(1, _ROWS_ORDERED_AT_ONCE // (stride * len(slots)))
    while step < steps.stop:
        stop = min(steps.stop, order.stretch(step).stop, step + at_once)
        ordered = order.rows(range(step, stop), slots)
        for start in range(0, len(ordered), stride):
            rows = ordered[start : start + stride]
            step += len(rows)
            yield step, rows.ravel()


def held_out_batches(
    reader: Reader,
    total: int,
    limit: int | None,
    rank: int,
    workers: int,
    size: int,
    first: int = 0,
) -> Iterator[list[HostBatch]]:
    """A rank's share of `total` held-out rows, or of `limit` of them, evenly spread.

    A source's rows begin at `first`. Their ids do not, so they are as they would be alone.
    """
    count = min(total, limit or total)
    mine = share(count, rank, workers)
    stride = size * max(1, reader.chunk_rows // size)
    try:
        for start in range(mine.start, mine.stop, stride):
            soon = np.arange(start, min(start + _CHUNKS_AHEAD * stride, mine.stop)) * total // count
            if reader.is_remote:
                reader.fetch_ahead([reader.blocks_of(first + soon)])
            yield _cut(soon[:stride] + _VALID_IDS, reader.gather(first + soon[:stride]), size)
    finally:
        reader.fetch_ahead([])


def _cut(ids: Indices, columns: Columns, size: int) -> list[HostBatch]:
    return [
        HostBatch(ids[i : i + size], {name: v[i : i + size] for name, v in columns.items()})
        for i in range(0, len(ids), size)
    ]
