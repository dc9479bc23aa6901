"""CSV and TSV tables in either orientation, or long, with a line for each count."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from orchestra import InputError, InputFile, Table
from orchestra.workloads.expression.genes import examples
from orchestra.workloads.expression.readers import spill
from orchestra.workloads.expression.readers.marks import Marks
from orchestra.workloads.expression.readers.matrix import (
    ANNOTATION,
    BARCODE,
    CHUNK_ENTRIES,
    ENSEMBL,
    INDEX,
    Array,
)
from orchestra.workloads.expression.settings import ExpressionData

MAX_LINE_BYTES = 1 << 28
_HEAD_ROWS = 24
_AXES = {
    "gene": (r"(gene|feature)s?_?(name|symbol)s?|symbol", r"(gene|feature|ensembl)s?(_?id)?"),
    "cell": (r"(cell|barcode|spot)s?(_?(id|name|barcode))?", "variable"),
    "count": (r"(umi_)?counts?|umis?|value|expression",),
}
_ID = re.compile(r"ids?$|entrez|ncbi", re.IGNORECASE)
_LONG_COLUMNS, _LONG_VALUES = 12, 4
_NUMBER = re.compile(r"[-+]?[\d.,' \xa0\u202f]*\d[.,]?([eE][-+]?\d+)?")
_MISSING = {"", "na", "nan", "n/a", "#n/a", "null"}
_WORD = r"[a-z][a-z_. ]{3,}|[xyz]"
_TOTALS = {"total", "totals", "grand total", "sum"}
# What scanpy, Seurat and featureCounts write beside the counts. None is a gene's symbol.
_ANNOTATION = re.compile(
    r"(log1p_)?(total_counts|n_counts|n_genes|n_cells|mean_counts)(_\w+)?|pct_(counts|dropout)_\w+"
    r"|n(count|feature)_\w+|n_?(umis?|genes?)|percent[._]\w+|(s|g2m|doublet)[._]score"
    r"|(seurat_)?clusters?([._]id)?|(leiden|louvain)([._].+)?|\w+_snn_res\..+|orig\.ident"
    r"|batch|sample|donor|size_?factors?|(x_)?(umap|tsne)[._-]?\d|pc_\d+"
    r"|age|sex|gender|labels?|class|group|target|condition|treatment|tissue|stage|phase|plate"
    r"|(cell|sample|donor|patient|batch|subject)[._ ]?(id|type)|patient|replicate|time(_?point)?"
    r"|lib(rary)?[._ ]?size|(total|mapped)[._ ]?(reads|umis?)|in_tissue|array_(row|col)"
    r"|bmi|score|pseudotime|basemean|gc_content|age[_ ]\(?(in.)?(years|months|days)\)?"
    r"|\w+[_ ](age|score|label|cluster|batch)|unnamed: [\d.]+|index"
    r"|chr|chrom|chromosome|start|end|strand|width|(gene_|effective_)?length|entrez(_?gene)?_?id",
    re.IGNORECASE,
)


def spill_table(
    file: InputFile, settings: ExpressionData, vocabulary: Collection[str], folder: Path
) -> None:
    table = _Table(file, {settings.gene_key, settings.split_by, *settings.obs})
    if table.is_long:
        _spill_long(table, folder)
        return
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
    is_narrow = len(table.columns) <= (_LONG_VALUES if table.label_names else 1)
    if is_narrow and 2 * len({row[0] for row in labels}) <= len(labels):
        raise _unheaded_long(file)
    if genes_in == "rows":
        columns = map(list, zip(*labels, strict=True))
        names = dict(zip([INDEX, *table.label_names], columns, strict=True))
        spill.write_cells(folder, (), ([name] for name in table.columns))
    else:
        names = {INDEX: table.columns}
        spill.write_cells(folder, table.label_names, labels)
    layout = table.describe(f"genes in {genes_in}")
    spill.write_genes(
        folder, names, _kinds(names[INDEX], vocabulary), list(table.annotations), layout
    )


def _unheaded_long(file: InputFile) -> InputError:
    return InputError(
        f"{file} looks like a long table, with a line for each count. "
        "Head its columns gene, cell and count."
    )


def _kinds(names: list[str], vocabulary: Collection[str]) -> list[str]:
    """Among genes that begin with a capital, a lower-case word is an annotation."""
    words = {name for name in names if re.fullmatch(_WORD, name)} - {*vocabulary}
    lower = sum(name[:1].islower() for name in names) - len(words)
    apart = 20 * lower <= len(names) > 2 * len(words)
    return [ANNOTATION if apart and name in words else "" for name in names]


def _spill_long(table: "_Table", folder: Path) -> None:
    genes: dict[str, int] = {}
    cells: dict[str, int] = {}
    described: dict[str, list[str]] = {}

    def triples() -> Iterator[spill.Triples]:
        rows = table.rows()
        while batch := list(islice(rows, CHUNK_ENTRIES // 16)):
            places = []
            for gene, *about in (table.labels(fields) for _, fields in batch):
                if not (gene and about[0]) or {gene.lower(), about[0].lower()} & _TOTALS:
                    raise InputError(
                        f"{table.file} has a count for the gene {gene!r} and the cell "
                        f"{about[0]!r}. Name both, and remove any totals."
                    )
                described.setdefault(about[0], about)
                places.append(
                    (cells.setdefault(about[0], len(cells)), genes.setdefault(gene, len(genes)))
                )
            down, across = np.array(places).T
            yield down, across, np.concatenate([table.numbers(*record) for record in batch])

    spill.write_values(folder, triples())
    table.marks.check()
    spill.write_cells(folder, table.label_names[1:], described.values())
    layout = table.describe("a line for each count")
    spill.write_genes(folder, {INDEX: list(genes)}, (), list(table.annotations), layout)


def has_numbers(fields: list[str]) -> bool:
    return any(map(_NUMBER.fullmatch, islice(fields, 1, 40)))


class _Table:
    """A header, then rows that each have a name, perhaps more text, and numbers."""

    def __init__(self, file: InputFile, named: Collection[str]) -> None:
        self.file, self.marks = file, Marks()
        self._table = table = Table(
            file, _AXES, is_row=has_numbers, headed=True, max_bytes=MAX_LINE_BYTES
        )
        self._header = header = table.header
        body = [row + [""] * (len(header) - len(row)) for _, row in islice(table, _HEAD_ROWS)]
        used = [i for i, name in enumerate(header) if name or any(row[i] for row in body)]
        if len(used) < 2 or not body:
            raise self._not_a_table()
        self._unused = sorted(set(range(len(header))) - set(used))
        self.annotations: dict[str, None] = {}
        """Columns of numbers that are labels, and the rows of that kind left out so far."""
        self.axes = dict(table.columns)
        rest = set(used) - table.numbering - set(self.axes.values())
        if self.axes.keys() == {"gene", "cell"} and len(rest) == 1:
            self.axes["count"] = rest.pop()
        self.is_long = len(self.axes) == len(_AXES) and len(header) <= _LONG_COLUMNS
        if self.is_long:
            kept = [i for i in used if header[i] in named and i not in self.axes.values()]
            self._labels = [self.axes["gene"], self.axes["cell"], *kept]
            self._numeric = [self.axes["count"]]
        else:
            self._labels = self._label_columns(used, body, named)
            self._numeric = sorted(set(used) - table.numbering - set(self._labels))
        self.label_names = [header[i] or f"column {i + 1}" for i in self._labels[1:]]
        self.columns = [header[i] for i in self._numeric]
        """The names of the columns of numbers."""
        repeats = len(set(self.columns)) < len(self.columns)
        if not self.columns or (repeats and all(map(_NUMBER.fullmatch, self.columns))):
            raise self._not_a_table()

    def _label_columns(
        self, used: list[int], body: list[list[str]], named: Collection[str]
    ) -> list[int]:
        """The one that names the rows comes first."""
        header, first = self._header, used[0]
        headed = [i for name, i in self.axes.items() if name != "count"]
        text = [
            i
            for i in used[1:]
            if header[i] in named or i in headed or _is_text(row[i] for row in body)
        ]
        known = [i for i in used if i not in text and _ANNOTATION.fullmatch(header[i])]
        leading = [row[first] for row in body]
        others_name = (first in known and text) or (headed and not _ID.search(header[first]))
        is_outranked = others_name and not _is_text(leading)
        if self._table.index:
            # Names differ, and are single words; a cell's type and a gene's description are not.
            names = [
                i
                for i in text
                if len({row[i] for row in body if " " not in row[i]}) > 0.8 * len(body)
            ]
            first = next((i for i in sorted(headed) + names if header[i] not in named), first)
        elif first not in headed and header[first] and (_is_measured(leading) or is_outranked):
            if not text:
                raise self._not_a_table()
            first = min(headed or text)
        known = [i for i in known if i != first]
        self.annotations.update(dict.fromkeys(header[i] for i in known))
        return [first, *(i for i in text + known if i != first)]

    def describe(self, note: str) -> str:
        return self._table.describe(self.axes if self.is_long else {"names": self.named_by}, note)

    @property
    def named_by(self) -> int:
        return self._labels[0]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        width = len(self._header)
        for number, fields in self._table:
            if len(fields) < width or any(fields[width:]) or any(fields[i] for i in self._unused):
                raise InputError(
                    f"{self.file}, line {number}: its {len(fields):,} fields do not match "
                    f"the header's {width:,}. Correct or remove that line."
                )
            if _ANNOTATION.fullmatch(name := fields[self.named_by]):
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

    def _not_a_table(self) -> InputError:
        return InputError(
            f"{self.file} is not an expression table, which has a header of names and then rows "
            "of a name and numbers. If it is a part of a 10x folder, give the folder; if it is "
            "no matrix, leave it out of data.path, for example with a glob."
        )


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
        return sum(bool(BARCODE.search(name)) for name in names) > 0.5 * len(names)

    in_rows = any(map(genes, down)) or cells(table.columns)
    if in_rows != (genes(table.columns) or cells(down[0])):
        return "rows" if in_rows else "columns"
    for axis, way in ("gene", "rows"), ("cell", "columns"):
        if table.axes.get(axis) == table.named_by and not in_rows:
            return way
    if len(table.columns) == 1 and len(down) > 1:
        raise _unheaded_long(table.file)
    raise InputError(
        f"Cannot tell which way {table.file} lies: its rows are {examples(down[0])} and its "
        f"columns {examples(table.columns)}. Set data.genes_in=rows or data.genes_in=columns."
    )
