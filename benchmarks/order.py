"""The order at sizes that no test can run: a billion rows, and many nodes with small caches."""

import tempfile
import time
from dataclasses import replace

import numpy as np

from benchmarks.harness import Row, alternate, at_least, at_most, below, in_fresh_process, peak_mb
from orchestra.blocks.format import Block, Column
from orchestra.blocks.loader import training_order
from orchestra.blocks.manifest import Manifest
from orchestra.blocks.order import Order, share
from orchestra.contract.source import Dataset
from orchestra.storage import Location
from tests.storage.simulate import fetched_share

BLOCK_ROWS, RANKS, BATCH = 16384, 1024, 8192


def write_manifest(directory, rows):
    count = -(-rows // BLOCK_ROWS)
    blocks = [
        Block(f"train/{i:06d}-0000.arrow", BLOCK_ROWS, 1 << 24, "0" * 32, i) for i in range(count)
    ]
    sizes = {"train": count * BLOCK_ROWS, "valid": 0}
    dataset = Dataset({"tokens": (1024,)}, dtypes={"tokens": "uint8"}, rows=sizes)
    columns, splits = [Column("tokens", "uint8", (1024,))], {"train": blocks, "valid": []}
    Manifest(directory, "large", "", columns, splits, dataset, False).write()
    return directory


def enter(directory, seed):
    """From the manifest in storage to one rank's rows at a step of some later epoch."""
    step, rank = np.random.default_rng(seed).integers(1, [10**7, RANKS]).tolist()
    started = time.perf_counter()
    order = training_order(Manifest.read(directory), 0, BATCH)
    order.rows(range(step, step + 1), share(BATCH, rank, RANKS))
    return time.perf_counter() - started, peak_mb()


def driver_microseconds(directory):
    """What the driver does for a step when every step is logged."""
    from orchestra.runs.journal import Journal
    from orchestra.runs.progress import Progress
    from orchestra.runs.record import RunRecord
    from orchestra.runs.settings import configure
    from orchestra.supervision.run_progress import RunProgress
    from orchestra.training.messages import Trained

    workload, steps = configure("demo"), 5000
    workload.config.train = replace(workload.config.train, batch_size=BATCH)
    with tempfile.TemporaryDirectory() as folder:
        run = Location(folder)
        manifest = Manifest.read(directory)
        record = RunRecord("genome", "", {}, "", "", False, manifest.dataset, steps, steps)
        ledger = RunProgress(run, workload, manifest, record, Journal(run), Progress())
        started = time.process_time()
        for step in range(1, steps):
            record = {"step": step, "split": "train", "loss": 1.0, "time": 0.0, "rows_per_s": 1.0}
            ledger.enter(0, Trained(record))
            ledger.reach(step)
        return (time.process_time() - started) / steps * 1e6


def entropy(labels):
    shares = np.array([np.bincount(batch, minlength=labels.max() + 1) for batch in labels])
    shares = shares / labels.shape[1]
    return -(shares * np.log(shares + 1e-12)).sum(1).mean()


def small_caches(blocks, most_nodes, most_labels, batch=1024):
    sizes, what = np.full(blocks, 1024), f"{blocks:,} blocks"
    order = Order(sizes, 0, batch)
    # Worst where nodes and lanes do not divide evenly.
    for nodes in (1, most_nodes):
        fetched = fetched_share(order, sizes, nodes)
        name = f"Fetched in an epoch: {what}, a tenth cached, nodes: {nodes} (simulated)"
        yield Row(name, "corpora", [fetched], target=at_most(1.5))
    ours = order.rows(range(1, 301), range(batch)) * most_labels // order.total
    full = np.random.default_rng(0).integers(most_labels, size=ours.shape)
    name = f"Label entropy of a batch: {what}, sorted into {most_labels} labels"
    yield Row(name, "nats", [entropy(ours)], "A full shuffle", [entropy(full)], at_least(0.95))


def rows(quick):
    rounds = 1 if quick else 5
    with tempfile.TemporaryDirectory() as folder:
        large, small = (write_manifest(Location(folder) / str(n), n) for n in (10**9, 10**6))
        times, peaks = zip(*(in_fresh_process(enter, large, s) for s in range(rounds)), strict=True)
        what = "A billion rows on 1,024 ranks"
        yield Row(f"{what}: entering any step", "s", times, target=below(1))
        yield Row(f"{what}: the whole process", "MB", peaks, target=below(200))
        work = alternate(
            {
                "large": lambda: driver_microseconds(large),
                "small": lambda: driver_microseconds(small),
            },
            rounds,
        )
        name = "The driver's work for a step, at a billion rows"
        yield Row(name, "µs", work["large"], "A million rows", work["small"], at_most(1.1))
    yield from small_caches(512, 11, 32)
    yield from small_caches(4096, 85, 256)
