"""Expression matrices as rows of bins or ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestra import ConfigError, Dataset, InputFile, Rows, Skipped, Source, Totals
from orchestra.workloads.expression.readers.files import MatrixFile, find_matrices, one_file
from orchestra.workloads.expression.settings import ExpressionData
from orchestra.workloads.expression.tokens import RANK_LENGTH, first_gene

if TYPE_CHECKING:
    from orchestra.workloads.expression.rows import Piece, PieceReader
    from orchestra.workloads.expression.survey import Survey

_GLANCE_FILES = 3


class ExpressionSource(Source):
    """Rows of `tokens` (bins or ranks), and for ranks `length` (genes that are not padding)."""

    version = 2

    def __init__(self, settings: ExpressionData) -> None:
        self.settings = settings
        self._genes: list[str] = []
        self._surveys: list[Survey] = []
        self._training = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_surveys": []}  # Only the driver needs them.

    def files(self) -> list[InputFile]:
        training, valid = self._matrices()
        files = [file for matrix in training + valid for file in (matrix.file, *matrix.companions)]
        return [*files, *self._gene_files().values()]

    def identity(self) -> object:
        values = asdict(self.settings)
        del values["path"], values["min_gene_overlap"]
        if not self.settings.end_tokens:  # So blocks from before that setting are found.
            del values["end_tokens"]
        values["valid_path"] = [matrix.file.name for matrix in self._matrices()[1]]
        return values | {key: bool(values[key]) for key in ("genes", "gene_vectors")}

    def glance(self) -> None:
        """Refuse what shows without a pass over any matrix."""
        training, valid = self._matrices()
        from orchestra.workloads.expression.survey import glance

        listed = self._listed_genes()
        for matrix in training[:_GLANCE_FILES] + valid[:1]:
            glance(self.settings, listed, matrix)

    def pieces(self) -> list[Piece]:
        from orchestra.workloads.expression.genes import Vocabulary
        from orchestra.workloads.expression.rows import make_pieces
        from orchestra.workloads.expression.splits import usable_fraction
        from orchestra.workloads.expression.survey import check_copies, splits_itself, survey

        settings, (training, valid) = self.settings, self._matrices()
        listed = self._listed_genes()
        look = partial(survey, settings, listed, self.workspace.spill, len(training + valid) > 1)
        self._surveys = surveys = self.workspace.map(look, training + valid)
        check_copies(surveys, len(training), settings)
        self._training = len(training)
        self._join([self])
        for one in surveys[len(training) :]:
            Vocabulary(self._genes).align(one.label, one.names, settings.gene_key)
        fraction = 0.0
        if splits_itself(settings) and (spans := [one.span for one in surveys if one.span.every]):
            fraction = usable_fraction(spans, settings.valid_fraction, settings.split_by)
        cells = sum(count for one in surveys for _, _, count in one.ranges)
        bins = settings.encoding == "bins"
        row_bytes = len(self._genes) if bins else 2 * (settings.length or RANK_LENGTH)
        self.workspace.require_space(cells * row_bytes)
        return make_pieces(
            surveys, [fraction] * len(training) + [1.0] * len(valid), settings.encoding
        )

    def piece_identity(self, piece: Piece) -> object:
        listed = self._genes if self.settings.genes else None
        return replace(self.settings, path=None, valid_path=None), listed, piece

    def statistics(self, piece: Piece) -> Mapping[str, Any]:
        if self.settings.encoding == "bins":
            return {}
        return self._reader().statistics(piece, self._genes)

    def metadata(self, statistics: Mapping[str, Any]) -> Mapping[str, Any]:
        from orchestra.workloads.expression.encoding import medians_of
        from orchestra.workloads.expression.readers.gene_files import read_gene_vectors
        from orchestra.workloads.expression.review import nothing_to_train_on

        metadata: dict[str, Any] = {"encoding": self.settings.encoding, "genes": self._genes}
        if self.settings.encoding == "ranks":
            if not statistics["histogram"].any():
                raise nothing_to_train_on(statistics["dropped_by_genes"], self.settings.min_genes)
            metadata["medians"] = medians_of(statistics["histogram"])
            metadata |= {"end_tokens": True} if self.settings.end_tokens else {}
        if file := self._gene_files().get("gene_vectors"):
            metadata["gene_vectors"] = read_gene_vectors(
                file, self._genes, self.settings.max_missing_vectors
            )
        return metadata

    def read(self, piece: Piece, metadata: Mapping[str, Any]) -> Iterator[Rows | Skipped | Totals]:
        if metadata["encoding"] != self.settings.encoding:
            raise ConfigError(
                f"The earlier run read {metadata['encoding']}. "
                f"Set data.encoding={metadata['encoding']}."
            )
        return self._reader().read(piece, metadata)

    def review(self, dataset: Dataset) -> None:
        from orchestra.workloads.expression.review import review

        review(dataset, self.settings, self._surveys)

    @classmethod
    def decode(cls, row: Mapping[str, Any], dataset: Dataset) -> Mapping[str, Any]:
        genes, tokens = dataset.metadata["genes"], list(map(int, row["tokens"]))
        if dataset.metadata["encoding"] == "bins":
            return {"bins": {genes[place]: level for place, level in enumerate(tokens) if level}}
        first = first_gene(dataset.metadata)
        return {"genes": " ".join(genes[token - first] for token in tokens if token >= first)}

    def _join(self, sources: Sequence[ExpressionSource]) -> None:
        """Give all of them the genes of all. Each has been surveyed."""
        from orchestra.workloads.expression.genes import build_vocabulary

        surveys = (one for source in sources for one in source._surveys[: source._training])
        distinct = {one.packed_names: one for one in surveys}.values()
        genes = self._listed_genes() or build_vocabulary(
            [(one.label, one.names) for one in distinct], self.settings.gene_key
        )
        for source in sources:
            source._genes = genes

    def _matrices(self) -> tuple[list[MatrixFile], list[MatrixFile]]:
        """The training files and the held-out ones. The second may lie among the first."""
        settings, valid = self.settings, []
        # A vocabulary that is itself a matrix may well be among the input.
        taken = {
            file.uri
            for file in self._gene_files().values()
            if not file.uri.endswith(("h5ad", "h5"))
        }
        if settings.valid_path:
            valid = find_matrices(settings.valid_path, "data.valid_path", taken)
            taken |= {file.uri for one in valid for file in (one.file, *one.companions)}
        return find_matrices(settings.path, "data.path", taken), valid

    def _gene_files(self) -> dict[str, InputFile]:
        paths = {key: getattr(self.settings, key) for key in ("genes", "gene_vectors")}
        return {key: one_file(path, f"data.{key}") for key, path in paths.items() if path}

    def _listed_genes(self) -> list[str]:
        from orchestra.workloads.expression.readers.gene_files import read_gene_list

        file = self._gene_files().get("genes")
        return read_gene_list(file) if file else []

    def _reader(self) -> PieceReader:
        from orchestra.workloads.expression.rows import PieceReader

        listed = self._genes if self.settings.genes else []
        return PieceReader(self.settings, listed, self.workspace.spill)
