"""Opening a matrix with the reader that its format needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from orchestra.workloads.expression.readers.files import MatrixFile, is_hdf5
from orchestra.workloads.expression.readers.hdf5 import open_hdf5
from orchestra.workloads.expression.readers.market import spill_market
from orchestra.workloads.expression.readers.matrix import Matrix
from orchestra.workloads.expression.readers.spill import Spill, SpilledMatrix, spill_key
from orchestra.workloads.expression.readers.table import spill_table
from orchestra.workloads.expression.settings import ExpressionData


@contextmanager
def open_matrix(
    matrix: MatrixFile,
    settings: ExpressionData,
    vocabulary: Sequence[str],
    spill: Spill,
    surveyed: bool = False,
) -> Iterator[Matrix]:
    """`vocabulary` may be empty; it only helps to tell which way a table lies."""
    file = matrix.file
    if is_hdf5(file):
        with open_hdf5(file, settings, spill, surveyed) as opened:
            yield opened
        return
    if matrix.companions:
        write = partial(spill_market, matrix, settings.genes_in)
    else:
        write = partial(spill_table, file, settings, vocabulary)
    choices = settings.genes_in, settings.gene_key, settings.split_by, settings.obs
    yield SpilledMatrix(str(file), spill(spill_key(file, *choices), write))
