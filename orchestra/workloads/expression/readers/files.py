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
_RANGER = re.compile(r"(.*/)[^/]*?(filtered|raw)_(feature|gene)_bc_matri(x|ces)(.*)", re.DOTALL)
# What Cell Ranger and Space Ranger write beside the matrix.
_BESIDE_RANGER = re.compile(
    r"(spatial|analysis|deconvolution)/.*|[^/]*(tissue_positions(_list)?|metrics_summary|probe_set"
    r"|molecule_info|spatial_enrichment|feature_reference|raw_probe_bc_matrix)\.(csv|h5)(\.gz)?"
)


@dataclass(frozen=True)
class MatrixFile:
    file: InputFile
    companions: tuple[InputFile, ...] = ()
    """The genes and the barcodes of a Matrix Market file, then any list of the genes' symbols."""


def find_matrices(path: Any, key: str, other_uses: Collection[str] = ()) -> list[MatrixFile]:
    """The matrices under `path`, less the files whose addresses are in `other_uses`."""
    files = _without_extras(find_files(path, _SUFFIXES, key=key))
    matrices = list(map(_with_companions, files))
    taken = {*other_uses, *(file.uri for matrix in matrices for file in matrix.companions)}
    matrices = [matrix for matrix in matrices if matrix.file.uri not in taken]
    if not matrices:
        raise InputError(f"Every file in {key} already serves another setting. Correct {key}.")
    return _told_apart(matrices)


def bare_name(file: InputFile) -> str:
    """Its name in any format. A Matrix Market folder goes by the folder's."""
    return _ENDING.sub("", file.name)


def _without_extras(files: list[InputFile]) -> list[InputFile]:
    """Less the other output of 10x's pipelines. Of Visium's matrices, only the filtered."""
    matches = {file.uri: match for file in files if (match := _RANGER.fullmatch(file.uri))}
    folders, extras, slides = {match[1] for match in matches.values()}, set(), set()
    for file in files:
        for cut in re.finditer("/", file.uri):
            folder, rest = file.uri[: cut.end()], file.uri[cut.end() :]
            if folder in folders and file.uri not in matches and _BESIDE_RANGER.fullmatch(rest):
                extras.add(file.uri)
                slides |= {folder} if rest.startswith("spatial/") else set()
    for uri, match in matches.items():
        folder = f"{uri[: match.start(2)]}filtered_feature_bc_matrix"
        best = f"{folder}.h5" if f"{folder}.h5" in matches else f"{folder}/"
        is_other = match[1] in slides and not uri.startswith(best)
        if is_other and any(other.startswith(best) for other in matches):
            extras.add(uri)
    return [file for file in files if file.uri not in extras]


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
    genes = _companion(file, prefixes, ("features", "genes", "all_genes"))
    companions = [genes, _companion(file, prefixes, ("barcodes", "cell_metadata"))]
    if genes.uri.endswith((".genes.txt", ".genes.txt.gz")):  # kb keeps the symbols apart.
        with suppress(InputError):
            companions.append(_companion(file, [f"{stem}."], ("genes.names",)))
    return MatrixFile(file, tuple(companions))


def _companion(matrix: InputFile, prefixes: list[str], names: tuple[str, ...]) -> InputFile:
    for parts in product(prefixes, names, _TABLES, ("", ".gz")):
        with suppress(InputError):
            return find_files("".join(parts))[0]
    wanted = " or ".join(
        f"{prefixes[0].rpartition('/')[2]}{name}.tsv" for name in names[:2] if "_" not in name
    )
    raise InputError(f"{matrix} has no {wanted} beside it. Put that file there, gzipped or not.")
