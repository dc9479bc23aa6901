"""Preparing FASTA beside a bare pyfaidx and numpy loop that writes nothing, on one core.

Run as `python -m benchmarks.genome_prepare [speed] [contigs] [memory]`; the default is all three.
`memory` needs 7 GB in the temporary directory. The genomes are random, a third of them soft-masked.
Orchestra's time is all of `prepare` in one process: hashing, checking, indexing and writing.
"""

import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyfaidx

import orchestra
from benchmarks.genome_scan import in_fresh_process, peak_mb

LENGTH = 1024
ROUNDS = 5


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


def compare(path, peers, rounds):
    runs = {"orchestra.prepare": prepare, **peers}
    rates = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            rates[name].append(run(path))
    ours = statistics.median(rates["orchestra.prepare"])
    for name, measured in rates.items():
        rate = statistics.median(measured)
        print(
            f"  {name:38} {rate:6.1f} million bases a CPU second; ours is {ours / rate:.2f} times"
        )


def speed(directory):
    print("300 Mb in 4 contigs (target: at least 0.8 times the loop by row)")
    path = write_genome(directory / "genome.fa", 4, 75_000_000)
    pyfaidx.Faidx(str(path)).close()
    peers = {
        "bare loop, by row, index given": partial(bare_loop, step=LENGTH, indexed=True),
        "bare loop, by megabase, index given": partial(bare_loop, step=1 << 20, indexed=True),
    }
    compare(path, peers, ROUNDS)


def contigs(directory):
    print("200,000 contigs of 600 bases")
    path = write_genome(directory / "contigs.fa", 200_000, 600)
    compare(
        path, {"bare loop, building its index": partial(bare_loop, step=LENGTH, indexed=False)}, 3
    )


def peak_of_preparing(path):
    prepare(path)
    return peak_mb()


def memory(directory):
    print("Peak resident size of one process that runs every task (target: under 500 MB, alike)")
    for label, size in (("300 Mb", 24_000_000), ("3 Gb", 240_000_000)):
        path = write_genome(directory / "large.fa", 13, size)
        print(f"  {label:6} {in_fresh_process(peak_of_preparing, path):4.0f} MB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, contigs, memory)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](Path(directory))
