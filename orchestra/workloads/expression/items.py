"""Cells to embed: each one once, in the order of the input."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestra import Dataset, InputError, Rows, Skipped
from orchestra.workloads.expression.review import report_files
from orchestra.workloads.expression.rows import Piece, PieceReader
from orchestra.workloads.expression.settings import ExpressionData
from orchestra.workloads.expression.source import ExpressionSource

_OWN_COLUMNS = ("file", "name")


class ExpressionItems(ExpressionSource):
    def __init__(
        self, settings: ExpressionData, genes: Sequence[str], columns: Sequence[str]
    ) -> None:
        self._asked = [name.removeprefix("obs.") for name in columns if name not in _OWN_COLUMNS]
        super().__init__(replace(settings, obs=list(dict.fromkeys(settings.obs + self._asked))))
        self._genes = list(genes)

    def pieces(self) -> list[Piece]:
        try:
            return super().pieces()
        except InputError as error:
            if not any(f"no column {name!r}" in str(error) for name in self._asked):
                raise
            remedy = "Name one of those, or give a table of labels."
            raise InputError(str(error).replace("Correct data.obs.", remedy)) from None

    def read(self, piece: Piece, metadata: Mapping[str, Any]) -> Iterator[Rows | Skipped]:
        reader = PieceReader(self.settings, self._genes, self.workspace.spill)
        return reader.read_in_order(piece, metadata)

    def review(self, dataset: Dataset) -> None:
        report_files(self._surveys, self._genes, self.settings)

    def _listed_genes(self) -> list[str]:
        return self._genes
