"""`train.group_by_length`: the same rows, dealt so that each step's are of like length."""

from collections.abc import Callable

import numpy as np

from orchestra.blocks.mixture import MixedOrder
from orchestra.blocks.order import ROW_BITS, Indices, Order, Stretch, derive_key, permute
from orchestra.config.mix import NEVER

_WINDOW_STEPS = 64
# Sorting stays within so many slots, so that a rank needs few blocks but its own.
_GROUP_SLOTS = 32
_STREAM = 5


class GroupedOrder:
    """The rows of a window of steps are sorted, and its steps take them in a random order.

    Each place in a batch keeps its source, so a mixture's shares stay exact.
    """

    def __init__(
        self, order: Order | MixedOrder, seed: int, lengths: Callable[[Indices], Indices]
    ) -> None:
        self._order, self._seed, self._lengths = order, seed, lengths
        self.batch_size, self.steps_per_epoch = order.batch_size, order.steps_per_epoch
        self.window_steps, self.epoch = order.window_steps, order.epoch

    def stretch(self, step: int) -> Stretch:
        first, end, stop = self._order.stretch(step)
        if end == NEVER:
            start = step - (step - first) % _WINDOW_STEPS
            after = start + _WINDOW_STEPS
        else:  # Of equal sizes, since a short last window would sort badly.
            steps = end - first
            count = max(1, steps // _WINDOW_STEPS)
            number = ((step - first + 1) * count - 1) // steps
            start, after = (first + n * steps // count for n in (number, number + 1))
        return Stretch(start, after, min(after, stop))

    def rows(self, steps: range, slots: range) -> Indices:
        (start, end, _), wide = self.stretch(steps.start), self._widened(slots)
        ids = self._order.rows(range(start, end), wide)
        groups = np.tile(np.arange(len(wide)) // _GROUP_SLOTS, len(ids))
        flat = ids.ravel()
        sources = self._order.sources_of(flat)
        turns = permute(np.arange(len(ids)), len(ids), derive_key(self._seed, _STREAM, start))
        dealt = np.empty_like(flat)
        by_length = np.lexsort((self._lengths(flat & ROW_BITS), sources, groups))
        dealt[np.lexsort((turns.repeat(len(wide)), sources, groups))] = flat[by_length]
        own = slice(slots.start - wide.start, slots.stop - wide.start)
        return dealt.reshape(ids.shape)[steps.start - start : steps.stop - start, own]

    def blocks_open_at(self, step: int, slots: range) -> Indices:
        """Those of the next window too, all of whose lengths are read at its start."""
        start, end, _ = self.stretch(step)
        steps, wide = (start, end, end + _WINDOW_STEPS // 2), self._widened(slots)
        return np.concatenate([self._order.blocks_open_at(one, wide) for one in steps])

    def _widened(self, slots: range) -> range:
        stop = slots.stop + -slots.stop % _GROUP_SLOTS
        return range(slots.start - slots.start % _GROUP_SLOTS, min(stop, self.batch_size))
