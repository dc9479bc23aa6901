"""Matching each file's genes to one vocabulary."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from orchestra import InputError
from orchestra.workloads.expression.readers.matrix import (
    ENSEMBL,
    INDEX,
    NAME_COLUMNS,
    SYMBOL_COLUMNS,
    Array,
)
from orchestra.workloads.expression.settings import MAX_GENES

MIN_OVERLAP = 0.05

_MONTH = "(?:Jan|Feb|Mar|Mrz|Mär|Apr|May|Jun|Jul|Aug|Sep|Oct|Okt|Nov|Dec|Dez)"
# The worm's sep-1 and the fly's Sep2 are genes.
_DATE = re.compile(
    rf"X?\d\d?[-./ ]+(?i:{_MONTH})(?:[-./ ]\d+)?|{_MONTH}[-. ]\d\d"
    r"|\d{4}-\d\d-\d\d(?: 00:00:00)?|\d\d?[/.]\d\d?[/.]\d{2,4}"
)
_DAY_NUMBER = re.compile(r"[34]\d{4}")
_WITH_ID = re.compile(r"(?<=.)_ENS[A-Z]*G\d{6,}$")  # How CELLxGENE makes a symbol unique.
_COPY = re.compile(r"(.+)-[1-9]\d*")
_NOT_IN_R_NAMES = re.compile(r"[^\w.]")

Names = Mapping[str, Sequence[str]]
"""The columns that name a file's genes."""


@dataclass(frozen=True)
class Alignment:
    column: str
    positions: Array
    """Each of the file's genes in the vocabulary, or -1."""
    shared: int
    """How many of the vocabulary's genes the file has."""
    unknown: list[str]
    dates: list[str]
    """Names that a spreadsheet has turned into dates."""
    duplicates: list[str]
    """Names that are summed with an earlier one."""


