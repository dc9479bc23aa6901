"""Ranges of an h5ad file's `obs` and `var`, as text, in every encoding that anndata has had.

anndata's own reader loads a frame whole, so each task's memory would grow with the file.
"""

from typing import Any

import h5py
import numpy as np

from orchestra.workloads.expression.readers.matrix import Array


class Frame:
    def __init__(self, node: Any) -> None:
        self._node = node
        self._compound = isinstance(node, h5py.Dataset)
        if self._compound:
            self.index, *self.columns = node.dtype.names
        else:
            self.index = text(node.attrs.get("_index", "_index"))
            self.columns = [name for name in node if name not in ("_index", "__categories")]

    def __len__(self) -> int:
        node = self._node if self._compound else self._node[self.index]
        if isinstance(node, h5py.Group):
            node = node["codes" if "codes" in node else "values"]
        return len(node)

    def read(self, column: str, start: int = 0, stop: int | None = None) -> list[str]:
        """A missing value is empty."""
        part = slice(start, stop)
        if self._compound:
            values = self._node.fields(column)[part]
            categories = self._node.file.get(f"uns/{column}_categories")
        elif "codes" in _members(node := self._node[column]):
            values, categories = node["codes"][part], node["categories"]
        elif categories := self._node.get(f"__categories/{column}"):
            values = node[part]
        else:
            return _plain(node, part)
        if categories is None or values.dtype.kind not in "iu":
            return texts(values)
        names = _plain(categories, slice(int(values.max(initial=0)) + 1))
        return [names[code] if code >= 0 else "" for code in values.tolist()]


def _members(node: Any) -> list[str]:
    return list(node) if isinstance(node, h5py.Group) else []


def _plain(node: Any, part: slice) -> list[str]:
    if not _members(node):
        return texts(node[part])
    pairs = zip(texts(node["values"][part]), node["mask"][part], strict=True)
    return ["" if missing else value for value, missing in pairs]


def text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def texts(values: Array) -> list[str]:
    if values.dtype.kind == "f":
        # Donor 7 is the same donor in a file where a gap turned the column into floats.
        return ["" if np.isnan(value) else str(value).removesuffix(".0") for value in values]
    return list(map(text, values.tolist()))
