"""CSV and TSV tables in either orientation, as spreadsheets, pandas and R save them."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from orchestra import InputError, InputFile
from orchestra.workloads.expression.genes import ENSEMBL, examples
from orchestra.workloads.expression.readers import spill
from orchestra.workloads.expression.readers.marks import Marks
from orchestra.workloads.expression.readers.matrix import CHUNK_ENTRIES, INDEX, Array
from orchestra.workloads.expression.readers.records import Record, is_counter, records
from orchestra.workloads.expression.settings import ExpressionData

_HEAD_ROWS = 24
_BARCODE = re.compile(r"[ACGT]{8}", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,' \xa0\u202f]*\d[.,]?([eE][-+]?\d+)?")
_MISSING = {"", "na", "nan", "n/a", "#n/a", "null"}
_TOTALS = {"total", "totals", "grand total", "sum"}
# What scanpy, Seurat and featureCounts write beside the counts. None is a gene's symbol.
_ANNOTATION = re.compile(
    r"(log1p_)?(total_counts|n_counts|n_genes|n_cells|mean_counts)(_\w+)?|pct_(counts|dropout)_\w+"
    r"|n(count|feature)_\w+|n_?(umis?|genes?)|percent[._]\w+|(s|g2m|doublet)[._]score"
    r"|(seurat_)?clusters?([._]id)?|(leiden|louvain)([._].+)?|\w+_snn_res\..+|orig\.ident"
    r"|batch|sample|donor|size_?factors?|(x_)?(umap|tsne)[._-]?\d|pc_\d+"
    r"|chr|chrom|chromosome|start|end|strand|width|(gene_|effective_)?length|entrez(_?gene)?_?id",
    re.IGNORECASE,
)


def spill_table(
    file: InputFile, settings: ExpressionData, vocabulary: Collection[str], folder: Path
) -> None:
    table = _Table(file, {settings.gene_key, settings.split_by, *settings.obs})
    genes_in = settings.genes_in
    if genes_in == "auto":
        genes_in = _orientation(table, set(vocabulary))
    labels: list[list[str]] = []

    def triples() -> Iterator[spill.Triples]:
        rows = table.rows()
        while batch := list(islice(rows, max(1, CHUNK_ENTRIES // len(table.columns)))):
            values = np.stack([table.numbers(*record) for record in batch])
            down, across = values.nonzero()
            places = (down + len(labels), across)
            labels.extend(table.labels(fields) for _, fields in batch)
            cells, genes = places[::-1] if genes_in == "rows" else places
            yield cells, genes, values[down, across]

    spill.write_values(folder, triples())
    table.marks.check()
    for name in chain(table.columns, (row[0] for row in labels)):
        if name.lower() in _TOTALS:
            raise InputError(f"{file} has a row or column called {name!r}. Remove the totals.")
    if genes_in == "rows":
        columns = map(list, zip(*labels, strict=True))
        names = dict(zip([INDEX, *table.label_names], columns, strict=True))
        spill.write_cells(folder, (), ([name] for name in table.columns))
    else:
        names = {INDEX: table.columns}
        spill.write_cells(folder, table.label_names, labels)
    spill.write_genes(folder, names, annotations=list(table.annotations))


class _Table:
    """A header, then rows that each have a name, perhaps more text, and numbers."""

    def __init__(self, file: InputFile, named: Collection[str]) -> None:
        self.file = file
        head = list(islice(self._records(), _HEAD_ROWS))
        # Titles and comments fill few fields; the header fills about as many as a row.
        filled = [sum(map(bool, fields)) for _, fields in head]
        usual = sorted(filled)[len(filled) * 3 // 4] if head else 0
        top = next((i for i, count in enumerate(filled) if count >= max(usual - 1, 1)), 0)
        if usual < 2 or top + 1 >= len(head):
            raise self._not_a_table()
        self._skip, header, body = top + 1, head[top][1], [row for _, row in head[top + 1 :]]
        if _extent(body[0]) == _extent(header) + 1 and header[0]:
            header = ["", *header]  # R's write.table leaves out the corner.
        self._header = header = header[: _extent(header)]
        body = [row + [""] * (len(header) - len(row)) for row in body]
        used = [i for i, name in enumerate(header) if name or any(row[i] for row in body)]
        self._unused = sorted(set(range(len(header))) - set(used))
        text = [i for i in used[1:] if header[i] in named or _is_text(row[i] for row in body)]
        known = [i for i in used if i not in text and _ANNOTATION.fullmatch(header[i])]
        first, leading = used[0], [row[used[0]] for row in body]
        if is_counter(leading):
            used, first = used[1:], next((i for i in text if header[i] not in named), first)
        elif header[first] and (
            _is_measured(leading) or (first in known and text and not _is_text(leading))
        ):
            if not text:
                raise self._not_a_table()
            first = text[0]
        known = [i for i in known if i in used and i != first]
        self.annotations = dict.fromkeys(header[i] for i in known)
        """Columns of numbers that are labels, and the rows of that kind left out so far."""
        text = [i for i in text + known if i != first]
        self._labels = [first, *text]
        self.label_names = [header[i] or f"column {i + 1}" for i in text]
        self._numeric = sorted(set(used) - set(self._labels))
        self.columns = [header[i] for i in self._numeric]
        """The names of the columns of numbers."""
        repeats = len(set(self.columns)) < len(self.columns)
        if not self.columns or (repeats and all(map(_NUMBER.fullmatch, self.columns))):
            raise self._not_a_table()
        self.marks = Marks()

    def rows(self) -> Iterator[Record]:
        width = len(self._header)
        for number, fields in islice(self._records(), self._skip, None):
            if len(fields) < width or any(fields[width:]) or any(fields[i] for i in self._unused):
                raise InputError(
                    f"{self.file}, line {number}: its {_extent(fields):,} fields do not match "
                    f"the header's {width:,}. Correct or remove that line."
                )
            if _ANNOTATION.fullmatch(name := fields[self._labels[0]]):
                self.annotations[name] = None
            else:
                yield number, fields

    def labels(self, fields: list[str]) -> list[str]:
        return [fields[i] for i in self._labels]

    def numbers(self, number: int, fields: list[str]) -> Array:
        texts = [fields[i] for i in self._numeric]
        self.marks.see(texts, lambda index: self._place(number, fields, self._numeric[index]))
        try:
            return np.array(texts, np.float64)
        except ValueError:
            return np.array([self._number(number, fields, i) for i in self._numeric])

    def _number(self, number: int, fields: list[str], column: int) -> float:
        text = fields[column]
        try:
            return float(text.replace(",", "."))
        except ValueError:
            remedy = "Write 0 if nothing was counted" if text.lower() in _MISSING else "Correct it"
            raise InputError(
                f"{self._place(number, fields, column)} is not a plain number. "
                f"{remedy}, or remove its row or column."
            ) from None

    def _place(self, number: int, fields: list[str], column: int) -> str:
        row, name = fields[self._labels[0]], self._header[column]
        return f"{self.file}, line {number} ({row}), column {name}: {fields[column][:40]!r}"

    def _records(self) -> Iterator[Record]:
        for number, fields in records(self.file):
            if not fields[0].startswith("#") or not _is_comment(fields):
                yield number, fields

    def _not_a_table(self) -> InputError:
        return InputError(
            f"{self.file} is not an expression table, which has a header of names and then rows "
            "of a name and numbers. If it is a part of a 10x folder, give the folder; if it is "
            "no matrix, leave it out of data.path, for example with a glob."
        )


def _is_comment(fields: list[str]) -> bool:
    """A header may begin with # too, but has no space after it and several fields."""
    return fields[0][1:2] in ("", " ", "#") or sum(map(bool, fields)) == 1


