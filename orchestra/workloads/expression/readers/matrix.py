"""What every format is read through: ranges of cells, as sparse rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from orchestra import InputError

Array = NDArray[Any]

INDEX = "index"
"""The column of gene names that a file itself goes by."""
CHUNK_CELLS = 2048
CHUNK_ENTRIES = 1 << 20
_GENE_EXPRESSION = "Gene Expression"


class Store(Protocol):
    def sizes(self, start: int, stop: int) -> Array:
        """How many values are stored for each of these cells."""

    def read(self, start: int, stop: int) -> csr_array:
        """These cells' values. The caller may change them."""


class Matrix(ABC):
    """Cells by genes. Features of other kinds, such as antibodies, are left out."""

    def __init__(
        self,
        label: str,
        store: Store,
        cells: int,
        names: Mapping[str, Sequence[str]],
        feature_types: Sequence[str] = (),
    ) -> None:
        self.label, self.store, self.cells = label, store, cells
        self.names = {column: list(values) for column, values in names.items()}
        """The columns that name the genes."""
        self.other_features = 0
        self.annotations: Sequence[str] = ()
        """A table's rows and columns of numbers that were not taken as expression."""
        self._kept: Array | None = None
        if not all(wanted := list(map(is_gene_expression, feature_types))):
            self._kept = np.flatnonzero(wanted)
            self.other_features = len(feature_types) - len(self._kept)
            kept = self._kept.tolist()
            self.names = {key: [values[i] for i in kept] for key, values in names.items()}
        if not cells or not self.names[INDEX]:
            lacking = f"{_GENE_EXPRESSION} features" if cells else "cells"
            raise InputError(f"{label} holds no {lacking}. Leave it out of data.path.")

    @abstractmethod
    def barcodes(self, start: int, stop: int) -> list[str]: ...

    def obs_columns(self) -> list[str]:
        return []

    def obs(self, column: str, start: int, stop: int) -> list[str]:
        """One of `obs_columns`, as text. A missing value is empty."""
        raise KeyError(column)

    def alternatives(self) -> Iterator[tuple[str, csr_array]]:
        """The other choices of `data.layer`, each with a sample of its cells."""
        return iter(())

    def read(self, start: int, stop: int) -> csr_array:
        values = self.store.read(start, stop)
        return tidy(values if self._kept is None else values[:, self._kept])

    def chunks(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Ranges that cover these cells, each small enough to read at once."""
        while start < stop:
            sizes = self.store.sizes(start, min(start + CHUNK_CELLS, stop))
            count = max(1, int(np.searchsorted(sizes.cumsum(), CHUNK_ENTRIES, side="right")))
            yield start, start + count
            start += count


def is_gene_expression(feature_type: str) -> bool:
    return feature_type.casefold() == _GENE_EXPRESSION.casefold()


def tidy(values: csr_array) -> csr_array:
    """In float64, with sorted genes, each once, and no stored zeros."""
    values.data = values.data.astype(np.float64, copy=False)
    values.sum_duplicates()
    values.eliminate_zeros()
    return values


def sample_ranges(cells: int, places: int = 32, size: int = 8) -> list[tuple[int, int]]:
    """Short ranges of cells from the first to the last."""
    if cells <= places * size:
        return [(0, cells)]
    return [(int(start), int(start) + size) for start in np.linspace(0, cells - size, places)]


def per_entry(values: csr_array, per_cell: Array) -> Array:
    """Each cell's number, repeated for each of its stored values."""
    return np.repeat(per_cell, np.diff(values.indptr))
