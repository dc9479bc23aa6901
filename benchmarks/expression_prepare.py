"""Time and memory per task of preparing cells as ranks, on a private Ray cluster.

A million cells need 13 GB of disk.
"""

import tempfile
from pathlib import Path

import numpy as np

import orchestra
from benchmarks.expression_cells import peak_memory, write_cells
from benchmarks.harness import Row, at_most, below, seconds


def prepare(cells):
    """Seconds, and the largest task's resident and private MB."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"data.path": write_cells(Path(scratch, "cells.h5ad"), cells)}
        with peak_memory() as peaks:
            took = seconds(orchestra.prepare, "geneformer", {**settings, "run.storage": scratch})
    return [[figure] for figure in (took, *np.max(list(peaks.values()), axis=0))]


def rows(quick):
    usual, large = map(prepare, (1000, 10_000) if quick else (100_000, 1_000_000))
    beside = "100,000 cells"
    yield Row("Preparing a million cells, with Ray's start", "s", large[0], beside, usual[0])
    yield Row("Its largest task, resident", "MB", large[1], target=below(1000))
    yield Row(
        "Its largest task, mapped pages aside", "MB", large[2], beside, usual[2], at_most(1.1)
    )
