"""A task's work: ranges of cells, filtered, normalised and encoded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from orchestra import Rows, Skipped, Totals, held_out
from orchestra.workloads.expression import encoding
from orchestra.workloads.expression.genes import Alignment, Genes, Vocabulary
from orchestra.workloads.expression.readers.files import MatrixFile
from orchestra.workloads.expression.readers.formats import open_matrix
from orchestra.workloads.expression.readers.matrix import Array, Matrix
from orchestra.workloads.expression.readers.spill import Spill
from orchestra.workloads.expression.settings import ExpressionData
from orchestra.workloads.expression.splits import split_keys
from orchestra.workloads.expression.survey import PIECE_CELLS, Survey
from orchestra.workloads.expression.tokens import BINS, FIRST_GENE, RANK_LENGTH, first_gene
from orchestra.workloads.expression.values import COUNTS, Meaning, linear_values

# Dropped cells are counted by their genes up to here, to suggest a setting.
_DETECTED_LIMIT = 10_000


@dataclass(frozen=True)
class Stretch:
    matrix: MatrixFile
    meaning: Meaning
    start: int
    stop: int
    valid_fraction: float


Piece = tuple[Stretch, ...]


def make_pieces(surveys: Sequence[Survey], fractions: Sequence[float], kind: str) -> list[Piece]:
    """Large files give many pieces, and small ones share one."""
    pieces: list[list[Stretch]] = []
    room = -1
    for survey, fraction in zip(surveys, fractions, strict=True):
        for start, stop, cells in survey.ranges:
            if cells > room:
                pieces.append([])
                room = PIECE_CELLS[kind]
            pieces[-1].append(Stretch(survey.matrix, survey.meaning, start, stop, fraction))
            room -= cells
    return list(map(tuple, pieces))


@dataclass(frozen=True)
class _Chunk:
    stretch: Stretch
    matrix: Matrix
    alignment: Alignment
    start: int
    stop: int
    detected: Array
    """Genes in each of the chunk's cells."""
    kept: Array
    """Which cells passed the filter. `cells` and `valid` are of these alone."""
    cells: csr_array
    valid: Array


def normalised(
    matrix: Matrix,
    meaning: Meaning,
    alignment: Alignment,
    genes: int,
    settings: ExpressionData,
    start: int,
    stop: int,
) -> csr_array:
    return encoding.normalise(
        linear_values(matrix, meaning, start, stop),
        alignment.positions,
        genes,
        over_panel=settings.encoding == "bins",
        rescale=meaning.rescale,
    )


def encoded(
    cells: csr_array, meaning: Meaning, settings: ExpressionData, metadata: Mapping[str, Any]
) -> dict[str, Array]:
    if metadata["encoding"] == "bins":
        return {"tokens": encoding.to_bins(cells, exact=meaning == COUNTS)}
    length = settings.length or RANK_LENGTH
    tokens, lengths = encoding.to_ranks(cells, metadata["medians"], length, first_gene(metadata))
    return {"tokens": tokens, "length": lengths}


