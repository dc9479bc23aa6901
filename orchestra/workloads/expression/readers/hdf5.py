"""`.h5ad` files and 10x's `.h5` files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from scipy.sparse import csr_array, vstack

from orchestra import InputError, InputFile, check_hdf5
from orchestra.workloads.expression.genes import examples
from orchestra.workloads.expression.readers import spill
from orchestra.workloads.expression.readers.frame import Frame, text, texts
from orchestra.workloads.expression.readers.matrix import (
    CHUNK_ENTRIES,
    ENSEMBL,
    INDEX,
    NAME_COLUMNS,
    VAGUE_COLUMNS,
    Array,
    Matrix,
    Store,
    are_row_numbers,
    sample_ranges,
    tidy,
)
from orchestra.workloads.expression.settings import ExpressionData

MAX_FEATURES = 10_000_000
"""Of all kinds: a multiome file has its peaks beside its genes."""
_TYPE_COLUMNS = ("feature_types", "feature_type", "modality")


@contextmanager
def open_hdf5(
    file: InputFile, settings: ExpressionData, spiller: spill.Spill | None, surveyed: bool = False
) -> Iterator[Matrix]:
    """With no `spiller`, a matrix stored by gene gives its names but not its values.

    A `surveyed` file has been opened before, and is not checked again.
    """
    with _damage(file), file.open() as stream, h5py.File(stream, "r") as root:
        if not surveyed:
            check_hdf5(file, root)
        if "obs" in root and "var" in root:
            yield AnnDataMatrix(file, root, settings, spiller)
        else:
            yield TenxMatrix(file, root, settings.genome)


@contextmanager
def _damage(file: InputFile) -> Iterator[None]:
    try:
        yield
    except (OSError, LookupError, ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InputError(
            f"{file} is damaged, or is no .h5ad or 10x .h5 file ({error}). Copy or save it again."
        ) from None


class DenseRows:
    def __init__(self, node: Any) -> None:
        self._node = node

    def sizes(self, start: int, stop: int) -> Array:
        return np.full(stop - start, self._node.shape[1])

    def read(self, start: int, stop: int) -> csr_array:
        return csr_array(self._node[start:stop].astype(np.float64))


class SparseRows:
    """A group of `data`, `indices` and `indptr`. A row is what `indptr` runs over."""

    def __init__(self, node: Any, shape: tuple[int, int]) -> None:
        self._data, self._indices, self._indptr = node["data"], node["indices"], node["indptr"]
        self._shape = shape
        if len(self._indptr) != shape[0] + 1 or len(self._data) != len(self._indices):
            raise ValueError(f"the arrays in {node.name} do not fit its shape")

    def sizes(self, start: int, stop: int) -> Array:
        return np.diff(self._offsets(start, stop))

    def read(self, start: int, stop: int) -> csr_array:
        offsets = self._offsets(start, stop)
        indices, data = self._entries(offsets[0], offsets[-1])
        offsets = (offsets - offsets[0]).astype(np.int32)
        return csr_array((data, indices, offsets), shape=(stop - start, self._shape[1]))

    def transposed(self) -> Iterator[spill.Triples]:
        """Every entry, where the rows are genes."""
        offsets = self._offsets(0, self._shape[0])
        for start in range(offsets[0], offsets[-1], CHUNK_ENTRIES):
            stop = min(start + CHUNK_ENTRIES, offsets[-1])
            cells, values = self._entries(start, stop)
            genes = np.repeat(np.arange(self._shape[0]), np.diff(offsets.clip(start, stop)))
            yield cells, genes, values

    def _offsets(self, start: int, stop: int) -> Array:
        offsets: Array = self._indptr[start : stop + 1].astype(np.int64)
        if offsets[0] < 0 or offsets[-1] > len(self._data) or (np.diff(offsets) < 0).any():
            raise ValueError(f"{self._indptr.name} falls or passes the end, after entry {start:,}")
        return offsets

    def _entries(self, start: int, stop: int) -> tuple[Array, Array]:
        indices = self._indices[start:stop]
        if len(indices) and not 0 <= indices.min() <= indices.max() < self._shape[1]:
            raise ValueError(f"{self._indices.name} points outside the matrix")
        return indices.astype(np.int32, copy=False), self._data[start:stop].astype(np.float64)


class AnnDataMatrix(Matrix):
    def __init__(
        self, file: InputFile, root: Any, settings: ExpressionData, spiller: spill.Spill | None
    ) -> None:
        self._layers = _layers(root)
        self._layer = layer = settings.layer.removeprefix("layers/")
        if layer not in self._layers:
            raise InputError(
                f"{file} has no matrix {layer!r}. "
                + (
                    f"Set data.layer to one of: {', '.join(self._layers)}."
                    if self._layers
                    else "It has no other either; leave it out of data.path."
                )
            )
        node = self._layers[layer]
        self._obs = Frame(root["obs"])
        var = Frame(root["var"] if layer != "raw" else root.get("raw/var") or root["raw.var"])
        cells, genes = _shape(node)
        if (cells, genes) != (len(self._obs), len(var)):
            raise ValueError(f"{node.name} is {cells:,} × {genes:,}, unlike obs and var")
        _limit_features(file, genes)
        names, types = gene_columns(var.read(var.index), var.columns, var.read, settings.gene_key)
        self.by_gene = _by_gene(node)
        store = _store(node)
        if isinstance(store, SparseRows) and self.by_gene and spiller:
            triples = store.transposed

            def write(folder: Any) -> None:
                spill.write_values(folder, _guarded(file, triples()))

            store = spill.Buckets(spiller(spill.spill_key(file, layer), write), genes)
        if any(len(column) != genes for column in (*names.values(), types or names[INDEX])):
            raise ValueError("the columns of var differ in length")
        if cells and all(map(ENSEMBL.fullmatch, self.barcodes(0, min(cells, 20)))):
            raise InputError(f"{file} is transposed: its cells are genes. Save its .T instead.")
        super().__init__(f"{file} ({layer})", store, cells, names, types)

    def barcodes(self, start: int, stop: int) -> list[str]:
        return self._obs.read(self._obs.index, start, stop)

    def obs_columns(self) -> list[str]:
        return list(self._obs.columns)

    def obs(self, column: str, start: int, stop: int) -> list[str]:
        return self._obs.read(column, start, stop)

    def alternatives(self) -> Iterator[tuple[str, csr_array]]:
        for name, node in self._layers.items():
            if name != self._layer:
                yield name, tidy(_sample(node))


def gene_columns(
    index: list[str], columns: Sequence[str], read: Callable[[str], list[str]], gene_key: str
) -> tuple[dict[str, list[str]], list[str]]:
    """Of an AnnData's `var`: the columns that may name the genes, and the features' types."""
    known = {*NAME_COLUMNS, *(VAGUE_COLUMNS if are_row_numbers(index) else ())}
    names = {name: read(name) for name in columns if name.lower() in known or name == gene_key}
    types = next((read(name) for name in _TYPE_COLUMNS if name in columns), [])
    return {INDEX: index} | names, types


def _limit_features(file: InputFile, count: int) -> None:
    if count > MAX_FEATURES:
        raise InputError(
            f"{file} has {count:,} features, and the limit is {MAX_FEATURES:,}. "
            "Save the genes alone, with a cell in each row."
        )


def _guarded(file: InputFile, triples: Iterator[spill.Triples]) -> Iterator[spill.Triples]:
    """Keeps a fault in reading from being taken for one of the scratch disk."""
    with _damage(file):
        yield from triples


def _layers(root: Any) -> dict[str, Any]:
    nodes = {"X": root.get("X"), **root.get("layers", {})}
    nodes["raw"] = root.get("raw/X") or root.get("raw.X") or nodes.get("raw")
    return {name: node for name, node in nodes.items() if node and len(_shape(node)) == 2}


def _shape(node: Any) -> tuple[int, ...]:
    if isinstance(node, h5py.Dataset):
        return tuple(node.shape or ())
    return tuple(map(int, node.attrs.get("shape", node.attrs.get("h5sparse_shape", ()))))


def _by_gene(node: Any) -> bool:
    kind = node.attrs.get("encoding-type", node.attrs.get("h5sparse_format", ""))
    return text(kind).startswith("csc")


def _store(node: Any) -> Store:
    if isinstance(node, h5py.Dataset):
        return DenseRows(node)
    cells, genes = _shape(node)
    return SparseRows(node, (genes, cells) if _by_gene(node) else (cells, genes))


def _sample(node: Any) -> csr_array:
    store, ranges = _store(node), sample_ranges(_shape(node)[0])
    if not (isinstance(store, SparseRows) and _by_gene(node)):
        return vstack([store.read(*cells) for cells in ranges], "csr")
    wanted = np.concatenate([np.arange(*cells) for cells in ranges])
    sample = csr_array((len(wanted), _shape(node)[1]))
    for cells, genes, values in store.transposed():
        taken = np.isin(cells, wanted)
        places = np.searchsorted(wanted, cells[taken]), genes[taken]
        sample += csr_array((values[taken], places), shape=sample.shape)
    return sample


class TenxMatrix(Matrix):
    def __init__(self, file: InputFile, root: Any, genome: str | None) -> None:
        if "matrix/features" in root:
            node = root["matrix"]
            features = node["features"]
            _limit_features(file, len(features["id"]))
            ids, symbols, types = (
                texts(features[key][:]) for key in ("id", "name", "feature_type")
            )
            genomes = texts(features["genome"][:]) if "genome" in features else []
            if genome and len(choices := sorted(set(genomes) - {""})) > 1:
                _choose_genome(file, choices, genome)
                types = [
                    kind if genome == its else "custom"
                    for kind, its in zip(types, genomes, strict=True)
                ]
        else:
            groups = [name for name in root if f"{name}/gene_names" in root]
            if not groups:
                raise ValueError(f"it holds {examples(list(root)) or 'nothing'}")
            node = root[groups[0] if len(groups) == 1 else _choose_genome(file, groups, genome)]
            _limit_features(file, len(node["genes"]))
            ids, symbols, types = texts(node["genes"][:]), texts(node["gene_names"][:]), []
        genes, cells = map(int, node["shape"][:])
        self._barcodes = node["barcodes"]
        if {len(ids), len(symbols), len(types or ids)} != {genes} or len(self._barcodes) != cells:
            raise ValueError(f"{node.name} is {genes:,} × {cells:,}, unlike its names")
        names = {INDEX: symbols, "gene_ids": ids}
        super().__init__(str(file), SparseRows(node, (cells, genes)), cells, names, types)

    def barcodes(self, start: int, stop: int) -> list[str]:
        return texts(self._barcodes[start:stop])


def _choose_genome(file: InputFile, genomes: list[str], genome: str | None) -> str:
    if genome is None or genome not in genomes:
        raise InputError(
            f"{file} holds several genomes. Set data.genome to one of: {', '.join(genomes)}."
        )
    return genome
