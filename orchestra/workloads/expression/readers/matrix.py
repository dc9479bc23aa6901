"""What every format is read through: ranges of cells, as sparse rows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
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
ANNOTATION = "annotation"
"""The feature type of a table's numbers that are known to be no expression."""
BARCODE = re.compile(r"[ACGT]{8}", re.IGNORECASE)
ENSEMBL = re.compile(r"(ENS[A-Z]*G\d{6,})(?:\.\d+)?(?:[_-]PAR[_-]Y)?")
SYMBOL_COLUMNS = {
    *("feature_name", "gene_name", "gene_names", "gene_symbol", "gene_symbols", "symbol"),
    *("hgnc_symbol", "mgi_symbol", "external_gene_name"),
}
NAME_COLUMNS = SYMBOL_COLUMNS | {"ensembl_id", "ensembl_ids", "feature_id", "gene_id", "gene_ids"}
VAGUE_COLUMNS = ("features", "feature", "gene", "genes", "name", "names", "id")
"""These name the genes only where the index does not."""

_GENE_TYPES = {"gene expression", "gex"}
_OTHER_TYPES = re.compile(
    rf"{ANNOTATION}|.* capture|adt|hto|ab|protein|antibody|hashtag|peaks?|atac|custom|crispr"
    r"|(negative|unassigned|deprecated) .*"
)
_NOT_A_GENE = re.compile(
    # The summaries of HTSeq, STAR and featureCounts.
    r"(X?__)?(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)"
    r"|N_(unmapped|multimapping|noFeature|ambiguous)|Unassigned_\w+"
    # Antibodies and hashtags.
    r"|.*[-_.](?i:totalseq).*|(ADT|HTO|adt|hto)[-_.].+|.+[-_.](ADT|HTO|PROT)|.+\|pAbO"
    r"|(AB|Ab)_.+|.+_(AB|Ab)|(?i:anti)[-_.].+|.*Ig[GM].*(?i:control|ctrl|isotype).*"
    r"|(?i:hashtag).*|HTO\d+|CMO\d{3}"
)
_NO_SYMBOL = {"nan", "NaN", "NA", "None", "<NA>", "N/A", "-"}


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
        self.names = _completed(names)
        """The columns that name the genes."""
        self.layout = ""
        """How a text file was read."""
        index = self.names[INDEX]
        kinds = {kind: kind.casefold().replace("_", " ") for kind in set(feature_types)}
        genes = {kind for kind, plain in kinds.items() if plain in _GENE_TYPES}
        # Without such a type, the others are biotypes, or blank.
        genes = genes or {k for k in kinds if not _OTHER_TYPES.fullmatch(kinds[k])}
        types = feature_types or [""] * len(index)
        typed = [i for i, kind in enumerate(types) if kind in genes or not kinds]
        kept = [i for i in typed if _may_be_gene(index[i])]
        others = {*typed} - {*kept} | {i for i, kind in enumerate(types) if kind == ANNOTATION}
        self.annotations: Sequence[str] = [index[i] for i in sorted(others)]
        """The rows and columns of numbers whose names show that they are not expression."""
        self.other_features = len(index) - len(kept)
        self._kept = np.array(kept) if self.other_features else None
        if self.other_features:
            self.names = {key: [values[i] for i in kept] for key, values in self.names.items()}
        if not cells or not kept:
            lacking = "Gene Expression features" if cells else "cells"
            raise InputError(f"{label} holds no {lacking}. Leave it out of data.path.")
        if 2 * sum(bool(BARCODE.search(name)) for name in index[:100]) > len(index[:100]):
            raise InputError(
                f"{label} is transposed: its genes are barcodes, such as {index[0][:40]!r}. "
                "Save it the other way round, or for a table correct data.genes_in."
            )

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


@lru_cache(1 << 17)  # Each piece opens its file again.
def _may_be_gene(name: str) -> bool:
    return not _NOT_A_GENE.fullmatch(name)


def are_row_numbers(names: Sequence[str]) -> bool:
    first = int(names[:1] == ["1"])
    return all(name == str(number) for number, name in enumerate(names, first))


def _completed(names: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Names take the place of row numbers, and an id that of a missing symbol."""
    columns = {key: list(values) for key, values in names.items()}
    if are_row_numbers(columns[INDEX]):
        usable = [key for key in columns if not are_row_numbers(columns[key])]
        usable.sort(key=lambda key: key.lower() not in {*NAME_COLUMNS, *VAGUE_COLUMNS})
        columns[INDEX] = columns[usable[0]] if usable else columns[INDEX]
    of_ids = [v for key, v in columns.items() if key.lower() in NAME_COLUMNS - SYMBOL_COLUMNS]
    ids = next(filter(all, of_ids), columns[INDEX])
    for key, values in columns.items():
        if (key == INDEX or key.lower() in SYMBOL_COLUMNS) and any(values):
            # One `nan` or `NA` may be the fly's gene.
            missing = {
                "",
                *(word for word in _NO_SYMBOL.intersection(values) if values.count(word) > 1),
            }
            columns[key] = [
                its if name in missing else name for name, its in zip(values, ids, strict=True)
            ]
    return columns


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
