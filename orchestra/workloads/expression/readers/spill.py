"""Formats that cannot be entered by cell, rewritten in one pass as buckets of cells."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, vstack

from orchestra import InputFile
from orchestra.workloads.expression.readers.matrix import INDEX, Array, Matrix

BUCKET_CELLS = 512
_ENTRY = np.dtype([("cell", np.uint16), ("gene", np.int32), ("value", np.float64)])

Triples = tuple[Array, Array, Array]
"""Cells, genes and values."""
Spill = Callable[[str, Callable[[Path], object]], Path]


def spill_key(file: InputFile, *choices: object) -> str:
    return f"{file} ({file.stamp()}, {choices})"


def write_values(folder: Path, batches: Iterable[Triples]) -> None:
    for cells, genes, values in batches:
        order = np.argsort(cells // BUCKET_CELLS, kind="stable")
        buckets, within = np.divmod(cells[order], BUCKET_CELLS)
        entries = np.empty(len(order), _ENTRY)
        entries["cell"], entries["gene"], entries["value"] = within, genes[order], values[order]
        starts = np.flatnonzero(np.diff(buckets, prepend=-1))
        for start, part in zip(starts, np.split(entries, starts[1:]), strict=False):
            with (folder / f"{buckets[start]}.bin").open("ab") as file:
                file.write(part.tobytes())


def write_cells(folder: Path, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> int:
    """Save each cell's barcode, then its value in each of `columns`. Returns their number."""
    schema = pa.schema([(name, pa.string()) for name in ("", *columns)])
    stream, count = iter(rows), 0
    with pa.ipc.new_file(str(folder / "cells.arrow"), schema) as writer:
        while batch := list(islice(stream, 65536)):
            writer.write(pa.record_batch(list(zip(*batch, strict=True)), schema=schema))
            count += len(batch)
    return count


def write_genes(
    folder: Path,
    names: Mapping[str, list[str]],
    types: Sequence[str] = (),
    annotations: Sequence[str] = (),
    layout: str = "",
) -> None:
    (folder / "genes.json").write_text(json.dumps([names, types, annotations, layout]))


class Buckets:
    """The store that `write_values` filled."""

    def __init__(self, folder: Path, genes: int) -> None:
        self._folder, self._genes = folder, genes
        self._last: tuple[int, csr_array] | None = None

    def sizes(self, start: int, stop: int) -> Array:
        return np.concatenate(
            [
                np.bincount(self._entries(bucket)["cell"], minlength=BUCKET_CELLS)[part]
                for bucket, part in _parts(start, stop)
            ]
        )

    def read(self, start: int, stop: int) -> csr_array:
        return vstack([self._rows(bucket)[part] for bucket, part in _parts(start, stop)], "csr")

    def _entries(self, bucket: int) -> Array:
        path = self._folder / f"{bucket}.bin"
        return np.memmap(path, _ENTRY, "r") if path.exists() else np.empty(0, _ENTRY)

    def _rows(self, bucket: int) -> csr_array:
        if self._last is None or self._last[0] != bucket:
            entries = self._entries(bucket)
            triples = entries["value"], (entries["cell"].astype(np.int32), entries["gene"])
            self._last = bucket, csr_array(triples, shape=(BUCKET_CELLS, self._genes))
        return self._last[1]


def _parts(start: int, stop: int) -> list[tuple[int, slice]]:
    return [
        (first // BUCKET_CELLS, slice(max(start - first, 0), stop - first))
        for first in range(start - start % BUCKET_CELLS, stop, BUCKET_CELLS)
    ]


class SpilledMatrix(Matrix):
    """A text file whose values, cells and genes were all spilled."""

    def __init__(self, label: str, folder: Path) -> None:
        names, types, annotations, layout = json.loads((folder / "genes.json").read_text())
        self._cells = pa.ipc.open_file(pa.memory_map(str(folder / "cells.arrow"))).read_all()
        super().__init__(label, Buckets(folder, len(names[INDEX])), len(self._cells), names, types)
        self.annotations, self.layout = [*annotations, *self.annotations], layout

    def barcodes(self, start: int, stop: int) -> list[str]:
        return self.obs("", start, stop)

    def obs_columns(self) -> list[str]:
        return list(self._cells.column_names[1:])

    def obs(self, column: str, start: int, stop: int) -> list[str]:
        return list(self._cells[column][start:stop].to_pylist())
