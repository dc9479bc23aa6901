"""Preparing FASTA beside a bare pyfaidx and numpy loop that writes nothing, on one core.

The genomes are random, a third of them soft-masked. The largest needs 7 GB of disk.
Orchestra's time is all of `prepare` in one process: hashing, checking, indexing and writing.
"""

import logging
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyfaidx

import orchestra
from benchmarks.harness import Row, alternate, at_least, at_most, below, in_fresh_process, peak_mb

LENGTH = 1024
UNIT = "Mb a CPU second"


def write_genome(path, contigs, bases):
    """`contigs` of `bases` each, in lines of 60."""
    random = np.random.default_rng(0)
    lines = random.choice(np.frombuffer(b"ACGTACGTacgt", np.uint8), (250_000, 61))
    lines[:, 60] = ord("\n")
    count = min(bases // 60, 50_000)
    with path.open("wb") as file:
        for number in range(contigs):
            file.write(b">contig%d\n" % number)
            file.writelines([lines[number : number + count].tobytes()] * (bases // 60 // count))
    return path


def prepare(path):
    storage = path.parent / "storage"
    settings = {"data.path": str(path), "run.storage": str(storage), "cluster.address": "none"}
    start = time.process_time()
    dataset = orchestra.prepare("hyenadna", settings).dataset
    seconds = time.process_time() - start
    shutil.rmtree(storage)
    return dataset.totals["bases_kept"] / seconds / 1e6


def bare_loop(path, step, indexed):
    table = np.zeros(256, np.uint8)
    table[list(b"ACGTacgt")] = [7, 8, 9, 10] * 2
    if not indexed:
        Path(f"{path}.fai").unlink(missing_ok=True)
    bases = 0
    start = time.process_time()
    with pyfaidx.Fasta(str(path), as_raw=True) as genome:
        for contig in genome:
            for at in range(0, len(contig), step):
                bases += len(table[np.frombuffer(contig[at : at + step].encode(), np.uint8)])
    return bases / (time.process_time() - start) / 1e6


def compare(what, path, peers, rounds):
    runs = {"ours": prepare, **{name: run for name, (run, _) in peers.items()}}
    rates = alternate({name: partial(run, path) for name, run in runs.items()}, rounds)
    for name, (_, target) in peers.items():
        yield Row(what, UNIT, rates["ours"], name, rates[name], target)


def long_contigs(path, scale, rounds):
    write_genome(path, 4, 75_000_000 // scale)
    pyfaidx.Faidx(str(path)).close()
    loop = "A pyfaidx and numpy loop that writes nothing"
    peers = {
        f"{loop}, by row": (partial(bare_loop, step=LENGTH, indexed=True), at_least(0.8)),
        f"{loop}, by megabase": (partial(bare_loop, step=1 << 20, indexed=True), None),
    }
    return compare("Preparing 300 Mb of FASTA, one core", path, peers, rounds)


def short_contigs(path, scale, rounds):
    write_genome(path, 200_000 // scale, 600)
    loop = partial(bare_loop, step=LENGTH, indexed=False)
    peers = {"The loop by row, building its index": (loop, None)}
    return compare("Preparing 200,000 contigs of 600 bases", path, peers, rounds)


def peak_of_preparing(path):
    logging.disable(logging.WARNING)
    prepare(path)
    return peak_mb()


def memory(path, scale):
    usual, large = (
        [in_fresh_process(peak_of_preparing, write_genome(path, 13, bases // scale))]
        for bases in (24_000_000, 240_000_000)
    )
    what = "Memory in preparing 3 Gb"
    yield Row(what, "MB", large, target=below(500))
    yield Row(what, "MB", large, "300 Mb", usual, at_most(1.1))


def rows(quick):
    scale = 50 if quick else 1
    with tempfile.TemporaryDirectory() as scratch:
        prepare(write_genome(Path(scratch, "warm-up.fa"), 4, 600_000))
        yield from long_contigs(Path(scratch, "long.fa"), scale, 1 if quick else 3)
        yield from short_contigs(Path(scratch, "short.fa"), scale, 1)
        yield from memory(Path(scratch, "large.fa"), scale)
