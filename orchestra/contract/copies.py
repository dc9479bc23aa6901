"""Keeping equal rows on one side of the split."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestra.contract.splits import held_out_by_position

log = logging.getLogger(__name__)
FEWEST_BYTES = 16
"""Shorter rows are equal by chance."""
MOVED_COPIES = "rows put on the side of their first copy"
SPLIT_BY_CONTENT = "rows split by their content"
_MANY_COPIES = 16


def row_hashes(columns: Iterable[NDArray[Any]]) -> NDArray[np.uint64]:
    flat = [np.ascontiguousarray(c).reshape(len(c), -1).view(np.uint8) for c in columns]
    rows = flat[0] if len(flat) == 1 else np.hstack(flat)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows))


def hashes_of_long_rows(columns: Mapping[str, NDArray[Any]]) -> NDArray[np.uint64] | None:
    is_long = sum(values[:1].nbytes for values in columns.values()) >= FEWEST_BYTES
    return row_hashes(columns[name] for name in sorted(columns)) if is_long else None


def held_out_with_copies(hashes: NDArray[np.uint64], fraction: float) -> NDArray[np.bool_] | None:
    """Each row goes where its first copy does. None if the split by position is to stand."""
    _, first, group, sizes = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if len(first) == len(hashes):
        return None
    # A very common row, such as a blank one, would swamp the held-out rows.
    is_rare = sizes <= max(2, fraction * len(hashes))
    held: NDArray[np.bool_] = (held_out_by_position(0, len(hashes), fraction)[first] & is_rare)[
        group
    ]
    if held.any() and not held.all():
        return held
    log.warning(
        "Too few rows differ to keep copies together, so held-out rows have copies in training."
    )
    return None


class StreamSplit:
    """The same for rows that are seen once, in order. It keeps a hash of each."""

    def __init__(self, fraction: float) -> None:
        self._fraction, self._position = fraction, 0
        self._trained: list[NDArray[np.uint64]] = []
        """Sorted runs of hashes, each at most half as long as the one before."""
        self._held = Counter[int]()
        self.moved = 0
        """Rows that their position would have put on the other side."""

    def held_out(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        start, self._position = self._position, self._position + len(hashes)
        by_position = held_out_by_position(start, len(hashes), self._fraction)
        _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
        held = by_position[first][group]
        for run in self._trained:
            held &= run[np.searchsorted(run, hashes).clip(max=len(run) - 1)] != hashes
        held |= np.fromiter(map(self._held.__contains__, hashes.tolist()), bool, len(hashes))
        self._note_trained(hashes[~held])
        for row in np.flatnonzero(held).tolist():
            self._held[key := int(hashes[row])] += 1
            # A very common row, such as a blank one, would swamp the held-out rows.
            held[row] = self._held[key] <= max(_MANY_COPIES, self._fraction * (start + row))
        self.moved += int((held != by_position).sum())
        return held

    def _note_trained(self, hashes: NDArray[np.uint64]) -> None:
        while self._trained and len(self._trained[-1]) < 2 * len(hashes):
            hashes = np.concatenate([self._trained.pop(), hashes])
        if len(hashes):
            self._trained.append(np.sort(hashes))
