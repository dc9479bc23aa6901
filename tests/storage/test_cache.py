"""The node's cache: its bound, and the bytes that a corpus ten times its size costs."""

import os
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import orchestra
from orchestra.blocks.build import build
from orchestra.blocks.loader import Reader, training_batches, training_order
from orchestra.blocks.order import share
from orchestra.config.schema import ClusterSettings
from orchestra.storage import Location, cache
from tests.support import ROOT

BLOCKS, ROWS, LABELS, BATCH = 512, 512, 10, 256

USER = """
import random, sys
from pathlib import Path
from orchestra.config.schema import ClusterSettings
from orchestra.storage.cache import Cache

cache, choose = Cache(Path(sys.argv[1]), 10_000), random.Random(sys.argv[2])
for _ in range(300):
    key = f"{choose.randrange(30):02}"
    with cache.holding(key, 1000, lambda file: file.write(key.encode() * 500)) as path:
        assert path.read_bytes() == key.encode() * 500
"""


def bytes_in(directory):
    """Under the cache's lock, so that no entry is counted along with its replacement."""
    with cache.Cache(directory, 0)._locked(), suppress(FileNotFoundError):
        return sum(entry.stat().st_size for entry in os.scandir(directory))
    return 0


def test_processes_share_it_within_its_bound(tmp_path):
    users = [
        subprocess.Popen([sys.executable, "-c", USER, tmp_path, str(seed)], cwd=ROOT)
        for seed in range(3)
    ]
    most = 0
    while any(user.poll() is None for user in users):
        most = max(most, bytes_in(tmp_path))
    assert [user.returncode for user in users] == [0, 0, 0]
    assert most == 10_000


def test_of_all_who_ask_at_once_one_fetches(tmp_path):
    fetches, together = [], threading.Barrier(6)

    def ask(_):
        together.wait()
        entry = cache.Cache(tmp_path, 100).holding("x", 1, lambda f: fetches.append(f.write(b"x")))
        with entry as path:
            return path.read_bytes()

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(ask, range(6))) == {b"x"}
    assert fetches == [1]


def test_a_fetch_that_died_is_done_again_and_an_entry_in_use_stays(tmp_path):
    (tmp_path / "unfinished-x").write_bytes(b"left by a killed process")
    small = cache.Cache(tmp_path, 1)
    with small.holding("x", 1, lambda file: file.write(b"x")) as path:
        with small.holding("y", 1, lambda file: file.write(b"y"), keep=False):
            pass
        assert path.read_bytes() == b"x"
    assert sorted(os.listdir(tmp_path)) == [".lock", "x"]


def test_a_place_that_cannot_be_written_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    entry = cache.Cache(tmp_path / "file" / "cache", 1).holding("x", 1, print)
    with pytest.raises(orchestra.StorageError, match=r"cluster\.scratch_dir"), entry:
        pass


class Sorted(orchestra.Source):
    def pieces(self):
        return range(BLOCKS)

    def read(self, piece, metadata):
        number = np.arange(piece * ROWS, (piece + 1) * ROWS, dtype="int32")
        yield orchestra.Rows({"number": number}, "train")


def entropy(batches):
    shares = np.array([np.bincount(b, minlength=LABELS) for b in batches]) / batches.shape[1]
    return -(shares * np.log(shares + 1e-12)).sum(1).mean()


def test_a_cache_a_tenth_of_the_corpus_costs_few_fetches_and_no_mixing(
    bucket, tmp_path, monkeypatch
):
    with ThreadPoolExecutor(4) as pool:
        manifest = build(Sorted(), bucket, "sorted", lambda _, task, items: pool.map(task, items))
    corpus = sum(block.size for block in manifest.blocks["train"])
    fetched, read = Counter(), Location.read_bytes

    def counted(location):
        fetched[location.name] += len(content := read(location))
        return content

    monkeypatch.setattr(Location, "read_bytes", counted)
    cache.configure(ClusterSettings(scratch_dir=str(tmp_path), cache_gb=corpus / 10 / 1e9))
    order, directory = training_order(manifest, 0, BATCH), cache.node_cache().directory
    steps, batches, most = range(1, order.steps_per_epoch + 1), [], 0
    ranks = [
        training_batches(Reader(manifest, "train"), order, steps, share(BATCH, rank, 2))
        for rank in range(2)
    ]
    for chunks in zip(*ranks, strict=True):
        batches += np.hstack([[b.columns["number"] for b in chunk] for chunk in chunks]).tolist()
        most = max(most, bytes_in(directory))

    assert batches == order.rows(steps, range(BATCH)).tolist()
    assert corpus / 20 < most <= corpus / 10
    assert corpus <= fetched.total() <= 1.5 * corpus
    labels = np.array(batches) * LABELS // order.total
    shuffled = np.random.default_rng(0).permutation(labels.ravel()).reshape(labels.shape)
    assert entropy(labels) >= 0.95 * entropy(shuffled)