class PieceReader:
    def __init__(self, settings: ExpressionData, listed: Sequence[str], spill: Spill) -> None:
        self._settings, self._listed, self._spill = settings, listed, spill

    def statistics(self, piece: Piece, genes: Sequence[str]) -> dict[str, Array]:
        histogram, dropped = encoding.empty_histogram(len(genes)), self._no_cells()
        for chunk in self._chunks(piece, genes):
            encoding.add_to_histogram(histogram, chunk.cells[np.flatnonzero(~chunk.valid)])
            self._count_dropped(dropped, chunk)
        return {"histogram": histogram, "dropped_by_genes": dropped}

    def read(self, piece: Piece, metadata: Mapping[str, Any]) -> Iterator[Rows | Skipped | Totals]:
        genes, dropped = len(metadata["genes"]), self._no_cells()
        bins = metadata["encoding"] == "bins"
        frequencies = np.zeros((genes, BINS) if bins else genes + first_gene(metadata), np.int64)
        for chunk in self._chunks(piece, Genes(metadata)):
            yield from self._skipped(chunk)
            self._count_dropped(dropped, chunk)
            columns = encoded(chunk.cells, chunk.stretch.meaning, self._settings, metadata)
            training = columns["tokens"][~chunk.valid]
            if bins:
                cell, gene = training.nonzero()
                np.add.at(frequencies, (gene, training[cell, gene]), 1)
            else:
                frequencies += np.bincount(training.ravel(), minlength=len(frequencies))
                ends = (first_gene(metadata) - FIRST_GENE) * len(chunk.kept)
                beyond = chunk.cells.nnz + ends - int(columns["length"].sum())
                yield Skipped("detected genes ranked beyond data.length", beyond)
            if len(chunk.kept):
                yield Rows(columns, chunk.valid, self._origin(chunk, chunk.kept))
        yield Totals({"frequencies": frequencies, "dropped_by_genes": dropped})

    def read_in_order(self, piece: Piece, metadata: Mapping[str, Any]) -> Iterator[Rows | Skipped]:
        """Every cell in its place, whether or not it passes the filter."""
        why = f"under {self._settings.min_genes} of the run's genes are detected (data.min_genes)"
        for chunk in self._chunks(piece, Genes(metadata)):
            columns = encoded(chunk.cells, chunk.stretch.meaning, self._settings, metadata)
            origin = self._origin(chunk, np.arange(len(chunk.detected)))
            origin["file"] = [chunk.stretch.matrix.file.uri] * len(chunk.detected)
            passes = chunk.detected >= self._settings.min_genes
            for start, stop in pairwise([0, *np.flatnonzero(np.diff(passes)) + 1, len(passes)]):
                own = {name: values[start:stop] for name, values in origin.items()}
                if passes[start]:
                    rows = slice(*np.searchsorted(chunk.kept, [start, stop]))
                    yield Rows({name: values[rows] for name, values in columns.items()}, origin=own)
                else:
                    yield Skipped(why, stop - start, origin=own)

    def _chunks(self, piece: Piece, genes: Sequence[str]) -> Iterator[_Chunk]:
        settings, vocabulary = self._settings, Vocabulary(genes)
        for stretch in piece:
            opened = open_matrix(stretch.matrix, settings, self._listed, self._spill, surveyed=True)
            with opened as matrix:
                alignment = vocabulary.align(matrix.label, matrix.names, settings.gene_key)
                for start, stop in matrix.chunks(stretch.start, stretch.stop):
                    cells = normalised(
                        matrix, stretch.meaning, alignment, len(genes), settings, start, stop
                    )
                    detected = np.diff(cells.indptr)
                    kept = np.flatnonzero(detected >= settings.min_genes)
                    cells = cells if len(kept) == len(detected) else cells[kept]
                    valid = self._held_out(matrix, stretch, start, stop)[kept]
                    yield _Chunk(
                        stretch, matrix, alignment, start, stop, detected, kept, cells, valid
                    )

    def _held_out(self, matrix: Matrix, stretch: Stretch, start: int, stop: int) -> Array:
        if stretch.valid_fraction in (0, 1):
            return np.full(stop - start, stretch.valid_fraction == 1)
        keys = split_keys(matrix, stretch.matrix.file, self._settings.split_by, start, stop)
        return np.array([held_out(key, stretch.valid_fraction) for key in keys])

    def _origin(self, chunk: _Chunk, cells: Array) -> dict[str, Any]:
        texts = {"name": chunk.matrix.barcodes(chunk.start, chunk.stop)} | {
            f"obs.{column}": chunk.matrix.obs(column, chunk.start, chunk.stop)
            for column in self._settings.obs
        }
        places = chunk.start + cells
        return {"file": chunk.stretch.matrix.file.name, "start": places, "end": places + 1} | {
            name: [values[cell] for cell in cells] for name, values in texts.items()
        }

    def _skipped(self, chunk: _Chunk) -> Iterator[Skipped]:
        if chunk.start == 0:
            yield Skipped("features of another type or genome", chunk.matrix.other_features)
            for reason, names in (
                ("genes of a file that the vocabulary lacks", chunk.alignment.unknown),
                ("genes of a file whose names became dates", chunk.alignment.dates),
                ("duplicate genes of a file, added to the first", chunk.alignment.duplicates),
            ):
                yield Skipped(reason, len(names), names)
        fewest = self._settings.min_genes
        if len(dropped := np.flatnonzero(chunk.detected < fewest)):
            barcodes = chunk.matrix.barcodes(chunk.start, chunk.stop)
            names = [barcodes[cell] for cell in dropped]
            yield Skipped(f"cells with under {fewest} genes (data.min_genes)", len(names), names)

    def _no_cells(self) -> Array:
        return np.zeros(min(self._settings.min_genes, _DETECTED_LIMIT), np.int64)

    def _count_dropped(self, counts: Array, chunk: _Chunk) -> None:
        dropped = chunk.detected[chunk.detected < self._settings.min_genes]
        np.add.at(counts, dropped.clip(max=len(counts) - 1), 1)
