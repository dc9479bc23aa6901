"""Rows that are arrays already: in memory, mapped, or in `.npy` and HDF5 files."""

import logging
import math
import mmap
import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestra.contract.columns import numeric_column, single_precision
from orchestra.contract.copies import FEWEST_BYTES, held_out_with_copies, row_hashes
from orchestra.contract.documents import DOCUMENT, KEYS, PAD, by_document
from orchestra.contract.inputs import InputFile, find_files
from orchestra.contract.source import Rows, Skipped, Source, Totals
from orchestra.contract.splits import held_out_by_position
from orchestra.errors import InputError

log = logging.getLogger(__name__)
_PIECE_BYTES = 32 << 20

Arrays = Mapping[str, Any] | str | os.PathLike[str]


class ArraySource(Source):
    """Columns whose first axis is the row.

    `columns` maps names to arrays, tensors, memory maps, `h5py` datasets or paths of `.npy` files.
    It may instead be a data frame, or the path of an `.npz` or HDF5 file, whose top-level arrays
    are the columns. `valid` gives held-out rows in the same way; without it,
    `data.valid_fraction` of the rows are, each with its copies. float64 is stored as float32.
    """

    version = 2

    def __init__(self, columns: Arrays, *, valid: Arrays | None = None) -> None:
        given = {None: columns} if valid is None else {"train": columns, "valid": valid}
        self._tables = {split: _table(arrays) for split, arrays in given.items()}
        first, *others = (
            {name: c.shape[1:] for name, c in table.items() if name not in (DOCUMENT, PAD)}
            for table in self._tables.values()
        )
        if others and others[0] != first:
            raise InputError(
                f"ArraySource's rows are {first}, but those of `valid` are {others[0]}. "
                "Give both the same columns and shapes."
            )

    def __getstate__(self) -> dict[str, Any]:
        # A task gets its own rows in its piece, and no others.
        return {name: value for name, value in vars(self).items() if name != "_tables"}

    def files(self) -> Sequence[InputFile]:
        columns = [column for table in self._tables.values() for column in table.values()]
        return [column.file for column in columns if isinstance(column, _Mapped | _Hdf5)]

    def identity(self) -> object:
        # In the order of `files`, which may share a name.
        tables = [list(table.items()) for table in self._tables.values()]
        return tables, {k: v for k, v in self.__getstate__().items() if k != "workspace"}

    def _first_identity(self) -> object:
        """In the first release, `token_rows` did not tell whose each token is."""
        tables = self._tables.values()
        return [[item for item in t.items() if item[0] not in (DOCUMENT, PAD)] for t in tables], {}

    def pieces(self) -> Iterator[Any]:
        for named, table in self._tables.items():
            rows = next(iter(table.values())).shape[0]
            row_bytes = sum(math.prod(c.shape[1:]) * c.dtype.itemsize for c in table.values())
            size = max(1, _PIECE_BYTES // row_bytes)
            spans = [(start, min(start + size, rows)) for start in range(0, rows, size)]
            parts = [{name: c.part(*span) for name, c in table.items()} for span in spans]
            split: Any = named
            if named is None and rows and (fraction := self.workspace.valid_fraction):
                if DOCUMENT in table:
                    split = _document_fraction(table[DOCUMENT].read(), fraction)
                elif row_bytes >= FEWEST_BYTES:
                    hashes = np.concatenate(self.workspace.map(_hashes, parts))
                    split = held_out_with_copies(hashes, fraction)
            for (start, stop), part in zip(spans, parts, strict=True):
                yield split[start:stop] if isinstance(split, np.ndarray) else split, start, part

    def read(self, piece: Any, metadata: Mapping[str, Any]) -> Iterator[Rows | Skipped | Totals]:
        split, start, parts = piece
        columns = {n: single_precision(numeric_column(n, part.read())) for n, part in parts.items()}
        count = len(next(iter(columns.values())))
        if split is None:
            split = held_out_by_position(start, count, self.workspace.valid_fraction)
        origin = "row" if "row" not in columns else "source_row"
        rows = Rows(columns, split, {origin: np.arange(start, start + count)})
        if isinstance(split, float):
            yield from by_document(replace(rows, split=None), split)
        else:
            yield rows


def _hashes(part: Mapping[str, "_Column"]) -> NDArray[np.uint64]:
    return row_hashes(column.read() for column in part.values())


def _document_fraction(keys: NDArray[Any], fraction: float) -> float | None:
    """Among few documents, one that leaves neither side empty. A lone one is split by position."""
    lowest, highest = int(keys.min()), int(keys.max())
    if lowest == highest:
        log.warning("The input is a single document, so the held-out rows are parts of it.")
        return None
    return min(max(fraction, (lowest + 1) / KEYS), highest / KEYS)


class _Column(ABC):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abstractmethod
    def part(self, start: int, stop: int) -> "_Column":
        """Those rows alone. Rows in a file stay there."""

    @abstractmethod
    def read(self) -> NDArray[Any]: ...


@dataclass
class _InMemory(_Column):
    values: NDArray[Any]

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.values.shape, self.values.dtype

    def part(self, start: int, stop: int) -> _Column:
        return _InMemory(np.asarray(self.values[start:stop]))

    def read(self) -> NDArray[Any]:
        return self.values


@dataclass
class _Mapped(_Column):
    file: InputFile
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    strides: tuple[int, ...]
    writable: NDArray[Any] | None = None
    """Identifies the values, since writing through a map may leave the file's times as they are."""

    def part(self, start: int, stop: int) -> _Column:
        shape, offset = (stop - start, *self.shape[1:]), self.offset + start * self.strides[0]
        return _Mapped(self.file, shape, self.dtype, offset, self.strides)

    def read(self) -> NDArray[Any]:
        try:
            content = np.memmap(self.file.local(), mode="r")
            return np.ndarray(self.shape, self.dtype, content, self.offset, self.strides)
        except OSError as error:
            raise _unreadable(self.file, error) from None
        except (TypeError, ValueError):
            raise InputError(
                f"{self.file} has become shorter since it was mapped. Map it again."
            ) from None


@dataclass
class _Hdf5(_Column):
    file: InputFile
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    name: str
    start: int = 0

    def part(self, start: int, stop: int) -> _Column:
        return _Hdf5(self.file, (stop - start, *self.shape[1:]), self.dtype, self.name, start)

    def read(self) -> NDArray[Any]:
        with _open_hdf5(self.file) as file:
            try:
                return np.asarray(file[self.name][self.start : self.start + self.shape[0]])
            except (OSError, KeyError) as error:
                raise InputError(
                    f"{self.file}: {self.name} cannot be read ({error}). Write the file again."
                ) from None


def _table(arrays: Arrays) -> dict[str, _Column]:
    if isinstance(arrays, str | os.PathLike):
        return _table_in(_one_file(arrays))
    table = {str(name): _column(name, values) for name, values in getattr(arrays, "items", tuple)()}
    if not table:
        raise InputError("ArraySource was given no named columns. Pass {'x': array}.")
    lengths = {name: column.shape[0] for name, column in table.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(
            f"ArraySource's columns differ in length: {lengths}. "
            "Put rows along the first axis of each."
        )
    return table


def _table_in(file: InputFile) -> dict[str, _Column]:
    if file.name.lower().endswith(".npz"):
        try:
            with np.load(file.local()) as archive:
                return _table(archive)
        except (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{file} is not a whole .npz file of numbers ({error}). Save it with numpy.savez."
            ) from None
    with _open_hdf5(file) as content:
        if datasets := {name: item for name, item in content.items() if hasattr(item, "shape")}:
            return _table(datasets)
    raise InputError(f"{file} has no dataset at its top level. Pass the h5py group that has them.")


def _column(name: str, values: Any) -> _Column:
    if isinstance(values, str | os.PathLike):
        file = _one_file(values)
        try:
            values = np.lib.format.open_memmap(file.local(), mode="r")
        except (OSError, ValueError) as error:
            raise InputError(
                f"{file}, for the column '{name}', is not a whole .npy file of numbers ({error}). "
                "Save it with numpy.save; for HDF5, pass the h5py dataset."
            ) from None
    if type(values).__module__.startswith("h5py"):
        if not values.id.valid:
            raise InputError(f"The file of the column '{name}' is closed. Leave it open.")
        numeric_column(name, values[:1] if getattr(values, "shape", None) else None)
        in_other_files = values.is_virtual or values.external
        if values.file.mode == "r" and values.file.driver == "sec2" and not in_other_files:
            return _Hdf5(_one_file(values.file.filename), values.shape, values.dtype, values.name)
    if isinstance(values, np.memmap) and (mapped := _as_mapped(values)):
        numeric_column(name, values[:1])
        return mapped
    return _InMemory(numeric_column(name, values))


def _as_mapped(view: np.memmap[Any, Any]) -> _Mapped | None:
    """Where a view's values lie in its file. A copy-on-write map may differ from its file."""
    root: Any = view
    while isinstance(root.base, np.ndarray):
        root = root.base
    is_map = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
    if not (is_map and view.ndim and root.mode != "c" and os.path.isfile(root.filename or "")):
        return None
    offset = root.offset + view.ctypes.data - root.ctypes.data
    if writable := root.mode != "r":
        root.flush()
    place = _one_file(root.filename), view.shape, view.dtype, offset, view.strides
    return _Mapped(*place, view if writable else None)


def _one_file(path: Any) -> InputFile:
    files = find_files(path, key="the path given to ArraySource")
    if len(files) > 1:
        raise InputError(f"{path} is {len(files)} files. Give ArraySource one, or write a Source.")
    return files[0]


def _open_hdf5(file: InputFile) -> Any:
    import h5py

    try:
        return h5py.File(file.local(), "r")
    except OSError as error:
        if os.path.exists(file.local()):
            raise InputError(
                f"{file} cannot be opened as HDF5 ({error}). "
                "For a .npy file, name its column: ArraySource({'x': path})."
            ) from None
        raise _unreadable(file, error) from None


def _unreadable(file: InputFile, error: OSError) -> InputError:
    return InputError(f"Cannot read {file}: {error.strerror}. Put it where every node sees it.")
