"""Keeping equal rows of an array on one side of the split."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestra.contract.splits import held_out_by_position

log = logging.getLogger(__name__)
FEWEST_BYTES = 16
"""Shorter rows are equal by chance."""


def row_hashes(columns: Iterable[NDArray[Any]]) -> NDArray[np.uint64]:
    flat = [np.ascontiguousarray(c).reshape(len(c), -1).view(np.uint8) for c in columns]
    rows = flat[0] if len(flat) == 1 else np.hstack(flat)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows))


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
