"""Which rows make up each step of a mixture.

Each source is an endless stream of its rows, shuffled anew for each pass, and the quotas say how
far along its stream each has got. A stream does not depend on anything that comes after its source
has joined, so new weights and sources leave the earlier steps as they were.
"""

from collections.abc import Sequence

import numpy as np

from orchestra.blocks.order import (
    PASS_SHIFT,
    ROW_BITS,
    Indices,
    Order,
    Stretch,
    derive_key,
    keyed,
    permute,
)
from orchestra.blocks.quotas import Quotas
from orchestra.config.mix import NEVER, History

_OPEN_BLOCKS = 512
_PASSES = 1 << 22
_STREAM = 4
_MOST_COUNTS = 1 << 20
_STEPS_SAMPLED = 64


class MixedOrder:
    """Rows are numbered through all sources. Nothing is kept for each row."""

    def __init__(
        self, sources: Sequence[Indices], histories: Sequence[History], seed: int, batch_size: int
    ) -> None:
        """`sources` has the rows in each block of each source."""
        self.batch_size = batch_size
        self.sizes = np.array([blocks.sum() for blocks in sources], np.int64)
        self.quotas = Quotas(histories, self.sizes.tolist(), batch_size)
        self._starts = self.sizes.cumsum() - self.sizes
        self._block_rows = np.concatenate(sources)
        self._block_starts = self._block_rows.cumsum() - self._block_rows
        self._block_counts = np.array(list(map(len, sources)))
        self._first_blocks = self._block_counts.cumsum() - self._block_counts
        self._keys = keyed(np.arange(len(sources)), key := derive_key(seed, _STREAM))
        # So that every rank, and every micro-batch, gets some of each source.
        self._places = permute(np.arange(batch_size), batch_size, key)

        first = self.quotas.periods[0]
        self.steps_per_epoch = max(1, int(self.sizes[first.shares > 0].sum()) // batch_size)
        # A run on one input may become a mixture, so a source that begins alone keeps that order.
        is_alone = np.count_nonzero(first.shares) == 1
        self._alone = Order(sources[0], seed, batch_size) if is_alone else None
        self._alone_until = first.steps.stop if is_alone else 0

        self._lanes = np.zeros(len(sources), np.int64)
        for period in reversed(self.quotas.periods):
            active = period.shares > 0
            shares = np.maximum(period.shares[active], 1 / active.sum())
            self._lanes[active] = np.maximum(1, _OPEN_BLOCKS * shares)
        self.open_blocks = int(np.minimum(self._lanes, self._block_counts).sum())
        self._is_large = (self._block_counts > self._lanes) & (self._lanes > 0)
        self.window_steps = self.steps_per_epoch * self.open_blocks // len(self._block_rows)

    def epoch(self, step: int) -> int:
        """For the draws of `Batch.uniform`. Where sources mix, the ids tell the passes apart."""
        return self._alone.epoch(step) if self._alone and step < self._alone_until else -1

    def stretch(self, step: int) -> Stretch:
        if self._alone and step < self._alone_until:
            epoch = self._alone.stretch(step)
            return epoch._replace(stop=min(epoch.stop, self._alone_until))
        steps = self.quotas.period(step).steps
        most = step + max(1, _MOST_COUNTS // max(len(self.sizes), self.batch_size))
        return Stretch(steps.start, NEVER, min(steps.stop, most))

    def rows(self, steps: range, slots: range) -> Indices:
        """As `Order.rows`, with each row's pass above its `ROW_BITS`."""
        if self._alone and steps.start < self._alone_until:
            return self._alone.rows(steps, slots)
        period, size = self.quotas.period(steps.start), self.batch_size
        counts = period.counts(np.arange(steps.start - 1, steps.stop))
        given = np.diff(counts, axis=0)
        # Each step's places go to the sources in turn. A cell is one step's part of one source.
        cells = np.repeat(np.arange(given.size), given.ravel()).reshape(len(steps), size)
        places = self._places[slots.start : slots.stop]
        cells = cells[:, places]
        positions = (counts[1:] - given.cumsum(axis=1)).take(cells) + places
        sources = np.tile(np.arange(len(self.sizes)), len(steps)).take(cells)
        return self._along(sources.ravel(), positions.ravel()).reshape(cells.shape)

    def sources_of(self, ids: Indices) -> Indices:
        return np.searchsorted(self._starts, ids & ROW_BITS, side="right") - 1

    def blocks_open_at(self, step: int, slots: range) -> Indices:
        steps = range(step, min(step + _STEPS_SAMPLED, self.stretch(step).stop))
        rows = self.rows(steps, slots) & ROW_BITS
        return np.unique(np.searchsorted(self._block_starts, rows, side="right") - 1)

    def _along(self, sources: Indices, positions: Indices) -> Indices:
        """The id at each position of a source's stream."""
        sizes = self.sizes.take(sources)
        passes, within = np.divmod(positions, sizes)
        firsts = self._starts.take(sources)
        if (large := np.flatnonzero(self._is_large.take(sources))).size:
            firsts[large], within[large], sizes[large] = self._in_lanes(
                sources[large], passes[large], within[large]
            )
        keys = keyed(firsts, keyed(passes, self._keys.take(sources)))
        ids: Indices = firsts + permute(within, sizes, keys) | passes % _PASSES << PASS_SHIFT
        if self._alone:
            own = np.flatnonzero(sources == 0)
            rows, epochs = self._alone.along(positions[own])
            ids[own] = rows | epochs % _PASSES << PASS_SHIFT
        return ids

    def _in_lanes(
        self, sources: Indices, passes: Indices, within: Indices
    ) -> tuple[Indices, Indices, Indices]:
        """A large source keeps few blocks open. Gives a block's first row, a place, and its size.

        A pass lays the blocks end to end in a random order, cuts that line into lanes, and takes a
        row from each lane in turn.
        """
        pairs, pair = np.unique(passes * len(self.sizes) + sources, return_inverse=True)
        their_passes, their_sources = np.divmod(pairs, len(self.sizes))
        counts = self._block_counts[their_sources]
        owners, firsts = np.repeat(np.arange(len(pairs)), counts), counts.cumsum() - counts
        numbers = np.arange(len(owners)) - firsts[owners]
        keys = keyed(~their_passes, self._keys[their_sources])
        blocks = permute(numbers, counts[owners], keys[owners])
        blocks += self._first_blocks[their_sources][owners]
        starts = self._block_rows[blocks].cumsum() - self._block_rows[blocks]

        lanes = self._lanes[sources]
        (turn, lane), (length, longer) = (
            np.divmod(within, lanes),
            np.divmod(self.sizes[sources], lanes),
        )
        line = starts[firsts[pair]] + lane * length + np.minimum(lane, longer) + turn
        found = np.searchsorted(starts, line, side="right") - 1
        return (
            self._block_starts[blocks[found]],
            line - starts[found],
            self._block_rows[blocks[found]],
        )
