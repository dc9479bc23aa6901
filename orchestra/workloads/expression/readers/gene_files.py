"""The files of `data.genes` and `data.gene_vectors`."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np

from orchestra import InputError, InputFile, Table
from orchestra.workloads.expression.genes import examples, unversioned
from orchestra.workloads.expression.readers.files import is_hdf5, leading_bytes
from orchestra.workloads.expression.readers.hdf5 import open_hdf5
from orchestra.workloads.expression.readers.marks import Marks
from orchestra.workloads.expression.readers.matrix import INDEX, Array, are_row_numbers
from orchestra.workloads.expression.readers.table import MAX_LINE_BYTES, has_numbers
from orchestra.workloads.expression.settings import MAX_GENES, ExpressionData

logger = logging.getLogger(__name__)

_HEADINGS = (
    r"([a-z]+_)?(gene_?(id|name|symbol)?|symbol|(ensembl|feature)_?(id|name))s?",
    r"id|index|name|(feature|marker)s?",
)


def read_gene_list(file: InputFile) -> list[str]:
    if is_hdf5(file):
        with open_hdf5(file, ExpressionData(), None) as matrix:
            entries = [(f"gene {i}", name) for i, name in enumerate(matrix.names[INDEX], 1)]
    elif next(file.chunks(), b"").lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        entries = _from_json(file)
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


def _from_json(file: InputFile) -> list[tuple[str, str]]:
    """A list of genes, or each gene's token."""
    try:
        found = json.loads("\n".join(file.lines(max_bytes=MAX_LINE_BYTES)))
        names = (
            sorted(found, key=lambda name: found[name] + 0) if isinstance(found, dict) else found
        )
        return _without_tokens((f"entry {n}", name) for n, name in enumerate(names, 1))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"{file} is no JSON list of genes, nor an object of genes and their numbers ({error}). "
            "Correct it, or save it with one gene on each line."
        ) from None


def _listed(file: InputFile) -> list[tuple[str, str]]:
    table = Table(file, {"gene": _HEADINGS}, max_bytes=MAX_LINE_BYTES)
    rows = list(islice(table, 2 * MAX_GENES))
    for count, (number, (first, *_)) in enumerate(table.titles):
        if first and " " not in first and (count or not _is_word(first)):
            raise InputError(
                f"{file}, line {number}: {first[:60]!r} stands above the heading in line "
                f"{table.header_line}. Move it below, or if it is a title, begin it with #."
            )
    if not table.header and len(rows) == 1 and len(rows[0][1]) > 1:
        raise InputError(f"{file} is a single row. Keep one gene on each line.")
    apart = len(rows) > 2 and rows[1][0] - rows[0][0] > rows[2][0] - rows[1][0]
    if apart and not table.header and _is_word(top := rows[0][1][0]):
        raise InputError(
            f"{file}, line {rows[0][0]}: {top[:60]!r} stands apart like a title. If it is one, "
            "begin it with #; if it is a gene, move it next to the others."
        )
    # AnnData's `var` has its genes' names in an index with no heading.
    unheaded = table.header[:1] == [""] and not table.index
    column = 0 if unheaded else max(table.columns.get("gene", 0), table.index)
    table.report({"genes": column})
    names = [(f"line {number}", "".join(cells[column:][:1])) for number, cells in rows]
    for place, name in names:
        if not name or len(name.split()) > 1:
            raise InputError(
                f"{file}, {place}: {name[:60]!r} is no gene's name. Keep one gene on each line, "
                "and begin any other line with #."
            )
    return _without_tokens(names)


def _without_tokens(entries: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """A model's vocabulary may list such as `<pad>` among its genes."""
    return [(place, name) for place, name in entries if not re.fullmatch(r"<.*>|\[.*\]", name)]


def _is_word(name: str) -> bool:
    return name.isalpha() and not name.isupper()


@np.errstate(over="ignore", invalid="ignore")  # What is not finite is refused below.
def read_gene_vectors(file: InputFile, genes: Sequence[str], most_missing: float = 0.05) -> Array:
    if leading_bytes(file).startswith(b"\x93NUMPY"):
        vectors = _from_array(file, len(genes))
    else:
        vectors = _from_text(file, genes, most_missing)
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


def _from_text(file: InputFile, genes: Sequence[str], most_missing: float) -> Array:
    """Lines of a name and its numbers, perhaps after titles, a header or word2vec's sizes."""
    found: dict[str, Array] = {}
    width, wanted, marks = 0, set(genes), Marks()
    table = Table(
        file, is_row=lambda row: row[0][:1] != "#" and has_numbers(row), max_bytes=MAX_LINE_BYTES
    )
    # A first line with a bad number looks like a header.
    slip = [(table.header_line or 0, table.header)] * bool(wanted.intersection(table.header[:1]))
    for index, (number, (name, *fields)) in enumerate(chain(slip, table)):
        if table.index and fields and not has_numbers(["", fields[0]]):
            name, *fields = fields
        try:
            vector = np.array([field.replace(",", ".") for field in fields if field], np.float32)
        except ValueError:
            vector = np.empty(0, np.float32)
        # A title, or word2vec's sizes, may begin with what is also a gene's name.
        may_be_title = index == 0 and not slip and sum(field[-1:].isdigit() for field in fields) < 2
        may_be_header = not found and (may_be_title or unversioned(name) not in wanted)
        if may_be_header and (not name or len(vector) < 2 or are_row_numbers(fields)):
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
    if len(missing) > most_missing * len(genes) or not found:
        raise InputError(
            f"{file} has vectors for only {len(genes) - len(missing):,} of {len(genes):,} genes. "
            f"It has {examples(found) or 'none'}; the vocabulary has {examples(genes)}. "
            "Correct data.gene_vectors, list the genes that have one in data.genes, or raise "
            "data.max_missing_vectors to give the others random ones."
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
