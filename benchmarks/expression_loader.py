"""Shuffled cells a second into batches of ranks, beside scDataset and a backed AnnData.

Every loader ends at the same uint16 tensor of 144 cells by 2,048 tokens, in one process, from the
page cache. The peers that read counts use Orchestra's own normalising and ranking.
"""

import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import torch
from scdataset import BlockShuffling, scDataset
from scipy import sparse

import orchestra
from benchmarks.expression_cells import GENES, write_cells
from benchmarks.harness import Row, alternate, at_least
from orchestra.blocks.loader import Reader, training_batches, training_order
from orchestra.blocks.manifest import Manifest
from orchestra.storage import Location
from orchestra.training.feed import prefetch
from orchestra.workloads.expression.encoding import normalise, to_ranks

BATCH, LENGTH, SECONDS = 144, 2048, 0.7
POSITIONS = np.arange(GENES, dtype=np.int32)


def from_blocks(manifest, reader):
    order = training_order(manifest, 0, BATCH)
    chunks = training_batches(reader, order, range(1, order.steps_per_epoch + 1), range(BATCH))
    with closing(prefetch(chunks, torch.device("cpu"))) as shares:
        for share in shares:
            yield share.columns["tokens"]


def from_backed(matrix, encode):
    order = np.random.default_rng(0).permutation(matrix.shape[0])
    for start in range(0, len(order) - BATCH, BATCH):
        yield torch.from_numpy(encode(matrix[np.sort(order[start : start + BATCH])]))


def from_scdataset(matrix, encode, block, fetch):
    yield from scDataset(
        np.arange(matrix.shape[0]),
        BlockShuffling(block_size=block),
        BATCH,
        fetch_factor=fetch,
        fetch_callback=lambda _, cells: matrix[cells],
        fetch_transform=encode,
        batch_transform=torch.from_numpy,
    )


def rate(make, fetch):
    """Cells a second, over whole fetches."""
    start, cells = time.perf_counter(), 0
    with closing(make()) as batches:
        for number, batch in enumerate(batches, 1):
            assert (batch.dtype, batch.shape[1]) == (torch.uint16, LENGTH)
            cells += len(batch)
            if number % fetch == 0 and time.perf_counter() - start > SECONDS:
                break
        return cells / (time.perf_counter() - start)


def compare(scratch, cells, rounds):
    path = write_cells(scratch / "cells.h5ad", cells)
    settings = {"data.path": path, "data.valid_fraction": 0, "data.min_genes": 1}
    start = time.perf_counter()
    prepared = orchestra.prepare(
        "geneformer", settings | {"run.storage": scratch, "cluster.address": "none"}
    )
    yield Row("Preparing cells as ranks, once", "cells/s", [cells / (time.perf_counter() - start)])
    manifest = Manifest.read(Location.of(prepared.path))
    reader = Reader(manifest, "train")

    def encode(counts):
        values = normalise(
            sparse.csr_array(counts, dtype=float), POSITIONS, GENES, over_panel=False
        )
        return to_ranks(values, prepared.dataset.metadata["medians"], LENGTH)[0]

    counts = anndata.read_h5ad(path, backed="r").X
    tokens = reader.gather(np.arange(cells))["tokens"]
    assert (encode(counts[:500]) == tokens[:500]).all()
    anndata.AnnData(tokens).write_h5ad(scratch / "tokens.h5ad")
    ranked = anndata.read_h5ad(scratch / "tokens.h5ad", backed="r").X
    of_counts = {
        "scDataset on counts, runs of 16 cells": (
            partial(from_scdataset, counts, encode, 16, 16),
            16,
        ),
        "scDataset on counts, runs of 256": (partial(from_scdataset, counts, encode, 256, 16), 16),
        "Backed AnnData on counts": (partial(from_backed, counts, encode), 1),
    }
    of_ranks = {
        "scDataset on ranks made beforehand": (
            partial(from_scdataset, ranked, np.asarray, 16, 4),
            4,
        ),
        "Backed AnnData on those ranks": (partial(from_backed, ranked, np.asarray), 1),
    }
    loaders = {"ours": (partial(from_blocks, manifest, reader), 1), **of_counts, **of_ranks}
    rates = alternate({name: partial(rate, *loader) for name, loader in loaders.items()}, rounds)
    for name in of_counts | of_ranks:
        target = at_least(3) if name in of_counts else None
        yield Row(
            "Shuffled cells into batches", "cells/s", rates["ours"], name, rates[name], target
        )


def rows(quick):
    with tempfile.TemporaryDirectory() as scratch:
        yield from compare(Path(scratch), *((3000, 1) if quick else (50_000, 3)))
