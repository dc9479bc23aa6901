"""Which rows make up each step: a pure function of the blocks, seed, batch size and step."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

ORDER_VERSION = 1
"""Recorded by each run. Any change to the rows that a step gets needs a new one."""

_LARGE_BLOCKS = 512
_MAX_LANES = 256
_BLOCKS_PER_LANE = 8
_WINDOW_BLOCKS = 2
_ROUNDS = 6

Indices = NDArray[np.int64]
Bits = NDArray[np.uint64]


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

    def __init__(self, block_rows: Sequence[int], seed: int, batch_size: int) -> None:
        self._block_rows = np.asarray(block_rows, np.int64)
        self._seed = seed
        self.batch_size = batch_size
        self.total = int(self._block_rows.sum())
        self.steps_per_epoch = self.total // batch_size
        self._dealt: tuple[int, Indices, Indices] | None = None

    def epoch(self, step: int) -> int:
        return (step - 1) // self.steps_per_epoch

    def rows(self, steps: range, slots: range) -> Indices:
        """Row numbers, of shape (steps, slots), for places `slots` of each step's batch.

        Steps count from 1, and must all lie in one epoch.
        """
        key = derive_key(self._seed, self.epoch(steps[0]))
        within, slot = np.meshgrid(
            (np.asarray(steps) - 1) % self.steps_per_epoch, np.asarray(slots), indexing="ij"
        )
        if len(self._block_rows) < _LARGE_BLOCKS:
            return permute(within * self.batch_size + slot, self.total, key)
        return self._row_at(self._lane_position(within, slot, key), key)

    def _lane_position(self, within: Indices, slot: Indices, key: int) -> Indices:
        """A place in the epoch's line of dealt blocks.

        Each lane feeds a fixed run of the batch's slots from its own stretch of the line, so a
        rank needs only its lanes' blocks, and only a window of those at a time.
        """
        blocks = len(self._block_rows)
        lanes = min(self.batch_size, _MAX_LANES, blocks // _BLOCKS_PER_LANE)
        edges = np.arange(lanes + 1) * self.batch_size // lanes
        lane = np.searchsorted(edges, slot, side="right") - 1
        first, width = edges[lane], edges[lane + 1] - edges[lane]
        position = within * width + slot - first
        window = max(1, _WINDOW_BLOCKS * self.total // blocks)
        start = position - position % window
        size = np.minimum(window, width * self.steps_per_epoch - start)
        base = first * self.steps_per_epoch + start
        keys = _mix(base.astype(np.uint64) + np.uint64(key))
        shuffled: Indices = base + permute(position - start, size, keys)
        return shuffled

    def _row_at(self, position: Indices, key: int) -> Indices:
        if self._dealt is None or self._dealt[0] != key:
            sizes = self._block_rows
            deal = permute(np.arange(len(sizes)), len(sizes), key)
            ends = np.cumsum(sizes[deal])
            self._dealt = key, ends, np.cumsum(sizes)[deal] - ends
        _, ends, shifts = self._dealt
        # The line starts somewhere else each epoch, so the rows left over are not a block's last.
        position = (position + key % self.total) % self.total
        rows: Indices = position + shifts[np.searchsorted(ends, position, side="right")]
        return rows


def permute(index: Indices, size: int | Indices, key: int | Bits) -> Indices:
    """Where a keyed shuffle of range(size) sends each index.

    A Feistel network shuffles the next power of four; results beyond `size` go through again.
    """
    value = index.astype(np.uint64).ravel()
    sizes = np.broadcast_to(size, index.shape).astype(np.uint64).ravel()
    keys = np.broadcast_to(np.asarray(key, np.uint64), index.shape).ravel()
    halves = (np.maximum(np.frexp(sizes - np.uint64(1))[1] + 1, 4) // 2).astype(np.uint64)
    pending = np.arange(value.size)
    while pending.size:
        half, secret = halves[pending], keys[pending]
        mask = (np.uint64(1) << half) - np.uint64(1)
        left, right = value[pending] >> half, value[pending] & mask
        for round_number in range(_ROUNDS):
            noise = _mix((right + np.uint64(round_number << 32)) ^ secret)
            left, right = right, (left + noise) & mask
        value[pending] = left << half | right
        pending = pending[value[pending] >= sizes[pending]]
    return value.astype(np.int64).reshape(index.shape)


def _mix(bits: Bits) -> Bits:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
