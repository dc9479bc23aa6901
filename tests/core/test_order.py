import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestra.blocks.order import Order, permute, share
from tests.storage.simulate import fetched_share

seeds = st.integers(0, 2**63 - 1)


def epoch_rows(order, epoch=0):
    first = epoch * order.steps_per_epoch + 1
    return order.rows(range(first, first + order.steps_per_epoch), range(order.batch_size))


@given(st.integers(1, 3000), seeds)
def test_a_permutation_is_one_to_one(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))


def test_a_permutation_of_a_huge_range_stays_inside_it():
    size = 10**15 + 7
    sent = permute(np.arange(size - 5000, size), size, 1)
    assert len(set(sent)) == 5000
    assert 0 <= sent.min() < size // 100
    assert sent.max() < size


def test_a_permutation_favours_no_place():
    firsts = [permute(np.zeros(1, np.int64), 5, key * 7919)[0] for key in range(1000)]
    assert np.bincount(firsts).min() > 150


@settings(max_examples=40)
@given(st.sampled_from([1, 7, 900]), st.integers(1, 300), seeds, st.integers(1, 5))
def test_an_epoch_sees_each_row_at_most_once_however_it_is_sliced(blocks, batch, seed, workers):
    sizes = np.random.default_rng(seed).integers(1, 40, blocks)
    batch = min(batch, sizes.sum())
    order, workers = Order(sizes, seed, batch), min(workers, batch)
    rows = epoch_rows(order, 1)
    assert len(np.unique(rows)) == rows.size > order.total - batch
    assert 0 <= rows.min() <= rows.max() < order.total
    last = range(2 * order.steps_per_epoch, 2 * order.steps_per_epoch + 1)
    slices = [
        Order(sizes, seed, batch).rows(last, share(batch, r, workers)) for r in range(workers)
    ]
    assert all(part.size for part in slices)
    assert np.hstack(slices)[0].tolist() == rows[-1].tolist()


@settings(max_examples=25)
@given(st.sampled_from([5, 600]), seeds, st.lists(st.integers(1, 400), min_size=1, max_size=4))
def test_a_step_has_the_same_rows_however_it_was_reached(blocks, seed, steps):
    def made(seed):
        return Order(np.random.default_rng(blocks).integers(8, 12, blocks), seed, 32)

    places, wandering = range(32), made(seed)
    for step in steps:
        epoch, within = divmod(step - 1, wandering.steps_per_epoch)
        expected = epoch_rows(made(seed), epoch)[within].tolist()
        assert wandering.rows(range(step, step + 1), places).tolist() == [expected]
        assert made(seed ^ 1).rows(range(step, step + 1), places).tolist() != [expected]


@pytest.mark.parametrize("blocks", [3, 600])
def test_the_remainder_differs_each_epoch(blocks):
    order = Order([101] * blocks, 0, 64)
    left = [set(range(order.total)) - set(epoch_rows(order, epoch).flat) for epoch in range(2)]
    assert left[0] != left[1]


@pytest.mark.parametrize("labels", [2, 10, 100])
def test_a_large_sorted_corpus_is_well_mixed(labels):
    def entropy(batches):
        shares = np.array([np.bincount(b, minlength=labels) for b in batches]) / batches.shape[1]
        return -(shares * np.log(shares + 1e-12)).sum(1).mean()

    order = Order([200] * 2000, 0, 256)
    ours = order.rows(range(1, 301), range(256)) * labels // order.total
    full = np.random.default_rng(0).integers(labels, size=ours.shape)
    assert entropy(ours) >= 0.95 * entropy(full)


@pytest.mark.parametrize("batch", [8, 256])
@pytest.mark.parametrize("nodes", [1, 3, 8])
def test_nodes_with_a_tenth_of_a_large_corpus_fetch_little_more_than_all_of_it(nodes, batch):
    sizes = np.random.default_rng(0).choice([3, 40], 1200, p=[0.4, 0.6])
    assert fetched_share(Order(sizes, 0, batch), sizes, nodes) <= 1.5


def test_the_blocks_said_to_be_open_are_those_that_a_step_uses():
    order = Order([50] * 2000, 3, 16)
    for step in range(1, 2 * order.steps_per_epoch, 97):
        used = order.rows(range(step, step + 1), range(3, 9)) // 50
        opened = order.blocks_open_at(step, range(3, 9))
        assert set(used.flat) <= set(opened)
        assert len(opened) <= order.open_blocks * 6 / 16


def test_version_one_of_the_order_is_frozen():
    assert Order([50, 70], 1, 8).rows(range(20, 21), range(4)).tolist() == [[52, 116, 11, 9]]
    assert Order([50] * 600, 1, 8).rows(range(20, 21), range(4)).tolist() == [
        [4296, 10431, 20027, 5720]
    ]
