"""Shuffled genome rows into batches, on one core. All files are in the page cache."""

import os
import tempfile
import time
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch

import orchestra
from benchmarks.harness import Row, alternate, at_least
from orchestra.blocks.loader import Reader, training_batches, training_order
from orchestra.blocks.manifest import Manifest
from orchestra.storage import Location
from orchestra.training.feed import prefetch
from orchestra.training.tuning import keep_freed_memory
from orchestra.workloads.genome.tokens import LETTERS
from tests.ray_nodes import LocalCluster

LENGTH, BATCH, TURN_S = 1024, 256, 1.0


def write_fasta(path, bases):
    lines = np.random.default_rng(0).choice(np.frombuffer(b"ACGT", np.uint8), (bases // 64, 65))
    lines[:, -1] = ord("\n")
    path.write_bytes(b">chromosome\n" + lines.tobytes())


def ours(manifest):
    """As the loop has them: through the order and the prefetching thread, as tensors."""
    order, reader = training_order(manifest, 0, BATCH), Reader(manifest, "train")

    def epoch():
        chunks = training_batches(reader, order, range(1, order.steps_per_epoch + 1), range(BATCH))
        return (share.columns["tokens"] for share in prefetch(chunks, torch.device("cpu")))

    return epoch


def in_ram(columns):
    """The same columns as ours: the tokens, and a bit each for the soft mask."""
    tokens = columns["tokens"]

    def epoch():
        shuffled = np.random.default_rng(0).permutation(len(tokens))
        for rows in shuffled[: len(tokens) // BATCH * BATCH].reshape(-1, BATCH):
            batch = {name: torch.from_numpy(v.take(rows, 0)) for name, v in columns.items()}
            yield batch["tokens"]

    return epoch


def per_character(fasta, rows):
    from pyfaidx import Fasta

    contig, table = Fasta(fasta, as_raw=True)[0], {chr(k): v for k, v in LETTERS.items()}

    def epoch():
        starts = np.random.default_rng(0).permutation(rows)[: 16 * BATCH] * LENGTH
        for batch in starts.reshape(-1, BATCH).tolist():
            tokens = [bytes([table[c] for c in contig[at : at + LENGTH]]) for at in batch]
            yield torch.frombuffer(bytearray().join(tokens), dtype=torch.uint8).view(BATCH, -1)

    return epoch


def lit_data(tokens, directory):
    """With its loader for fixed-length token rows, which maps its chunks."""
    import litdata
    from litdata.streaming import Cache
    from litdata.streaming.item_loader import TokensLoader

    cache = Cache(str(directory), chunk_size=1 << 24, item_loader=TokensLoader(LENGTH))
    for number, part in enumerate(np.array_split(tokens, len(tokens) // 1024)):
        cache[number] = torch.from_numpy(part.ravel())
    cache.done()
    cache.merge()

    def epoch():
        rows = litdata.StreamingDataset(
            str(directory), item_loader=TokensLoader(LENGTH), shuffle=True
        )
        return islice(litdata.StreamingDataLoader(rows, batch_size=BATCH), 128)

    return epoch


def ray_data(tokens):
    """Already in the object store, and shuffled only within a buffer."""
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    dataset = ray.data.from_numpy(np.array_split(tokens, len(tokens) >> 14)).materialize()

    def epoch():
        options = {"batch_size": BATCH, "local_shuffle_buffer_size": 1 << 14, "drop_last": True}
        return (torch.from_numpy(batch["data"]) for batch in dataset.iter_batches(**options))

    return epoch


@contextmanager
def one_core():
    """Every thread of this process. Ray's own processes keep the other cores."""
    cores = os.sched_getaffinity(0)
    pa.set_cpu_count(1)
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, {min(cores)})
    yield
    os.sched_setaffinity(0, cores)


def rate(epoch):
    """Over whole epochs. One alone may take a tenth of a second, too short to be steady."""
    started, tokens = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < TURN_S:
        tokens += sum(batch.numel() for batch in epoch())
    return tokens / elapsed / 1e6


def rows(quick):
    import ray

    keep_freed_memory()  # As in a worker, and for every contender.
    with tempfile.TemporaryDirectory() as folder, LocalCluster(1, store_mb=1000) as cluster:
        write_fasta(fasta := Path(folder, "genome.fa"), 1 << (25 if quick else 28))
        settings = {"data.path": fasta, "data.length": LENGTH, "data.valid_fraction": 0}
        settings |= {"run.storage": folder, "cluster.address": "none"}
        manifest = Manifest.read(Location(orchestra.prepare("demo", settings).path))
        columns = Reader(manifest, "train").gather(np.arange(manifest.dataset.rows["train"]))
        tokens = columns["tokens"]
        ray.init(cluster.address, logging_level="ERROR", log_to_driver=False)
        peers = {
            "pyfaidx, a character at a time": (per_character(fasta, len(tokens) - 1), 100),
            "litdata": (lit_data(tokens, Path(folder, "litdata")), 10),
            "Ray Data's iterator": (ray_data(tokens), 2.5),
            "An array in RAM": (in_ram(columns), 0.5),
        }
        epochs = {"ours": ours(manifest), **{name: epoch for name, (epoch, _) in peers.items()}}
        contenders = {name: lambda epoch=epoch: rate(epoch) for name, epoch in epochs.items()}
        alternate(contenders, 1)
        with one_core():
            rates = alternate(contenders, 1 if quick else 7)
        ray.shutdown()
    for name, (_, target) in peers.items():
        what = "Genome rows into batches, one core"
        yield Row(what, "M tokens/s", rates["ours"], name, rates[name], at_least(target))
