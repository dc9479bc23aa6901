"""Matrix Market folders: those of 10x, kb and Parse."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from orchestra import InputError, InputFile, Table
from orchestra.workloads.expression.readers import spill
from orchestra.workloads.expression.readers.files import MatrixFile
from orchestra.workloads.expression.readers.hdf5 import MAX_FEATURES
from orchestra.workloads.expression.readers.matrix import INDEX, Array
from orchestra.workloads.expression.readers.table import MAX_LINE_BYTES

_BATCH_LINES = 1 << 19
_GENE_COLUMNS = {
    "id": (r"(gene|feature|ensembl)_?ids?", "id"),
    "symbol": (r"(gene|feature)_?(short_)?(name|symbol)s?|symbol", r"name|genes?|features?"),
    "type": (r"feature_?types?",),
}
_CELL_COLUMNS = {"barcode": (r"(cell_?)?barcodes?|bc_wells", r"cells?(_?(id|name))?")}
_KINDS = [["matrix", "coordinate", field, "general"] for field in ("integer", "real", "double")]


def spill_market(matrix: MatrixFile, genes_in: str, folder: Path) -> None:
    file, (gene_file, barcode_file, *symbol_files) = matrix.file, matrix.companions
    table = Table(barcode_file, _CELL_COLUMNS, max_bytes=MAX_LINE_BYTES)
    first = table.columns.get("barcode", int(table.index))
    about = {name: n for n, name in enumerate(table.header) if name and n != first}
    rows = (["".join(row[n : n + 1]) for n in (first, *about.values())] for _, row in table)
    cells = spill.write_cells(folder, list(about), rows)
    genes = _write_genes(gene_file, symbol_files, folder, table.describe({"barcodes": first}))
    stream = file.lines()
    number, shape, entries = _header(file, stream)
    if shape not in ((genes, cells), (cells, genes)):
        raise InputError(
            f"{file} is {shape[0]:,} × {shape[1]:,}, but {gene_file} has {genes:,} genes and "
            f"{barcode_file} has {cells:,} barcodes. Check that the three belong together, and "
            "that neither list has a title or a header of unusual names."
        )
    cell_axis = 0 if shape != (genes, cells) or (genes == cells and genes_in == "columns") else 1

    def triples() -> Iterator[spill.Triples]:
        before, found = number, 0
        while batch := list(islice(stream, _BATCH_LINES)):
            table = _parse(batch, shape)
            if table is None:
                raise _bad_line(file, batch, before, shape)
            before, found = before + len(batch), found + len(table)
            places = table[:, :2].astype(np.int64) - 1
            yield places[:, cell_axis], places[:, 1 - cell_axis], table[:, 2]
        if found != entries:
            raise InputError(
                f"{file} has {found:,} entries, but line {number} promises {entries:,}. "
                "It is cut short or was edited; copy it again."
            )

    spill.write_values(folder, triples())


def _write_genes(file: InputFile, symbol_files: list[InputFile], folder: Path, layout: str) -> int:
    table = Table(file, _GENE_COLUMNS, max_bytes=MAX_LINE_BYTES)
    rows = [cells for _, cells in islice(table, MAX_FEATURES + 1)]
    if len(rows) > MAX_FEATURES:
        raise InputError(
            f"{file} has more than {MAX_FEATURES:,} features. Save the genes' matrix alone."
        )
    at = table.columns or dict(zip(_GENE_COLUMNS, range(table.index, 4), strict=False))
    if table.header[:1] == [""] and not table.index:  # AnnData's `var`, with names in its index.
        at = {"id": 0, "symbol": 0} | table.columns

    def column(name: str) -> list[str]:
        # Pasting turns tabs into spaces, and a type has one of its own.
        size = 2 if name == "type" and table.separator == " " else 1
        values = [" ".join(row[at[name] : at[name] + size]) for row in rows if name in at]
        return values if any(values) else []

    ids, symbols, types = map(column, _GENE_COLUMNS)
    used = {name: at[name] for name in at if column(name)}
    for other in symbol_files:
        if len(symbols := [line.strip() for line in other.lines()][: len(rows)]) < len(rows):
            raise InputError(f"{other} has fewer lines than {file}. Copy it again.")
    names = {INDEX: symbols or ids, "gene_ids": ids or symbols}
    spill.write_genes(folder, names, types, layout=f"{table.describe(used)} {layout}")
    return len(rows)


def _header(file: InputFile, stream: Iterator[str]) -> tuple[int, tuple[int, int], int]:
    """The size line's number, the shape, and the count of entries."""
    banner = None
    for number, line in enumerate(stream, 1):
        words = line.lower().split()
        if not words or (banner and words[0].startswith("%")):
            continue
        if banner is None:
            banner = words
            if words[0] != "%%matrixmarket" or words[1:] not in _KINDS:
                raise InputError(
                    f"{file}, line {number}: expected '%%MatrixMarket matrix coordinate integer "
                    f"general' (or real), not {line.strip()[:60]!r}. Save it in that form."
                )
        elif len(words) == 3 and all(word.isdecimal() and len(word) < 19 for word in words):
            return number, (int(words[0]), int(words[1])), int(words[2])
        else:
            raise InputError(
                f"{file}, line {number}: expected the numbers of rows, columns and entries, "
                f"not {line.strip()[:60]!r}. Correct that line."
            )
    raise InputError(f"{file} ends before it gives its size. Copy it again.")


def _parse(batch: list[str], shape: tuple[int, int]) -> Array | None:
    """The lines as rows of three numbers, or None if any is not an entry of the matrix."""
    if all(line.lstrip()[:1] in ("", "%") for line in batch):
        return np.empty((0, 3))
    try:
        table = np.loadtxt(batch, comments="%", ndmin=2)
    except ValueError:
        return None
    places = table[:, :2]
    fits = table.shape[1] == 3 and ((places >= 1) & (places <= shape)).all()
    return table if fits and (places == np.rint(places)).all() else None


def _bad_line(file: InputFile, batch: list[str], before: int, shape: tuple[int, int]) -> InputError:
    while len(batch) > 1:
        half = len(batch) // 2
        if _parse(batch[:half], shape) is None:
            batch = batch[:half]
        else:
            batch, before = batch[half:], before + half
    return InputError(
        f"{file}, line {before + 1}: {batch[0].strip()[:60]!r} is not a row (1 to {shape[0]:,}), "
        f"a column (1 to {shape[1]:,}) and a value. Correct that line, or copy the file again."
    )
