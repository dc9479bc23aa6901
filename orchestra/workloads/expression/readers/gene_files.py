"""The files of `data.genes` and `data.gene_vectors`."""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from orchestra import InputError, InputFile
from orchestra.workloads.expression.genes import MIN_OVERLAP, examples, unversioned
from orchestra.workloads.expression.readers.files import is_hdf5, leading_bytes
from orchestra.workloads.expression.readers.hdf5 import open_hdf5
from orchestra.workloads.expression.readers.marks import Marks
from orchestra.workloads.expression.readers.matrix import INDEX, Array
from orchestra.workloads.expression.readers.records import Record, is_counter, records
from orchestra.workloads.expression.settings import MAX_GENES, ExpressionData

logger = logging.getLogger(__name__)

_HEADER_WITHIN = 20
_HEADING = re.compile(
    r"([a-z]+[ ._-])?(gene[ ._-]?(id|name|symbol)?|symbol|(ensembl|feature)[ ._-]?(id|name))s?",
    re.IGNORECASE,
)
# What pandas and R write, and words that head a column only on the first line.
_PLAIN_HEADINGS = {"", "0", "id", "index", "name", "v1", "x"}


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


def _uncommented(file: InputFile) -> Iterator[Record]:
    return ((number, fields) for number, fields in records(file) if not fields[0].startswith("#"))


def _listed(file: InputFile) -> list[tuple[str, str]]:
    rows = list(islice(_uncommented(file), 2 * MAX_GENES))
    if not rows:
        return []
    rows, column = _below_heading(file, rows) or _without_heading(file, rows)
    names = [(f"line {number}", "".join(fields[column:][:1])) for number, fields in rows]
    for place, name in names:
        if not name or len(name.split()) > 1:
            raise InputError(
                f"{file}, {place}: {name[:60]!r} is no gene's name. Keep one gene on each line, "
                "and begin any other line with #."
            )
    return names


def _below_heading(file: InputFile, rows: list[Record]) -> tuple[list[Record], int] | None:
    """The rows below a heading such as `symbol`, which may have titles above it, and its column."""
    headed = [_heading_in(fields) is not None for _, fields in rows[:_HEADER_WITHIN]]
    if not any(headed) or (all(headed) and len(rows) > 1):  # A column may call every row `gene`.
        return None
    index = headed.index(True)
    index += any(headed[index + 1 : index + 2])  # A title such as `Marker genes` reads as one too.
    heading = rows[index][1]
    column = _heading_in(heading) or 0
    for number, (first, *_) in rows[:index]:
        if first and " " not in first and not (number == rows[0][0] and _is_word(first)):
            raise InputError(
                f"{file}, line {number}: {first[:60]!r} stands above the heading in line "
                f"{rows[index][0]}. Move it below, or if it is a title, begin it with #."
            )
    below = [row for row in rows[index + 1 :] if row[1] != heading]  # Files may have been joined.
    width = len(rows[-1][1])
    numbered = width > 1 and is_counter([fields[0] for _, fields in below] or [""])
    if numbered:
        return below, max(1, column + (len(heading) == width - 1))  # R leaves out the corner.
    return below, 0 if heading[0].lower() in _PLAIN_HEADINGS else column


def _heading_in(fields: list[str]) -> int | None:
    return next((place for place, field in enumerate(fields) if _HEADING.fullmatch(field)), None)


def _is_word(name: str) -> bool:
    return name.isalpha() and not name.isupper()


def _without_heading(file: InputFile, rows: list[Record]) -> tuple[list[Record], int]:
    """The rows that hold genes, and the first column after any row numbers."""
    (number, top), rest = rows[0], rows[1:]
    numbered = len(rows[-1][1]) > 1 and is_counter([fields[0] for _, fields in rest] or [""])
    if len(top) > 1 and is_counter([fields[0] for _, fields in rows]):
        return rows, 1
    if top[0].lower() in _PLAIN_HEADINGS:
        return rest, int(numbered)
    if not rest and len(top) > 1:
        raise InputError(f"{file} is a single row. Keep one gene on each line.")
    apart = len(rest) > 1 and rest[0][0] - number > rest[1][0] - rest[0][0]
    if apart and _is_word(top[0]):
        raise InputError(
            f"{file}, line {number}: {top[0][:60]!r} stands apart like a title. If it is one, "
            "begin it with #; if it is a gene, move it next to the others."
        )
    return rows, int(numbered)


@np.errstate(over="ignore", invalid="ignore")  # What is not finite is refused below.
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
    """Lines of a name and its numbers, perhaps after titles, a header or word2vec's sizes."""
    found: dict[str, Array] = {}
    width, wanted, marks = 0, set(genes), Marks()
    for index, (number, (name, *fields)) in enumerate(_uncommented(file)):
        try:
            vector = np.array([field.replace(",", ".") for field in fields if field], np.float32)
        except ValueError:
            vector = np.empty(0, np.float32)
        # A title, or word2vec's sizes, may begin with what is also a gene's name.
        may_be_title = index == 0 and sum(field[-1:].isdigit() for field in fields) < 2
        may_be_header = not found and (may_be_title or unversioned(name) not in wanted)
        if may_be_header and (not name or len(vector) < 2 or is_counter(fields)):
            continue
        width = width or len(vector)
        if len(vector) != width or not width:
            raise InputError(
                f"{file}, line {number}: expected a gene and {width or 'its'} numbers. "
                "Correct that line."
            )
        marks.see(fields, partial(_place, file, number, fields))
        found.setdefault(unversioned(name), vector)
    marks.check()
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


def _place(file: InputFile, number: int, fields: list[str], index: int) -> str:
    return f"{file}, line {number}: {fields[index][:40]!r}"
