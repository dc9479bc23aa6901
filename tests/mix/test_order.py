"""The rows of a mixture's steps, and of steps that are grouped by length."""

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestra.blocks.grouping import GroupedOrder
from orchestra.blocks.mixture import MixedOrder
from orchestra.blocks.order import PASS_SHIFT, ROW_BITS, Order, share
from orchestra.blocks.quotas import Quotas
from orchestra.config.mix import history
from tests.support import shared_file


def mixed(sources, weights, batch=8, seed=0):
    return MixedOrder([np.array(one) for one in sources], list(map(history, weights)), seed, batch)


def ids_of(order, steps, slots=None):
    found, step = [], 1
    while step <= steps:
        stop = min(steps + 1, order.stretch(step).stop)
        found.append(order.rows(range(step, stop), slots or range(order.batch_size)))
        step = stop
    return np.concatenate(found)


DIGESTS = ["eaf4434e90860f1c", "941c3d55f64edb23", "dc363cc91a780224", "3c8e78d2d4334eee"]
WEIGHT = st.sampled_from([0, 1e-6, 0.01, 1, 2, 3, 7.5, 1000])
HISTORY = st.dictionaries(st.integers(0, 60), WEIGHT, max_size=12)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(HISTORY, min_size=1, max_size=30), st.integers(2, 70))
def test_every_source_has_its_share_within_a_batch_after_every_step(weights, batch):
    histories = [{0: 1.0}, *map(history, weights)]
    quotas = Quotas(histories, [1] * len(histories), batch)
    counts = np.array([quotas.rows(step) for step in range(81)])
    shares = np.array([quotas.period(step).shares for step in range(1, 81)])
    given = np.diff(counts, axis=0)
    assert (given >= 0).all()
    assert (given.sum(axis=1) == batch).all()
    assert not given[shares == 0].any()
    assert np.abs(counts[1:] - batch * shares.cumsum(axis=0)).max() <= 2


def test_a_weight_of_one_in_a_million_is_not_rounded_away():
    quotas = Quotas([{0: 999_999}, {0: 1}], [1, 1], 32)
    assert quotas.rows(10**9).tolist() == [31_999_968_000, 32_000]
    assert quotas.rows(31_250)[1] == 1


def test_weights_that_change_at_every_step_do_not_starve_a_light_source():
    quotas = Quotas([{step: 999 + step % 2 for step in range(2000)}, {0: 1}], [1, 1], 2)
    assert quotas.rows(2000)[1] == 4


@pytest.mark.parametrize("blocks", [[7, 30, 1, 12], [3, 1, 2] * 400], ids=["small", "in lanes"])
def test_each_pass_has_every_row_once_in_a_new_order(blocks):
    order, size = mixed([[40], blocks], [1, 3]), sum(blocks)
    ids = ids_of(order, size // 2 + 2).ravel()
    own = ids[order.sources_of(ids) == 1]
    passes = [(own[own >> PASS_SHIFT == number] & ROW_BITS) - 40 for number in range(3)]
    assert all(sorted(rows) == list(range(size)) for rows in passes)
    assert len({tuple(rows) for rows in passes}) == 3
    assert abs(np.corrcoef(passes[0], np.arange(size))[0, 1]) < 0.4


def test_a_large_source_keeps_few_blocks_open():
    order = mixed([[100] * 5000, [100] * 5000], [1, 1], batch=64)
    assert len(np.unique((ids_of(order, 40) & ROW_BITS) // 100)) < 1.2 * order.open_blocks < 700


def test_a_step_is_entered_directly_and_any_rank_takes_its_part():
    order = mixed([[50, 9], [3] * 900, [1]], [{0: 5, 20: 1}, 3, {30: 2}], batch=10)
    whole = ids_of(order, 60)
    parts = [ids_of(order, 60, share(10, rank, 3)) for rank in range(3)]
    assert np.array_equal(np.hstack(parts), whole)
    for step in (1, 19, 20, 31, 60):
        assert np.array_equal(order.rows(range(step, step + 1), range(10))[0], whole[step - 1])


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("first", [[[90]], [[90], [2] * 700]], ids=["alone", "two"])
def test_a_later_change_leaves_the_earlier_steps(first, grouped):
    def rows(order):
        return ids_of(GroupedOrder(order, 0, lambda rows: rows % 17) if grouped else order, 40)

    before = rows(mixed(first, [1] * len(first)))
    after = rows(mixed([*first, [33]], [{0: 1, 26: 4}] * len(first) + [{26: 9}]))
    assert np.array_equal(before[:25], after[:25])
    assert not np.array_equal(before[25], after[25])


def test_a_source_that_begins_alone_goes_on_through_the_epoch_of_a_plain_run():
    order, plain = mixed([[400], [50]], [1, {21: 1}]), Order([400], 0, 8)
    ids = ids_of(order, 80)
    assert np.array_equal(ids[:20], plain.rows(range(1, 21), range(8)))
    assert sorted(ids[order.sources_of(ids) == 0]) == list(range(400))


def test_grouping_keeps_each_epochs_rows_and_each_steps_shares():
    lengths = np.random.default_rng(0).integers(1, 1000, 20_000)
    plain = Order([12_010], 3, 80)
    grouped = GroupedOrder(plain, 3, lengths.take)
    whole = ids_of(grouped, 150)
    assert np.array_equal(np.sort(whole, None), np.sort(ids_of(plain, 150), None))
    assert np.array_equal(
        np.hstack([ids_of(grouped, 150, share(80, r, 3)) for r in range(3)]), whole
    )
    longest = lengths[whole].max(axis=1)
    assert abs(np.corrcoef(longest[:-1], longest[1:])[0, 1]) < 0.3
    order = mixed([[9000], [11_000]], [5, 2], batch=40)
    ids = ids_of(GroupedOrder(order, 0, lengths.take), 128)
    assert np.array_equal(order.sources_of(ids), order.sources_of(ids_of(order, 128)))
    assert np.array_equal(np.sort(ids, None), np.sort(ids_of(order, 128), None))


@pytest.mark.parametrize("batch", [32, 448])
def test_grouping_leaves_little_padding_on_librispeech(batch):
    import soundfile

    files = sorted(shared_file("data/audio/librispeech").glob("*/*.flac"))
    frames = np.array([soundfile.info(file).frames // 160 for file in files])
    frames = np.random.default_rng(0).choice(frames, 30_000)
    lengths = np.concatenate([frames.clip(max=1500), frames[frames > 1500] - 1500])

    def waste(order):
        rows = lengths[ids_of(order, order.steps_per_epoch)]
        return 1 - rows.sum() / (batch * rows.max(axis=1).sum())

    plain = Order([len(lengths)], 0, batch)
    assert waste(plain) > 0.5
    assert waste(GroupedOrder(plain, 0, lengths.take)) < 0.1


def test_the_order_of_version_2_never_changes():
    def digest(order):
        return xxhash.xxh3_64_hexdigest(ids_of(order, 200).astype("<i8").tobytes())

    two = mixed([[50, 9], [3] * 900, [1]], [{0: 5, 20: 1}, 3, {30: 2}], batch=40, seed=7)
    alone = mixed([[130], [77]], [1, {50: None}], batch=6, seed=7)
    grouped = [GroupedOrder(one, 7, lambda r: r * 7 % 31) for one in (two, Order([6000], 7, 40))]
    assert list(map(digest, [two, alone, *grouped])) == DIGESTS
