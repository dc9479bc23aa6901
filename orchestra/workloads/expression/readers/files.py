"""Finding the matrices in a path setting, each with the files that belong to it."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from orchestra import InputError, InputFile, find_files

_TABLES = (".tsv", ".csv", ".txt")
_TEXT = [suffix + packed for suffix in (".mtx", *_TABLES) for packed in ("", ".gz")]
_SUFFIXES = (".h5ad", ".h5", *_TEXT)
_ENDING = re.compile(r"((/matrix)?\.mtx|\.h5ad|\.h5|\.[ct]sv|\.txt)(\.gz)?$", re.IGNORECASE)
_MARKET = re.compile(r"(.*?)(matrix)?\.mtx(\.gz)?", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class MatrixFile:
    file: InputFile
    companions: tuple[InputFile, ...] = ()
    """The genes and the barcodes of a Matrix Market file."""


def find_matrices(path: Any, key: str, other_uses: Collection[str] = ()) -> list[MatrixFile]:
    """The matrices under `path`, less the files whose addresses are in `other_uses`."""
    matrices = [_with_companions(file) for file in find_files(path, _SUFFIXES, key=key)]
    taken = {*other_uses, *(file.uri for matrix in matrices for file in matrix.companions)}
    matrices = [matrix for matrix in matrices if matrix.file.uri not in taken]
    if not matrices:
        raise InputError(f"Every file in {key} already serves another setting. Correct {key}.")
    return _told_apart(matrices)


def bare_name(file: InputFile) -> str:
    """Its name in any format. A Matrix Market folder goes by the folder's."""
    return _ENDING.sub("", file.name)


def _told_apart(matrices: list[MatrixFile]) -> list[MatrixFile]:
    """Files of one name in different folders are named from the folder that holds them all."""
    folders = defaultdict(set)
    for one in matrices:
        folders[bare_name(one.file)].add(one.file.uri.removesuffix(one.file.name))
    roots = {
        name: os.path.commonpath(list(held)) for name, held in folders.items() if len(held) > 1
    }
    return [
        replace(one, file=replace(one.file, name=os.path.relpath(one.file.uri, root)))
        if (root := roots.get(bare_name(one.file)))
        else one
        for one in matrices
    ]


def one_file(path: str, key: str) -> InputFile:
    files = find_files(path, key=key)
    if len(files) > 1:
        raise InputError(f"{path} holds {len(files)} files. Give one of them as {key}.")
    return files[0]


def leading_bytes(file: InputFile) -> bytes:
    try:
        with file.open() as stream:
            return stream.read(8)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from None


def is_hdf5(file: InputFile) -> bool:
    return leading_bytes(file).startswith(b"\x89HDF") or file.uri.lower().endswith((".h5ad", ".h5"))


def _with_companions(file: InputFile) -> MatrixFile:
    if not (match := _MARKET.fullmatch(file.uri)):
        return MatrixFile(file)
    stem = match[1]
    folder = stem[: stem.rfind("/") + 1]
    prefixes = list(dict.fromkeys([stem, f"{stem}_", f"{stem}.", folder]))
    genes = _companion(file, prefixes, ("features", "genes"))
    return MatrixFile(file, (genes, _companion(file, prefixes, ("barcodes",))))


def _companion(matrix: InputFile, prefixes: list[str], names: tuple[str, ...]) -> InputFile:
    for parts in product(prefixes, names, _TABLES, ("", ".gz")):
        with suppress(InputError):
            return find_files("".join(parts))[0]
    wanted = " or ".join(f"{prefixes[0].rpartition('/')[2]}{name}.tsv" for name in names)
    raise InputError(f"{matrix} has no {wanted} beside it. Put that file there, gzipped or not.")
