"""Rows that come as a stream, as a Ray Dataset's do, are split with their copies."""

import numpy as np
import pytest

from orchestra.contract.copies import StreamSplit
from orchestra.contract.splits import held_out_by_position


def split(hashes, cuts):
    stream = StreamSplit(0.1)
    parts = np.array_split(np.asarray(hashes, np.uint64), cuts)
    return np.concatenate([stream.held_out(part) for part in parts]), stream.moved


@pytest.mark.parametrize("seed", range(5))
def test_copies_lie_on_one_side_however_the_stream_is_cut(seed):
    hashes = np.random.default_rng(seed).integers(0, 700, 2000)
    held, moved = split(hashes, 1)
    assert moved
    assert 0.05 < held.mean() < 0.15
    assert not set(hashes[held]) & set(hashes[~held])
    assert all(np.array_equal(held, split(hashes, cuts)[0]) for cuts in (2, 37, 2000))


def test_rows_that_all_differ_are_split_by_position():
    held, moved = split(np.arange(1000), 7)
    assert not moved
    assert np.array_equal(held, held_out_by_position(0, 1000, 0.1))


def test_a_very_common_row_does_not_swamp_the_held_out_rows():
    hashes = np.arange(2000) * (np.arange(2000) % 2)
    assert split(hashes, 7)[0][hashes == 0].sum() <= 16
