"""Which rows make up each step: a pure function of the blocks, seed, batch size and step."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ORDER_VERSION = 2
"""Recorded by each run. Any change to the rows that a step gets needs a new one.

Version 2 adds mixtures and grouping by length. A run with neither is recorded as 1.
"""
PASS_SHIFT = 40
ROW_BITS = (1 << PASS_SHIFT) - 1
"""Of a training row's id, those that are its number."""

_LARGE_BLOCKS = 512
_BLOCKS_PER_OPEN_ONE = 16
_MOST_OPEN_BLOCKS = 512
_MOST_LANES = 256
_ROUNDS = 6

Indices = NDArray[np.int64]
Bits = NDArray[np.uint64]


class Stretch(NamedTuple):
    """Steps whose rows follow from one plan: an epoch, or a period of weights."""

    start: int
    end: int
    """Where the plan would end, if no weight changed."""
    stop: int
    """One call for rows may reach no further."""


def share(total: int, rank: int, workers: int) -> range:
    """A rank's part of `total` things. Parts differ by at most one."""
    return range(total * rank // workers, total * (rank + 1) // workers)


def derive_key(*parts: int) -> int:
    """63 well-mixed bits from whole numbers."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = _mix(state + np.uint64(int(part) % 2**64) + np.uint64(0x9E3779B97F4A7C15))
    return int(state[0]) >> 1


class Order:
    """Nothing is kept for each row, so any step of any corpus can be entered directly."""

    def __init__(self, block_rows: Sequence[int] | Indices, seed: int, batch_size: int) -> None:
        self._block_rows = np.asarray(block_rows, np.int64)
        self._seed = seed
        self.batch_size = batch_size
        self.total = int(self._block_rows.sum())
        self.steps_per_epoch = self.total // batch_size
        # In full blocks' worth: many tiny ones do not make a corpus large.
        worth = self.total**2 // max(1, int(np.square(self._block_rows).sum()))
        self.in_lanes = worth >= _LARGE_BLOCKS
        self.open_blocks = len(block_rows)
        """How many blocks feed the batches at any one time."""
        if self.in_lanes:
            self.open_blocks = min(_MOST_OPEN_BLOCKS, worth // _BLOCKS_PER_OPEN_ONE)
        self.window_steps = self.steps_per_epoch * self.open_blocks // max(1, worth)
        """For about how long a block stays open."""
        self._lanes = lru_cache(2)(self._deal)

    def epoch(self, step: int) -> int:
        return (step - 1) // self.steps_per_epoch

    def stretch(self, step: int) -> Stretch:
        start = self.epoch(step) * self.steps_per_epoch + 1
        return Stretch(start, start + self.steps_per_epoch, start + self.steps_per_epoch)

    def rows(self, steps: range, slots: range) -> Indices:
        """Row numbers, of shape (steps, slots), for places `slots` of each step's batch.

        Steps count from 1, and must all lie in one epoch.
        """
        within = (np.arange(steps.start, steps.stop)[:, None] - 1) % self.steps_per_epoch
        return self._rows(self.epoch(steps[0]), within, np.arange(slots.start, slots.stop))

    def along(self, positions: Indices) -> tuple[Indices, Indices]:
        """The row and the epoch at each position of all batches, laid end to end."""
        steps, slots = np.divmod(positions, self.batch_size)
        (epochs, within), rows = np.divmod(steps, self.steps_per_epoch), np.empty_like(positions)
        for epoch in np.unique(epochs).tolist():
            own = epochs == epoch
            rows[own] = self._rows(epoch, within[own], slots[own])
        return rows, epochs

    def sources_of(self, ids: Indices) -> Indices:
        return np.zeros_like(ids)

    def _rows(self, epoch: int, within: Indices, slot: Indices) -> Indices:
        key = derive_key(self._seed, epoch)
        if self.in_lanes:
            return self._lanes(key).rows(within, slot)
        return permute(within * self.batch_size + slot, self.total, key)

    def blocks_open_at(self, step: int, slots: range) -> Indices:
        """The blocks that those slots draw on around that step."""
        if not self.in_lanes:
            return np.arange(len(self._block_rows))
        lanes = self._lanes(derive_key(self._seed, self.epoch(step)))
        return lanes.blocks((step - 1) % self.steps_per_epoch, np.arange(slots.start, slots.stop))

    def _deal(self, key: int) -> "_Lanes":
        return _Lanes(self._block_rows, self.batch_size, self.open_blocks, key)


class _Lanes:
    """One epoch of a large corpus.

    The corpus, as a ring, is cut into a stretch for each lane, so every batch has rows from all
    along it, however it is sorted. A lane feeds a fixed run of the batch's slots, so a rank needs
    only its lanes' blocks. It takes them in a random order, a window of them at a time, and
    shuffles the window's rows. The "line" is all lanes' windows, end to end.
    """

    def __init__(self, block_rows: Indices, batch_size: int, open_blocks: int, key: int) -> None:
        total = int(block_rows.sum())
        count, steps = min(batch_size, _MOST_LANES, open_blocks), total // batch_size
        self._first_slots = np.arange(count + 1) * batch_size // count
        self._widths = np.diff(self._first_slots)
        self._lengths = self._widths * steps
        # A rank's lanes get stretches that lie far apart.
        along = permute(np.arange(count), count, key)
        edges = np.append(0, np.cumsum(self._lengths[along]))
        self._bases = edges[:-1][np.argsort(along)]

        # The ring starts somewhere else each epoch, and so do the rows left over.
        turn, starts = key % total, np.cumsum(block_rows) - block_rows
        cuts = np.union1d((starts - turn) % total, edges)
        cuts = cuts[cuts <= edges[-1]]
        stretch = np.searchsorted(edges, cuts[:-1], side="right") - 1
        dealt = np.lexsort((keyed(cuts[:-1], key), stretch))
        self._parts = np.append(0, np.cumsum(np.diff(cuts)[dealt]))
        first_rows = (cuts[dealt] + turn) % total
        self._shifts = first_rows - self._parts[:-1]
        self._blocks = np.searchsorted(starts, first_rows, side="right") - 1

        place = np.arange(len(stretch)) - np.searchsorted(stretch, stretch)
        self._first_parts = np.append(
            np.flatnonzero(place % (open_blocks // count) == 0), len(dealt)
        )
        self._windows = self._parts[self._first_parts]
        self._keys = keyed(self._windows, key)
        # Each lane enters its stretch at another place, so that they do not all fetch at once.
        self._phases = (keyed(self._bases, ~key) % self._lengths.astype(np.uint64)).astype(np.int64)

    def rows(self, within: Indices, slot: Indices) -> Indices:
        position, window = self._locate(within, slot)
        start, end = self._windows[window], self._windows[window + 1]
        position = start + permute(position - start, end - start, self._keys[window])
        rows: Indices = position + self._shifts[np.searchsorted(self._parts, position, "right") - 1]
        return rows

    def blocks(self, within: int, slot: Indices) -> Indices:
        firsts, windows = self._first_parts, np.unique(self._locate(within, slot)[1])
        return np.unique(np.concatenate([self._blocks[firsts[w] : firsts[w + 1]] for w in windows]))

    def _locate(self, within: int | Indices, slot: Indices) -> tuple[Indices, Indices]:
        """A place in the line, before the shuffle, and its window."""
        lane = np.searchsorted(self._first_slots, slot, side="right") - 1
        offset = within * self._widths[lane] + slot - self._first_slots[lane] + self._phases[lane]
        position = self._bases[lane] + offset % self._lengths[lane]
        return position, np.searchsorted(self._windows, position, side="right") - 1


def permute(index: Indices, size: int | Indices, key: int | Bits) -> Indices:
    """Where a keyed shuffle of range(size) sends each index.

    A Feistel network shuffles the next power of four; results beyond `size` go through again.
    """
    value = index.astype(np.uint64).ravel()
    # What all indices share stays a single value, which costs far less.
    sizes, keys = (np.asarray(one).astype(np.uint64).ravel() for one in (size, key))
    halves = (np.maximum(np.frexp(sizes - np.uint64(1))[1] + 1, 4) // 2).astype(np.uint64)
    shuffled, pending = np.empty(value.size, np.int64), np.arange(value.size)
    while pending.size:
        mask = (np.uint64(1) << halves) - np.uint64(1)
        left, right = value >> halves, value & mask
        # A half has few values, so mixing each of them once may be the shorter way.
        tabled = len(keys) == len(mask) == 1 and mask[0] < len(value)
        for round_number in range(_ROUNDS):
            inputs = np.arange(mask[0] + 1, dtype=np.uint64) if tabled else right
            noise = _mix((inputs + np.uint64(round_number << 32)) ^ keys)
            noise = noise.take(right.view(np.int64)) if tabled else noise
            left, right = right, (left + noise) & mask
        shuffled[pending] = value = left << halves | right
        again = np.flatnonzero(value >= sizes)
        pending, value = pending[again], value[again]
        sizes, halves, keys = (a[again] if len(a) > 1 else a for a in (sizes, halves, keys))
    return shuffled.reshape(index.shape)


def keyed(numbers: Indices, key: int | Bits) -> Bits:
    bits = np.uint64(key % 2**64) if isinstance(key, int) else key
    return _mix(numbers.astype(np.uint64) + bits)


def _mix(bits: Bits) -> Bits:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
