"""A look at each file before any is read: its genes, what its values are, and where to cut it."""

import json
import logging
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestra import InputError
from orchestra.workloads.expression.copies import Digests, Sample, find_copies
from orchestra.workloads.expression.genes import Names, Vocabulary
from orchestra.workloads.expression.readers.files import MatrixFile, is_hdf5
from orchestra.workloads.expression.readers.formats import open_matrix
from orchestra.workloads.expression.readers.hdf5 import AnnDataMatrix, open_hdf5
from orchestra.workloads.expression.readers.matrix import Matrix
from orchestra.workloads.expression.readers.spill import Spill
from orchestra.workloads.expression.settings import ExpressionData
from orchestra.workloads.expression.splits import Span, split_keys
from orchestra.workloads.expression.values import Meaning, judge

logger = logging.getLogger(__name__)

PIECE_CELLS = {"ranks": 8192, "bins": 2048}
_SCAN_CELLS = 1 << 16


@dataclass(frozen=True)
class Survey:
    matrix: MatrixFile
    label: str
    meaning: Meaning
    packed_names: bytes
    """Compressed, because the driver holds those of every file."""
    ranges: list[tuple[int, int, int]]
    """Each one's start, stop, and number of cells that may pass the filter."""
    span: Span
    digests: Digests
    annotations: Sequence[str]
    layout: str
    obs_columns: list[str]

    @property
    def names(self) -> Names:
        columns = json.loads(zlib.decompress(self.packed_names))
        return {column: list(map(sys.intern, names)) for column, names in columns.items()}


def survey(
    settings: ExpressionData, listed: Sequence[str], spill: Spill, compare: bool, source: MatrixFile
) -> Survey:
    """`compare` says that there are other matrices, of which this may be a copy."""
    with open_matrix(source, settings, listed, spill) as matrix:
        _check_names(matrix, settings, listed)
        meaning = judge(matrix, settings.values)
        span, ranges, sample = Span(), [], Sample(matrix)
        first, pending, size = 0, 0, PIECE_CELLS[settings.encoding]
        for start in range(0, matrix.cells, _SCAN_CELLS):
            stop = min(start + _SCAN_CELLS, matrix.cells)
            # Empty droplets neither fill a piece nor count as held out.
            sizes = matrix.store.sizes(start, stop)
            likely = np.flatnonzero(sizes >= settings.min_genes)
            if compare:
                sample.include(start, sizes, likely)
            if splits_itself(settings):
                keys = split_keys(matrix, source.file, settings.split_by, start, stop)
                span.include(keys[cell] for cell in likely.tolist())
            for last in likely[size - pending - 1 :: size].tolist():
                ranges.append((first, start + last + 1, size))
                first = start + last + 1
            pending = (pending + len(likely)) % size
        if first < matrix.cells:
            ranges.append((first, matrix.cells, pending))
        names = zlib.compress(json.dumps(matrix.names).encode(), 1)
        digests = sample.digests()
        return Survey(
            source,
            matrix.label,
            meaning,
            names,
            ranges,
            span,
            digests,
            matrix.annotations,
            matrix.layout,
            matrix.obs_columns(),
        )


def check_copies(surveys: Sequence[Survey], training: int, settings: ExpressionData) -> None:
    """Refuse copies that could land on both sides. The first `training` are `data.path`'s."""
    for earlier, later in find_copies([one.digests for one in surveys]):
        found = (
            f"{surveys[later].label} repeats cells of {surveys[earlier].label}, with the same "
            "barcodes and values"
        )
        if earlier < training <= later:
            raise InputError(
                f"{found}, so held-out cells would be trained on. Narrow data.path to leave "
                "the copy out."
            )
        key = "data.path" if later < training else "data.valid_path"
        remedy = f"Narrow {key} to one of them; of Cell Ranger's, keep one filtered matrix."
        if splits_itself(settings) and settings.split_by != "cell":
            raise InputError(
                f"{found}, so data.split_by={settings.split_by} could put a cell on both sides. "
                f"{remedy}"
            )
        logger.warning(f"{found}, so they are there twice. {remedy}")


def splits_itself(settings: ExpressionData) -> bool:
    return bool(settings.valid_fraction and not settings.valid_path)


def glance(settings: ExpressionData, listed: Sequence[str], source: MatrixFile) -> None:
    """Those of the survey's checks that need no pass over the file."""
    if is_hdf5(source.file):
        with open_hdf5(source.file, settings, None) as matrix:
            _check_names(matrix, settings, listed)
            if not (isinstance(matrix, AnnDataMatrix) and matrix.by_gene):
                judge(matrix, settings.values)


def _check_names(matrix: Matrix, settings: ExpressionData, listed: Sequence[str]) -> None:
    wanted = dict.fromkeys(settings.obs, "data.obs")
    if splits_itself(settings) and settings.split_by not in ("cell", "file"):
        wanted[settings.split_by] = "data.split_by"
    columns = matrix.obs_columns()
    for column, key in wanted.items():
        if column not in columns:
            raise InputError(
                f"{matrix.label} has no column {column!r} about its cells; it has "
                f"{', '.join(columns[:50]) or 'none'}. Correct {key}."
            )
    if listed:
        Vocabulary(listed).align(matrix.label, matrix.names, settings.gene_key)