def _extent(fields: list[str]) -> int:
    """The number of fields, less empty last ones."""
    return next((i + 1 for i in reversed(range(len(fields))) if fields[i]), 0)


def _is_measured(column: list[str]) -> bool:
    """Whether these are numbers that cannot be ids: ids are whole, not 0, and mostly differ."""
    if not all(map(_NUMBER.fullmatch, column)):
        return False
    return len(set(column)) < 0.8 * len(column) or not all(
        field.isdecimal() and field != "0" for field in column
    )


def _is_text(column: Iterable[str]) -> bool:
    present = (field for field in column if field.lower() not in _MISSING)
    first = next(present, "0")
    if _NUMBER.fullmatch(first):
        return False
    rest = [not _NUMBER.fullmatch(field) for field in present]
    return 2 * sum(rest) >= len(rest)


def _orientation(table: _Table, vocabulary: set[str]) -> str:
    count = min(1000, 50 + 10 * CHUNK_ENTRIES // len(table.columns))
    labels = [table.labels(fields) for _, fields in islice(table.rows(), count)]
    down = list(zip(*labels, strict=True))

    def genes(names: Sequence[str]) -> bool:
        known = sum(name in vocabulary or bool(ENSEMBL.fullmatch(name)) for name in names)
        return known > 0.1 * min(len(names), len(vocabulary) or len(names))

    def cells(names: Sequence[str]) -> bool:
        return sum(bool(_BARCODE.search(name)) for name in names) > 0.5 * len(names)

    in_rows = any(map(genes, down)) or cells(table.columns)
    if in_rows != (genes(table.columns) or cells(down[0])):
        return "rows" if in_rows else "columns"
    raise InputError(
        f"Cannot tell which way {table.file} lies: its rows are {examples(down[0])} and its "
        f"columns {examples(table.columns)}. Set data.genes_in=rows or data.genes_in=columns."
    )
