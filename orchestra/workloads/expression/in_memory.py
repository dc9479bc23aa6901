"""An AnnData in memory, as rows."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse, vstack

from orchestra import ConfigError, Encoded, InputError
from orchestra.workloads.expression.genes import Genes, Vocabulary
from orchestra.workloads.expression.items import check_overlap
from orchestra.workloads.expression.readers.hdf5 import gene_columns
from orchestra.workloads.expression.readers.matrix import Array, Matrix, sample_ranges, tidy
from orchestra.workloads.expression.rows import encoded, normalised
from orchestra.workloads.expression.settings import ExpressionData
from orchestra.workloads.expression.values import BASES, judge

_LABEL = "The AnnData"
_OPTIONS = ("layer", "gene_key", "values", "min_genes", "min_gene_overlap")


def with_options(settings: ExpressionData, options: Mapping[str, Any]) -> ExpressionData:
    """The run's `data.values` is dropped, as it spoke only of the training files."""
    for name in sorted(options.keys() - set(_OPTIONS)):
        raise ConfigError(f"encode takes no {name}. It takes {', '.join(_OPTIONS)}.")
    options = (
        {**options, "layer": "X"} if options.get("layer", "X") is None else options
    )  # Scanpy's.
    settings, scales = (
        replace(settings, **{"values": "auto", **options}),
        ("auto", "counts", *BASES),
    )
    if settings.values not in scales:
        raise ConfigError(f"There is no values={settings.values}. Choose from {', '.join(scales)}.")
    return replace(settings, min_genes=max(1, settings.min_genes))


def encode_cells(cells: Any, settings: ExpressionData, metadata: Mapping[str, Any]) -> Encoded:
    if not all(hasattr(cells, name) for name in ("obs_names", "var", "layers")):
        raise InputError(
            f"A {type(cells).__name__} does not name its genes as an AnnData does. Give an "
            "AnnData, such as anndata.AnnData(table) of a DataFrame with a column for each gene."
        )
    matrix, genes = _AnnData(cells, settings), Genes(metadata)
    alignment = Vocabulary(genes).align(matrix.label, matrix.names, settings.gene_key)
    check_overlap(matrix.label, alignment.shared, len(genes), settings)
    meaning, parts = judge(matrix, settings.values), []
    for start, stop in matrix.chunks(0, matrix.cells):
        values = normalised(matrix, meaning, alignment, len(genes), settings, start, stop)
        detected = np.diff(values.indptr)
        if (few := np.flatnonzero(detected < settings.min_genes)).size:
            raise InputError(
                f"{matrix.label}: cell {matrix.barcodes(start, stop)[few[0]]!r} has "
                f"{detected[few[0]]:,} of the model's genes, and data.min_genes is "
                f"{settings.min_genes:,}. Leave such cells out, or give encode a lower min_genes."
            )
        parts.append(encoded(values, meaning, settings, metadata))
    return Encoded({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


class _Rows:
    def __init__(self, values: Any) -> None:
        self._values = values.tocsr() if issparse(values) else values

    def sizes(self, start: int, stop: int) -> Array:
        if issparse(self._values):
            return np.diff(np.asarray(self._values.indptr[start : stop + 1]))
        return np.full(stop - start, self._values.shape[1])

    def read(self, start: int, stop: int) -> csr_array:
        part = self._values[start:stop]
        part = part if issparse(part) else np.asarray(part, np.float64)
        return csr_array(part, dtype=np.float64, copy=True)


class _AnnData(Matrix):
    def __init__(self, cells: Any, settings: ExpressionData) -> None:
        layers = {"X": cells.X, **{name: one for name, one in cells.layers.items() if name}}
        layers |= {} if cells.raw is None else {"raw": cells.raw.X}
        self._layers = {name: values for name, values in layers.items() if values is not None}
        self._layer, self._barcodes = settings.layer.removeprefix("layers/"), cells.obs_names
        if self._layer not in self._layers:
            raise InputError(
                f"{_LABEL} has no matrix {self._layer!r}. Give encode one of these as its layer: "
                f"{', '.join(self._layers) or 'none'}."
            )
        var = cells.raw.var if self._layer == "raw" and cells.raw is not None else cells.var
        read = partial(_texts, var)
        names, types = gene_columns(read(None), list(map(str, var)), read, settings.gene_key)
        store = _Rows(self._layers[self._layer])
        super().__init__(f"{_LABEL} ({self._layer})", store, len(self._barcodes), names, types)

    def barcodes(self, start: int, stop: int) -> list[str]:
        return list(map(str, self._barcodes[start:stop]))

    def alternatives(self) -> Iterator[tuple[str, csr_array]]:
        for name, values in self._layers.items():
            if name != self._layer:
                store = _Rows(values)
                parts = [store.read(*cells) for cells in sample_ranges(self.cells)]
                yield name, tidy(vstack(parts, "csr"))


def _texts(var: Any, column: str | None) -> list[str]:
    values = var.index if column is None else var[column]
    return ["" if gap else str(value) for value, gap in zip(values, values.isna(), strict=True)]
