"""Which items train, which choose the checkpoint, and which are tested."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestra.config.schema import FinetuneSettings
from orchestra.errors import InputError

log = logging.getLogger(__name__)
UNUSED, TRAIN, VALID, TEST = range(-1, 3)
Numbers = NDArray[np.int64]


def numbered(keys: Any) -> Numbers:
    """Equal keys get one number."""
    return np.unique(np.asarray(keys), return_inverse=True)[1]


def joined(*groupings: Numbers) -> Numbers:
    """Items that any of these puts together, directly or through others, get one number."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(groupings[0])
    firsts = [np.unique(one, return_index=True)[1][numbered(one)] for one in groupings]
    items = np.tile(np.arange(count), len(groupings))
    links = coo_array((np.ones(len(items)), (items, np.concatenate(firsts))), (count, count))
    return np.asarray(connected_components(links, directed=False)[1], np.int64)


def overlapping(items: pa.Table) -> Numbers:
    """Intervals that share a base get one number, and so do segments that share a moment."""
    places = [items[name].to_pylist() for name in ("file", "name", "start", "end")]
    numbers, reach, key, first = np.arange(len(items)), 0.0, None, 0
    placed = (one for one in zip(*places, range(len(items)), strict=True) if None not in one)
    for *own, start, end, item in sorted(placed):
        if own != key or start >= reach:
            key, reach, first = own, end, item
        numbers[item], reach = first, max(reach, end)
    return numbers


def split(
    given: NDArray[np.int8],
    strata: Numbers,
    together: Sequence[Numbers],
    settings: FinetuneSettings,
    seed: int,
) -> NDArray[np.int8]:
    """What `given` lacks of the test and validation sets is taken from its training items.

    `together` has ways of keeping items on one side, the strictest first. The test set takes only
    that one, and the validation set the first that allows it.
    """
    splits, random = given.copy(), np.random.default_rng(seed)
    wanted = {TEST: settings.test_fraction, VALID: settings.valid_fraction}
    for part, fraction in wanted.items():
        if (splits == part).any():
            continue
        pool = np.flatnonzero(splits == TRAIN)
        share = fraction * (given == TRAIN).sum() / max(1, len(pool))
        for units in together[: 1 if part == TEST else None]:
            if (held := _held_out(numbered(units[pool]), strata[pool], share, random)).any():
                break
        else:
            raise InputError(
                f"The {len(pool):,} labelled items cannot be split into training, validation and "
                "test sets, since each group and each set of equal items stays whole, and every "
                "class must be trained on. Add items, or give other --groups, or --groups none."
            )
        if units is not together[0]:
            log.warning("There are too few groups for validation to have its own, as the test has.")
        splits[pool[held]] = part
    return splits


def _held_out(
    units: Numbers, strata: Numbers, share: float, random: np.random.Generator
) -> NDArray[np.bool_]:
    """Whole units, from each stratum alike. None that has all that is left of a stratum."""
    if not len(units):
        return np.zeros(0, bool)
    strata, sizes = numbered(strata), np.bincount(units)
    pairs, counts = np.unique(np.column_stack([units, strata]), axis=0, return_counts=True)
    edges = np.searchsorted(pairs[:, 0], np.arange(len(sizes) + 1))
    left = np.bincount(strata)
    # A unit of several strata is drawn with the others of its kind.
    kinds = np.where(np.diff(edges) > 1, len(left), pairs[edges[:-1], 1])
    order = np.lexsort((random.random(len(sizes)), kinds))
    held, owed = np.zeros(len(sizes), bool), 0.0

    def take(unit: int) -> bool:
        own = slice(edges[unit], edges[unit + 1])
        if (left[pairs[own, 1]] <= counts[own]).any():
            return False
        left[pairs[own, 1]] -= counts[own]
        held[unit] = True
        return True

    for own in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1):
        owed += share * sizes[own].sum()
        for unit in own.tolist():
            if 2 * owed >= sizes[unit] and take(unit):
                owed -= sizes[unit]
    if not held.any():
        any(map(take, order[np.argsort(sizes[order], kind="stable")].tolist()))
    return held[units]
