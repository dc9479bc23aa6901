"""Time and memory per task of preparing cells as ranks, on a private Ray cluster.

python -m benchmarks.expression_prepare [CELLS ...]     (a million cells need 13 GB of disk)
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import orchestra
from benchmarks.expression_cells import peak_memory, write_cells


def main(sizes):
    for cells in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            path = write_cells(Path(scratch, "cells.h5ad"), cells)
            start = time.perf_counter()
            with peak_memory() as peaks:
                prepared = orchestra.prepare(
                    "geneformer", {"data.path": path, "run.storage": scratch}
                )
            seconds = time.perf_counter() - start
            resident, private = np.max(list(peaks.values()), axis=0)
            print(
                f"{cells:,} cells ({path.stat().st_size / 1e9:.1f} GB) gave "
                f"{sum(prepared.dataset.rows.values()):,} rows in {seconds:.0f} s. "
                f"Largest task: {resident:.0f} MB resident, {private:.0f} MB of it private."
            )


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [100_000, 1_000_000])
