"""Preparation on two cores beside one, from files to blocks. It needs Linux.

One Ray serves every turn, so neither its start nor the node checks are counted. For a turn, all of
its processes and the driver are pinned to that many cores, and its other CPUs are reserved.
"""

import os
import shutil
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.audio import copy_until, shipped_as_flac
from benchmarks.expression_cells import write_cells
from benchmarks.genome_prepare import write_genome
from benchmarks.harness import Row, alternate, at_least, seconds
from orchestra.cluster.connect import open_cluster
from orchestra.config.schema import ClusterSettings
from orchestra.preparation.input import Input
from orchestra.runs.progress import Progress
from orchestra.runs.settings import configure
from orchestra.storage import Location


def audio(folder, scale):
    hours = copy_until(shipped_as_flac(folder / "flac"), 3 * 3600 / scale, folder / "in") / 3600
    return "apc", folder / "in", 60 * hours, "min/s"


def cells(folder, scale):
    count = 48_000 // scale
    return "geneformer", write_cells(folder / "cells.h5ad", count), count, "cells/s"


def genome(folder, scale):
    bases = 120_000_000 // scale
    return "hyenadna", write_genome(folder / "genome.fa", 8, bases), 8 * bases / 1e6, "Mb/s"


CORPORA = {"3 hours of audio": audio, "48,000 cells": cells, "a genome of 960 Mb": genome}


def pin(cores):
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)


@contextmanager
def only(count):
    import ray

    every, spare = os.sched_getaffinity(0), ray.cluster_resources()["CPU"] - count
    if held := spare and ray.util.placement_group([{"CPU": spare}]):
        held.wait(60)
    pin(sorted(every)[:count])
    try:
        yield
    finally:
        pin(every)
        if held:
            ray.util.remove_placement_group(held)


def prepare_s(cluster, recipe, path, cores):
    """The seconds in all, and those in which there were several tasks to run."""
    storage = path.parent / "storage"
    workload = configure(recipe, {"data.path": path, "run.storage": storage})
    untimed, shared = cluster.map, []

    def timed(function, items):
        started = time.perf_counter()
        yield from untimed(function, items)
        shared.append((time.perf_counter() - started) * (len(items) > 1))

    os.sync()  # Or an earlier turn's files would be written out in this one.
    with only(cores), patch.object(cluster, "map", timed):
        took = seconds(lambda: Input(workload, None).blocks(cluster, Progress()))
    shutil.rmtree(storage)
    return took, sum(shared)


def rows(quick):
    if len(os.sched_getaffinity(0)) < 2:
        raise SystemExit("This benchmark needs two cores.")
    # Ray would end the second worker in a turn of one core, and its next start would be timed.
    os.environ.update(RAY_idle_worker_killing_time_threshold_ms="3600000")
    with (
        tempfile.NamedTemporaryFile() as log,
        open_cluster(ClusterSettings(address="local"), Location.of(log.name)) as cluster,
    ):
        for what, make in CORPORA.items():
            with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as full:
                prepare_s(cluster, *make(Path(small), 20)[:2], cores=2)  # The workers' imports.
                recipe, path, size, unit = make(Path(full), 20 if quick else 1)
                turns = {n: partial(prepare_s, cluster, recipe, path, n) for n in (2, 1)}
                times = alternate(turns, 1 if quick else 3)
            two, one = ([size / took for took, _ in times[cores]] for cores in turns)
            yield Row(f"Preparing {what} on two cores", unit, two, "One core", one, at_least(1.8))
            best = [size / (took - shared / 2) for took, shared in times[1]]
            yield Row(f"The limit for {what}, if tasks halved exactly", unit, best, "One core", one)