class Genes(list[str]):
    """A model's, with the other names that its release knows them by."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata["genes"])
        self._names, self._places = (metadata.get(f"alias_{k}", ()) for k in ("names", "genes"))

    def aliases(self) -> dict[str, int]:
        names = bytes(self._names).decode().split("\n")
        return dict(zip(names, map(int, self._places), strict=False))


class Vocabulary:
    def __init__(self, genes: Sequence[str]) -> None:
        self.genes = genes
        self._positions = {gene: position for position, gene in enumerate(genes)}
        self._aliases = genes.aliases() if isinstance(genes, Genes) else {}
        self._positions = self._aliases | self._positions
        self._from_r = _r_spellings(self._positions)

    def align(self, label: str, names: Names, key: str) -> Alignment:
        """By whichever of the columns that `key` allows matches best."""
        if self._aliases and key == "auto" and _of_kind(names, "ensembl"):
            key = "ensembl"  # An old symbol may since have passed to another gene.
        choices = [self._match(column, names[column]) for column in _columns(label, names, key)]
        best = max(choices, key=lambda choice: int((choice.positions >= 0).sum()))
        if best.shared < MIN_OVERLAP * min(len(best.positions), len(self.genes)):
            raise _no_overlap(label, names[best.column], "the vocabulary", self.genes, best.shared)
        return best

    def _match(self, column: str, names: Sequence[str]) -> Alignment:
        positions, seen = [], set()
        unknown: list[str] = []
        dates: list[str] = []
        duplicates: list[str] = []
        for name, gene in zip(names, _genes(names), strict=True):
            position = self._positions.get(name, -1)
            if position < 0 and gene is not None:
                position = self._positions.get(self._from_r.get(gene, gene), -1)
            positions.append(position)
            if position < 0:
                (dates if gene is None else unknown).append(name)
            elif position in seen:
                duplicates.append(name)
            else:
                seen.add(position)
        return Alignment(
            column, np.array(positions, np.int32), len(seen), unknown, dates, duplicates
        )


def build_vocabulary(files: Sequence[tuple[str, Names]], key: str) -> list[str]:
    """Every gene that the files name, sorted: by symbol if they all have symbols."""
    if key == "auto":
        has_symbols = all(_of_kind(names, "symbol") for _, names in files)
        if has_symbols or all(_of_kind(names, "ensembl") for _, names in files):
            key = "symbol" if has_symbols else "ensembl"
    lists = [(label, names[_columns(label, names, key)[0]]) for label, names in files]
    largest_label, largest = max(lists, key=lambda item: len(item[1]))
    reference = set(filter(None, _genes(largest)))
    union = set(reference)
    for label, names in lists:
        genes = set(filter(None, _genes(names)))
        if (shared := len(genes & reference)) < MIN_OVERLAP * len(genes):
            raise _no_overlap(label, names, largest_label, largest, shared)
        union |= genes
    if not 0 < len(union) <= MAX_GENES:
        raise InputError(
            f"The input names {len(union):,} genes, such as {examples(largest)}; a vocabulary "
            f"has 1 to {MAX_GENES:,}. Check data.gene_key, or choose genes with data.genes."
        )
    return sorted(union - set(_r_spellings(union, present=True)))


def unversioned(name: str) -> str:
    match = ENSEMBL.fullmatch(name)
    return match[1] if match else name


def examples(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in islice(names, 3))


def _genes(names: Sequence[str]) -> list[str | None]:
    """The gene that each name stands for; None where a spreadsheet has lost it."""
    numbered = 2 * sum(map(str.isdecimal, names)) > len(names)  # NCBI's ids.
    genes: list[str | None] = []
    earlier: dict[str, int] = {}
    for name in names:
        # anndata calls the copies of X, in order, X-1 and X-2. NKX2-1 follows no NKX2.
        copy = _COPY.fullmatch(name)
        if _DATE.fullmatch(name) or (not numbered and _DAY_NUMBER.fullmatch(name)):
            genes.append(None)
        elif copy and copy[1] in earlier and name == f"{copy[1]}-{earlier[copy[1]]}":
            earlier[copy[1]] += 1
            genes.append(unversioned(copy[1]))
        else:
            earlier.setdefault(name, 1)
            genes.append(unversioned(_WITH_ID.sub("", name) if "_" in name else name))
    return genes


def _r_spellings(genes: Iterable[str], present: bool = False) -> dict[str, str]:
    """R's spelling of each gene that R respells, such as HLA.A, where it stands for one gene.

    Unless `present`, a spelling that is itself one of the genes is left out.
    """
    known = set(genes)
    meanings: dict[str, list[str]] = {}
    for gene in known:
        spelling = "X" * gene[:1].isdigit() + _NOT_IN_R_NAMES.sub(".", gene)
        if spelling != gene and (present or spelling not in known):
            meanings.setdefault(spelling, []).append(gene)
    return {spelling: found[0] for spelling, found in meanings.items() if len(found) == 1}


def _of_kind(names: Names, kind: str) -> list[str]:
    """The columns of Ensembl ids, or of symbols; the most trusted first."""

    def holds_ids(column: str) -> bool:
        sample = names[column][:: len(names[column]) // 200 + 1]
        return sum(bool(ENSEMBL.fullmatch(name)) for name in sample) > 0.8 * len(sample)

    if kind == "ensembl":
        return list(filter(holds_ids, names))
    trusted = [column for column in names if column.lower() in SYMBOL_COLUMNS]
    others = [column for column in names if column.lower() not in NAME_COLUMNS]
    return [column for column in trusted + others if not holds_ids(column) and any(names[column])]


def _columns(label: str, names: Names, key: str) -> list[str]:
    if key == "auto":
        return list(dict.fromkeys([*_of_kind(names, "symbol"), *names]))
    if columns := _of_kind(names, key) if key in ("symbol", "ensembl") else list({key} & {*names}):
        return columns
    raise InputError(
        f"{label} has no gene names for data.gene_key={key}. Its genes are "
        f"{examples(names[INDEX])}. Set data.gene_key to auto, or one of: {', '.join(names)}."
    )


def _no_overlap(
    label: str, names: Sequence[str], other: str, wanted: Sequence[str], shared: int
) -> InputError:
    folded = len({name.upper() for name in names} & {name.upper() for name in wanted})
    if folded > max(2 * shared, MIN_OVERLAP * min(len(names), len(wanted))):
        remedy = (
            f"{folded:,} differ only in letter case, as mouse and human symbols do. "
            "Leave the file out, or rename its genes."
        )
    else:
        remedy = "Name the genes alike (data.gene_key chooses a column), or leave the file out."
    return InputError(
        f"{label} shares only {shared:,} of its {len(names):,} genes with {other}. "
        f"It has {examples(names)}; {other} has {examples(wanted)}. {remedy}"
    )
