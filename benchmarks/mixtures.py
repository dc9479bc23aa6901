"""Mixtures, a corpus that grows, and grouping by length. One core, files in the page cache."""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import orchestra
from benchmarks.harness import (
    Row,
    above,
    alternate,
    at_least,
    at_most,
    below,
    in_fresh_process,
    seconds,
)
from orchestra.blocks.compose import compose
from orchestra.blocks.format import Block, Column
from orchestra.blocks.loader import Reader, order_of, training_batches
from orchestra.blocks.manifest import Manifest
from orchestra.blocks.order import share
from orchestra.config.schema import Config, TrainSettings
from orchestra.contract.source import Dataset
from orchestra.runs.settings import configure
from orchestra.storage import Location
from orchestra.training.feed import prefetch
from orchestra.training.tuning import keep_freed_memory
from tests.support import journal, shared_file

LOCAL = {"cluster.address": "none", "data.length": 1024, "train.batch_size": 256}


def write_genomes(folder, count, bases):
    letters = np.frombuffer(b"ACGT", np.uint8)
    for number in range(count):
        lines = letters[
            np.random.default_rng(number).integers(4, size=(bases // 64, 65), dtype="u1")
        ]
        lines[:, -1] = ord("\n")
        (folder / f"{number}.fa").write_bytes(b">chromosome\n" + lines.tobytes())
    return {f"g{number}": str(folder / f"{number}.fa") for number in range(count)}


def prepared(recipe, settings):
    manifest = Manifest.read(Location(orchestra.prepare(recipe, settings).path))
    reader = Reader(manifest, "train")
    return reader, order_of(manifest, configure(recipe, settings).config, reader)


def rows_per_s(reader, order, steps):
    """As the loop has them: through the order and the prefetching thread, as tensors."""
    chunks = training_batches(reader, order, range(1, steps + 1), range(order.batch_size))
    started = time.perf_counter()
    count = sum(len(one.ids) for one in prefetch(chunks, torch.device("cpu")))
    return count / (time.perf_counter() - started)


def loading(paths, storage, quick):
    keep_freed_memory()
    mix = {
        name: {"path": path, "weight": 1 + n % 3} for n, (name, path) in enumerate(paths.items())
    }
    inputs = {"mixed": {"mix": mix}, "one": {"data.path": list(paths.values())}}
    turns = {
        name: partial(
            rows_per_s,
            *prepared("demo", LOCAL | own | {"run.storage": storage}),
            20 if quick else 4000,
        )
        for name, own in inputs.items()
    }
    alternate(turns, 1)  # Each block is checked at its first use.
    rates = alternate(turns, 1 if quick else 7)
    shutil.rmtree(storage)
    what = "Loading a mixture of 10 genomes"
    return Row(what, "rows/s", rates["mixed"], "The same as one input", rates["one"], at_least(0.8))


def adding(paths, storage, as_sources):
    """The seconds to prepare eleven files from nothing, and after ten of them."""

    def prepare(files):
        given = {"mix": dict(files)} if as_sources else {"data.path": [path for _, path in files]}
        orchestra.prepare("demo", LOCAL | given | {"run.storage": storage})

    files = list(paths.items())
    whole = seconds(prepare, files)
    shutil.rmtree(storage)
    prepare(files[:5] + files[6:])
    added = seconds(prepare, files)
    shutil.rmtree(storage)
    return added, whole


def write_large_mixture(root):
    """1,000 sources of a million rows, in blocks of a genome's size."""
    columns, made = [Column("tokens", "uint8", (1024,))], {}
    blocks = [Block(f"train/{n:06d}-0000.arrow", 15_625, 1 << 24, "0" * 32, n) for n in range(64)]
    dataset = Dataset({"tokens": (1024,)}, {"tokens": "uint8"}, {"train": 10**6, "valid": 0})
    for name in (f"s{number:03d}" for number in range(1000)):
        splits = {"train": blocks, "valid": []}
        made[name] = Manifest(root / name, name, "", columns, splits, dataset, False)
    compose(root / "mixture", None, 0, [(name, name, 0) for name in made], made, False).write()
    return root / "mixture"


def enter(directory, seed):
    """From the manifest in storage to one rank's rows, after ten changes of every weight."""
    random = np.random.default_rng(seed)
    step, rank = random.integers(1, [10**7, 64]).tolist()
    weights = (dict(enumerate(own.tolist())) for own in 10 ** random.uniform(-6, 0, (1000, 11)))
    mix = {
        f"s{number:03d}": {"weight": {turn * step // 11: one for turn, one in own.items()}}
        for number, own in enumerate(weights)
    }
    config = Config(train=TrainSettings(batch_size=4096), mix=mix)
    started = time.perf_counter()
    order = order_of(manifest := Manifest.read(directory), config, Reader(manifest, "train"))
    order.rows(range(step, step + 1), share(4096, rank, 64))
    return time.perf_counter() - started


def speech(folder, quick):
    """One epoch of APC. Each recording is listed several times, to fill more steps."""
    files = sorted(shared_file("data/audio/librispeech").glob("*/*.flac"))
    (folder := folder / "speech").mkdir()
    for copy in range(1 if quick else 8):
        for file in files[: 40 if quick else None]:
            shutil.copy(file, folder / f"{copy}-{file.name}")
    base = {"data.path": str(folder), "data.valid_fraction": 0, "train.epochs": 1}
    base |= {"cluster.address": "none", "run.storage": str(folder.parent / "runs")}
    base |= {"model.width": 16 if quick else 128, "model.layers": 2, "train.micro_batch_size": 32}

    def epoch(is_grouped):
        reader, order = prepared("apc", settings := base | {"train.group_by_length": is_grouped})
        steps = range(1, order.steps_per_epoch + 1)
        chunks = training_batches(reader, order, steps, range(order.batch_size))
        lengths = np.array([batch.columns["length"] for chunk in chunks for batch in chunk])
        run = orchestra.pretrain("apc", settings)
        took = journal(run, event="checkpoint")[-1]["train_s"]
        shutil.rmtree(run)
        padding = 1 - lengths.mean() / lengths.max(axis=1).mean()
        return lengths.sum() / took, 100 * padding

    found = alternate(
        {"grouped": partial(epoch, True), "plain": partial(epoch, False)}, 1 if quick else 3
    )
    (rate, padding), (old_rate, old_padding) = (zip(*found[n], strict=True) for n in found)
    what = "APC on LibriSpeech's lengths, grouped by length"
    yield Row(f"{what}: real frames", "frames/s", rate, "Not grouped", old_rate, above(1))
    yield Row(f"{what}: padding", "%", padding, target=below(15))
    yield Row("APC on LibriSpeech's lengths, not grouped: padding", "%", old_padding)


def rows(quick):
    with tempfile.TemporaryDirectory() as name:
        paths = write_genomes(folder := Path(name), 11, 1 << (20 if quick else 26))
        storage, rounds = str(folder / "storage"), 1 if quick else 3
        yield loading(dict(list(paths.items())[:10]), storage, quick)
        for what, as_sources in ("a source of a mixture", True), ("a file of data.path", False):
            added, whole = zip(
                *(adding(paths, storage, as_sources) for _ in range(rounds)), strict=True
            )
            yield Row(
                f"Preparing a tenth more genome, as {what}",
                "s",
                added,
                "Preparing it all",
                whole,
                at_most(0.2),
            )
        large = write_large_mixture(Location(storage))
        times = [in_fresh_process(enter, large, seed) for seed in range(1 if quick else 5)]
        yield Row(
            "1,000 sources and a billion rows: entering any step", "s", times, target=below(1)
        )
        yield from speech(folder, quick)
