"""How many rows each source of a mixture has given after any step, with no running count."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from orchestra.config.mix import NEVER, History

Counts = NDArray[np.int64]
Shares = NDArray[np.float64]


class Period:
    """Steps with the same weights.

    A tree deals the rows: each fork gives its lighter branch that branch's share, rounded. No count
    can then fall, and with the lightest sources deepest none is off by more than a few rows.
    """

    def __init__(
        self, steps: range, weights: Shares, batch_size: int, before: Counts, owed: Shares
    ) -> None:
        """`owed` is what rounding has kept from each source so far, which this period makes up."""
        self.steps, self.shares = steps, weights / math.fsum(weights)
        self._batch_size, self._before, self._owed = batch_size, before, owed
        self._forks: list[tuple[int, int, int, float, float]] = []
        nodes = [(w, i, owed[i]) for i, w in enumerate(weights.tolist()) if w]
        heapq.heapify(nodes)
        while len(nodes) > 1:
            (light, left, left_owed), (heavy, right, right_owed) = map(heapq.heappop, [nodes] * 2)
            node, share = len(weights) + len(self._forks), light / (light + heavy)
            both = left_owed + right_owed
            self._forks.append((node, left, right, share, left_owed - share * both + 0.5))
            heapq.heappush(nodes, (light + heavy, node, both))
        self._root = nodes[0][1]

    def counts(self, steps: Counts) -> Counts:
        """`(steps, sources)`: the rows given by the end of each step, were the period endless."""
        dealt = np.zeros((len(self.shares) + len(self._forks), len(steps)), np.int64)
        dealt[self._root] = (steps + 1 - self.steps.start) * self._batch_size
        for node, left, right, share, phase in reversed(self._forks):
            rows = dealt[node]
            dealt[left] = np.minimum(np.maximum(rows * share + phase, 0), rows)
            dealt[right] = rows - dealt[left]
        return dealt[: len(self.shares)].T + self._before

    def following(self, steps: range, weights: Shares) -> "Period":
        counts = self.counts(np.array([self.steps[-1]]))[0]
        due = self.shares * (len(self.steps) * self._batch_size)
        owed = self._owed + due - (counts - self._before)
        return Period(steps, weights, self._batch_size, counts, owed)


class Quotas:
    def __init__(self, histories: Sequence[History], sizes: Sequence[int], batch_size: int) -> None:
        changes: dict[int, dict[int, float]] = {}
        for source, history in enumerate(histories):
            for step, weight in history.items():
                own = sizes[source] if weight is None else weight
                changes.setdefault(max(1, step), {})[source] = own
        self._starts, self.periods = sorted(changes), list[Period]()
        weights = np.zeros(len(sizes))
        for start, stop in pairwise([*self._starts, NEVER]):
            weights = _changed(weights, changes[start])
            if self.periods:
                self.periods.append(self.periods[-1].following(range(start, stop), weights))
            else:
                nothing = np.zeros(len(sizes), np.int64), np.zeros(len(sizes))
                self.periods.append(Period(range(start, stop), weights, batch_size, *nothing))

    def period(self, step: int) -> Period:
        return self.periods[max(0, bisect_right(self._starts, step) - 1)]

    def rows(self, step: int) -> Counts:
        """Of each source, by the end of that step."""
        counts: Counts = self.period(step).counts(np.array([step]))[0]
        return counts


def _changed(weights: Shares, changes: Mapping[int, float]) -> Shares:
    weights = weights.copy()
    weights[list(changes)] = list(changes.values())
    return weights
