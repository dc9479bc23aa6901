"""The files of `data.genes` and `data.gene_vectors`."""

import logging
from collections.abc import Sequence
from itertools import islice

import numpy as np

from orchestra import InputError, InputFile
from orchestra.workloads.expression.genes import MIN_OVERLAP, NAME_COLUMNS, examples, unversioned
from orchestra.workloads.expression.readers.files import is_hdf5, leading_bytes
from orchestra.workloads.expression.readers.hdf5 import open_hdf5
from orchestra.workloads.expression.readers.matrix import INDEX, Array
from orchestra.workloads.expression.readers.text import is_counter, records
from orchestra.workloads.expression.settings import MAX_GENES, ExpressionData

logger = logging.getLogger(__name__)

_HEADINGS = NAME_COLUMNS | {"", "0", "gene", "genes", "id", "index", "name", "symbols", "v1", "x"}


def read_gene_list(file: InputFile) -> list[str]:
    if is_hdf5(file):
        with open_hdf5(file, ExpressionData(), None) as matrix:
            entries = [(f"gene {i}", name) for i, name in enumerate(matrix.names[INDEX], 1)]
    else:
        entries = _listed(file)
    places: dict[str, str] = {}
    for place, name in entries:
        if (first := places.setdefault(unversioned(name), place)) != place:
            raise InputError(
                f"{file}, {place}: {name!r} repeats {first}. A vocabulary has each gene once; "
                "remove one of them."
            )
    if not 0 < len(places) <= MAX_GENES:
        raise InputError(f"{file} must list 1 to {MAX_GENES:,} genes. Correct data.genes.")
    return list(places)


def _listed(file: InputFile) -> list[tuple[str, str]]:
    """The first column, after any row numbers, without comments or a heading."""
    found = islice(records(file), 2 * MAX_GENES)
    rows = [(number, fields) for number, fields in found if not fields[0].startswith("#")]
    if not rows:
        return []
    top = rows[0][1]
    numbered = len(rows[-1][1]) > 1 and is_counter([fields[0] for _, fields in rows[1:]] or [""])
    numbered = numbered or (len(top) > 1 and is_counter([fields[0] for _, fields in rows]))
    if "_".join(top[0].lower().split()) in _HEADINGS and not (numbered and top[0] == "0"):
        rows = rows[1:]
    names = [(f"line {number}", "".join(fields[numbered:][:1])) for number, fields in rows]
    for place, name in names:
        if not name or len(name.split()) > 1:
            raise InputError(
                f"{file}, {place}: {name[:60]!r} is no gene's name. Keep one gene on each line."
            )
    return names


def read_gene_vectors(file: InputFile, genes: Sequence[str]) -> Array:
    if leading_bytes(file).startswith(b"\x93NUMPY"):
        vectors = _from_array(file, len(genes))
    else:
        vectors = _from_text(file, genes)
    if len(bad := np.flatnonzero(~np.isfinite(vectors).all(1))):
        raise InputError(f"{file}: the vector of {genes[bad[0]]!r} is not finite. Correct it.")
    return vectors


def _from_array(file: InputFile, genes: int) -> Array:
    try:
        vectors = np.load(file.local(), mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{file} is no array of numbers ({error}). Save it again.") from None
    if vectors.ndim != 2 or len(vectors) != genes or vectors.dtype.kind not in "fiu":
        raise InputError(
            f"{file} is {vectors.dtype} of shape {vectors.shape}, but needs a row of numbers for "
            f"each of the {genes:,} genes. Give the list that it was made for as data.genes."
        )
    return np.array(vectors, np.float32)


def _from_text(file: InputFile, genes: Sequence[str]) -> Array:
    """Lines of a name and its numbers, perhaps after word2vec's sizes or a header."""
    found: dict[str, Array] = {}
    rows = (row for row in records(file) if not row[1][0].startswith("#"))
    width = 0
    for index, (number, (name, *fields)) in enumerate(rows):
        try:
            vector = np.array([field.replace(",", ".") for field in fields if field], np.float32)
        except ValueError:
            vector = np.empty(0, np.float32)
        if index == 0 and (not name or len(vector) < 2 or is_counter(fields)):
            continue
        width = width or len(vector)
        if len(vector) != width or not width:
            raise InputError(
                f"{file}, line {number}: expected a gene and {width or 'its'} numbers. "
                "Correct that line."
            )
        found.setdefault(unversioned(name), vector)
    missing = [gene for gene in genes if gene not in found]
    if len(missing) > (1 - MIN_OVERLAP) * len(genes):
        raise InputError(
            f"{file} has vectors for only {len(genes) - len(missing):,} of {len(genes):,} genes. "
            f"It has {examples(found) or 'none'}; the vocabulary has {examples(genes)}. "
            "Correct data.gene_vectors."
        )
    if missing:
        logger.warning(
            f"{file} has no vector for {len(missing):,} of {len(genes):,} genes, such as "
            f"{examples(missing)}. They get random ones."
        )
    spread = np.std([found[gene] for gene in genes if gene in found])
    spare = iter(np.random.default_rng(0).normal(0, np.nan_to_num(spread), (len(missing), width)))
    return np.array([found[gene] if gene in found else next(spare) for gene in genes], np.float32)
