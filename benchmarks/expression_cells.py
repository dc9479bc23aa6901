"""What the expression benchmarks share: a generated corpus, and the memory of child processes."""

import threading
from contextlib import contextmanager, suppress

import anndata
import h5py
import numpy as np
import pandas as pd
import psutil
from scipy import sparse

GENES = 16_906
_DISTINCT_CELLS = 2000


def write_cells(path, cells):
    """An uncompressed CSR .h5ad of counts, with about 1,000 detected genes a cell."""
    random = np.random.default_rng(0)
    rates = random.lognormal(-4.3, 2.0, GENES) * random.lognormal(0, 0.4, (_DISTINCT_CELLS, 1))
    batch = sparse.csr_matrix(random.poisson(rates).astype("float32"))
    obs = pd.DataFrame(index=[f"cell-{number}" for number in range(cells)])
    var = pd.DataFrame(index=[f"gene{number:05d}" for number in range(GENES)])
    anndata.AnnData(obs=obs, var=var).write_h5ad(path)
    with h5py.File(path, "r+") as root:
        first = batch[: min(cells, _DISTINCT_CELLS)]
        anndata.io.write_elem(root, "X", first, dataset_kwargs={"indptr_dtype": "int64"})
        matrix = anndata.io.sparse_dataset(root["X"])
        for start in range(_DISTINCT_CELLS, cells, _DISTINCT_CELLS):
            matrix.append(batch[: cells - start])
    return path


@contextmanager
def peak_memory():
    """Yields, by process id, each Ray worker's peak MB: resident, and not shared with others."""
    peaks, done = {}, threading.Event()

    def watch():
        workers, rounds = [], 0
        while not done.wait(0.02):
            if (rounds := rounds + 1) % 25 == 1:
                workers = list(_ray_workers())
            for worker in workers:
                with suppress(psutil.Error):
                    memory = worker.memory_info()
                    now = np.array([memory.rss, memory.rss - getattr(memory, "shared", 0)]) / 1e6
                    peaks[worker.pid] = np.maximum(peaks.get(worker.pid, 0), now)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


def _ray_workers():
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "".join(child.cmdline()).startswith("ray::"):
                yield child
