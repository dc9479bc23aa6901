"""Embeddings or predictions in a new `.h5ad` file, written a few thousand cells at a time."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa

from orchestra import InputFile
from orchestra.workloads.expression.readers.files import is_hdf5
from orchestra.workloads.expression.readers.frame import texts

EMBEDDING, REASON = "X_orchestra", "orchestra_reason"
_CHUNK_CELLS = 1024


def write_h5ad(inputs: Sequence[InputFile], path: Path, tables: Iterable[pa.Table]) -> None:
    """One `.h5ad` input is copied with all that it holds. Any other gives a file with no matrix."""
    copied = len(inputs) == 1 and _can_extend(inputs[0])
    if copied:
        shutil.copyfile(inputs[0].local(), path)
    with h5py.File(path, "r+" if copied else "w", locking=False) as root:
        if not copied:
            _start(root)
        if "obsm" not in root:
            _mark(root.create_group("obsm"), "dict", "0.1.0")
        obs, obsm = root["obs"], root["obsm"]
        added: dict[str, Any] = {}
        for number, table in enumerate(tables):
            added = {} if copied else _described_cells(table)
            added[REASON] = table["reason"].fill_null("").to_numpy()
            added |= _predictions(table)
            vectors = {EMBEDDING: _vectors(table)} if "embedding" in table.column_names else {}
            for group, columns in (obs, added), (obsm, vectors):
                for name, values in columns.items():
                    if not number:
                        group.pop(name, None)
                    _append(group, name, values)
        order = [*texts(np.atleast_1d(obs.attrs["column-order"])), *added]
        names = [name for name in dict.fromkeys(order) if name != "_index"]
        obs.attrs.create("column-order", names, dtype=h5py.string_dtype())


def _can_extend(file: InputFile) -> bool:
    """Before anndata 0.7, `obs` and `obsm` were tables of a fixed width."""
    if not is_hdf5(file):
        return False
    with h5py.File(file.local(), "r", locking=False) as root:
        groups = [root.get("obs"), root.get("obsm", root)]
        modern = all(isinstance(group, h5py.Group) for group in groups)
        return modern and "column-order" in root["obs"].attrs


def _start(root: Any) -> None:
    _mark(root, "anndata", "0.1.0")
    for name in ("obs", "var"):
        frame = _mark(root.create_group(name), "dataframe", "0.2.0")
        frame.attrs["_index"] = "_index"
        frame.attrs.create("column-order", [], dtype=h5py.string_dtype())
    _append(root["var"], "_index", np.empty(0, object))


def _described_cells(table: pa.Table) -> dict[str, Any]:
    kept = [name for name in table.column_names if name.startswith("obs.")]
    names = {"_index": "name", "file": "file"}
    taken = {*names, REASON, *kept}
    for column in kept:
        short = column.removeprefix("obs.")
        names[column if short in taken else short] = column
    return {name: table[column].to_numpy() for name, column in names.items()}


def _predictions(table: pa.Table) -> dict[str, Any]:
    """HDF5 takes a slash for a folder. A cell that has none gets NaN, or no text."""
    own = [name for name in table.column_names if name.startswith(("prediction", "probability."))]
    texts = {name: table[name].fill_null("") for name in own if table[name].type == pa.string()}
    return {name.replace("/", "|"): texts.get(name, table[name]).to_numpy() for name in own}


def _vectors(table: pa.Table) -> Any:
    """NaN for a cell that has none."""
    width, embedding = int(table.schema.metadata[b"orchestra.width"]), table["embedding"]
    vectors = np.full((len(table), width), np.nan, np.float32)
    values = embedding.combine_chunks().flatten().to_numpy()
    vectors[embedding.is_valid().to_numpy()] = values.reshape(-1, width)
    return vectors


def _append(group: Any, name: str, values: Any) -> None:
    if name not in group:
        is_text, row = values.dtype == object, values.shape[1:]
        kind = h5py.string_dtype() if is_text else values.dtype
        sizes = {"maxshape": (None, *row), "chunks": (_CHUNK_CELLS, *row)}
        created = group.create_dataset(name, (0, *row), kind, **sizes)
        _mark(created, "string-array" if is_text else "array", "0.2.0")
    if len(values):
        group[name].resize(len(group[name]) + len(values), axis=0)
        group[name][-len(values) :] = values


def _mark(node: Any, kind: str, version: str) -> Any:
    node.attrs.update({"encoding-type": kind, "encoding-version": version})
    return node
