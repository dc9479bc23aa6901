"""Rows that come as a stream, as a Ray Dataset's do, are split with their copies."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import orchestra
from orchestra.blocks.build import build
from orchestra.contract.copies import StreamSplit
from orchestra.contract.splits import held_out_by_position
from orchestra.contract.workspace import Workspace
from orchestra.storage import Location
from tests.own_workload.helpers import Given, stored
from tests.support import tree_bytes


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


class Pieces(orchestra.Source):
    """Each seed is a piece, as a file would be. Each piece has blank rows too."""

    def __init__(self, *seeds, blanks=0):
        self.seeds, self.blanks = seeds, blanks

    def identity(self):
        return self.seeds, self.blanks

    def pieces(self):
        return self.seeds

    def read(self, piece, metadata):
        x = np.random.default_rng(piece).normal(size=(500, 6)).astype("float32")
        x[: self.blanks] = 0
        yield orchestra.Rows({"x": x})


def test_a_copied_piece_of_ones_own_source_is_split_as_its_original(tmp_path):
    settings = {"cluster.address": "none", "run.storage": str(tmp_path), "data.valid_fraction": 0.1}
    workload = Given(Pieces(1, 2, 1, blanks=100))
    path = orchestra.prepare(workload, settings).path
    train, valid = ([row.tobytes() for row in stored(path, s)["x"]] for s in ("train", "valid"))
    assert (len(train) + len(valid), 80 < len(valid) < 160) == (1500, True)
    assert not set(train) & set(valid)

    before = tree_bytes(Path(path))
    next(Path(path).glob("train/*.arrow")).unlink()
    orchestra.pretrain(workload, settings | {"train.steps": 2})
    assert tree_bytes(Path(path)) == before

    distinct = orchestra.prepare(Given(Pieces(1)), settings)
    assert distinct.dataset.rows["valid"] == held_out_by_position(0, 500, 0.1).sum()
    assert not distinct.dataset.totals


@pytest.mark.parametrize("moment", [("Preparing", 1), ("Looking for copies", 0)])
def test_two_jobs_that_split_one_input_by_content_do_not_harm_each_other(tmp_path, moment):
    source, directory, seen = Pieces(1, 2, 1), Location.of(tmp_path / "both"), Counter()
    source.workspace = Workspace(0.1)

    def alone(label, function, items):
        return [function(item) for item in items]

    def overtaken(label, function, items):
        for number, item in enumerate(items):
            if (label, number) == moment and not seen[label]:
                build(source, directory, "name", alone)
            yield function(item)
        seen[label] += 1

    build(source, directory, "name", overtaken)
    build(source, Location.of(tmp_path / "one"), "name", alone)
    assert tree_bytes(tmp_path / "both") == tree_bytes(tmp_path / "one")
