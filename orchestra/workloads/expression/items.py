"""Cells to embed: each one once, in the order of the input."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestra import Dataset, InputError, Rows, Skipped
from orchestra.workloads.expression.genes import Genes, Vocabulary
from orchestra.workloads.expression.review import report_files
from orchestra.workloads.expression.rows import Piece, PieceReader
from orchestra.workloads.expression.settings import ExpressionData
from orchestra.workloads.expression.source import ExpressionSource

logger = logging.getLogger(__name__)

_OWN_COLUMNS = ("file", "name", "bases")
_USUAL = re.compile(
    r"(donor|patient|subject|individual|participant)[_. ]?(id)?|split|label", re.IGNORECASE
)


class ExpressionItems(ExpressionSource):
    def __init__(
        self, settings: ExpressionData, metadata: Mapping[str, Any], columns: Sequence[str]
    ) -> None:
        self._asked = [name.removeprefix("obs.") for name in columns if name not in _OWN_COLUMNS]
        super().__init__(replace(settings, obs=list(dict.fromkeys(settings.obs + self._asked))))
        self._genes = Genes(metadata)

    def pieces(self) -> list[Piece]:
        try:
            pieces = super().pieces()
        except InputError as error:
            if not any(f"no column {name!r}" in str(error) for name in self._asked):
                raise
            remedy = "Name one of those, or give a table of labels."
            raise InputError(str(error).replace("Correct data.obs.", remedy)) from None
        self._check_overlap()
        # `probe` and `finetune` take these unasked.
        shared = set.intersection(*(set(one.obs_columns) for one in self._surveys))
        usual = sorted(filter(_USUAL.fullmatch, shared - set(self.settings.obs)))
        self.settings = replace(self.settings, obs=self.settings.obs + usual)
        return pieces

    def _check_overlap(self) -> None:
        vocabulary, genes = Vocabulary(self._genes), len(self._genes)
        fewest, label = min(
            (vocabulary.align(one.label, one.names, self.settings.gene_key).shared, one.label)
            for one in {one.packed_names: one for one in self._surveys}.values()
        )
        check_overlap(label, fewest, genes, self.settings)

    def read(self, piece: Piece, metadata: Mapping[str, Any]) -> Iterator[Rows | Skipped]:
        reader = PieceReader(self.settings, self._genes, self.workspace.spill)
        return reader.read_in_order(piece, metadata)

    def review(self, dataset: Dataset) -> None:
        report_files(self._surveys, self._genes, self.settings)

    def _listed_genes(self) -> list[str]:
        return self._genes


def check_overlap(label: str, shared: int, genes: int, settings: ExpressionData) -> None:
    problem = (
        f"{label} has only {shared:,} of the model's {genes:,} genes ({shared / genes:.1%}). "
        "The others count as not expressed, so its cells are unlike those it was trained on."
    )
    if shared < settings.min_gene_overlap * genes:
        raise InputError(
            f"{problem} Give a matrix of all genes (data.layer=raw may hold one), or lower "
            "data.min_gene_overlap."
        )
    if 2 * shared < genes:
        logger.warning(problem)
