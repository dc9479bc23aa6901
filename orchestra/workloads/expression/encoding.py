"""From linear values to normalised ones, and from those to bins or ranks."""

import numpy as np
from scipy.sparse import csr_array

from orchestra.workloads.expression.readers.matrix import Array, per_entry
from orchestra.workloads.expression.settings import MAX_GENES
from orchestra.workloads.expression.tokens import BIN_EDGES, CLS, EOS, FIRST_GENE, SPECIAL_TOKENS

TARGET_TOTAL = 10_000
# The medians' grid: steps of 4% in x, from 0.003 to above TARGET_TOTAL.
GRID_START, GRID_STEP, GRID_SIZE = -5.8, 0.04, 376
_GENES_AT_ONCE = 256
_TOKEN_BITS = (MAX_GENES + len(SPECIAL_TOKENS)).bit_length()


def normalise(
    values: csr_array, positions: Array, genes: int, *, over_panel: bool, rescale: bool = True
) -> csr_array:
    """The cells over the vocabulary's genes, in counts per 10,000.

    The total is that of the vocabulary's genes if `over_panel`, else of all the file's. Genes
    with the same position are summed.
    """
    columns = positions[values.indices]
    known = columns >= 0
    if known.all():
        data, indptr = values.data, values.indptr
    else:
        data, columns = values.data[known], columns[known]
        indptr = values.indptr - np.searchsorted(np.flatnonzero(~known), values.indptr)
    totals = values.sum(axis=1)
    aligned = csr_array((data, columns, indptr), shape=(values.shape[0], genes))
    if np.bincount(positions[positions >= 0]).max(initial=0) > 1:
        aligned = aligned.copy()
        aligned.sum_duplicates()
    if rescale:
        totals = aligned.sum(axis=1) if over_panel else totals
        aligned.data = TARGET_TOTAL * aligned.data / per_entry(aligned, totals)
    return aligned


def to_bins(cells: csr_array, exact: bool = True) -> Array:
    """A token for each gene, and a last position that holds 0.

    Unless the values are `exact`, one that float32 has left just below an edge counts as on it.
    """
    edges = np.array(BIN_EDGES, np.float64) * (1 if exact else 1 - 1e-6)
    tokens = np.zeros((cells.shape[0], cells.shape[1] + 1), np.uint8)
    rows = per_entry(cells, np.arange(cells.shape[0]))
    tokens[rows, cells.indices] = np.searchsorted(edges, cells.data, side="right")
    return tokens


def to_ranks(
    cells: csr_array, medians: Array, length: int, first: int = FIRST_GENE
) -> tuple[Array, Array]:
    """Each cell's genes by falling x / median, ties by token, padded; and how many are kept.

    If the `first` gene's token leaves room for them, <cls> and <eos> are among those.
    """
    ends = int(first > EOS)
    ratios = (cells.data / medians[cells.indices]).astype(np.float32)
    # Positive floats sort as their bits do, so one integer holds both keys.
    keys = (~ratios.view(np.uint32)).astype(np.uint64) << np.uint64(_TOKEN_BITS)
    keys |= (cells.indices + first).astype(np.uint64)
    lengths = np.minimum(np.diff(cells.indptr), length - 2 * ends).astype(np.int32)
    kind = np.uint16 if cells.shape[1] + first <= 2**16 else np.int32
    tokens = np.zeros((cells.shape[0], length), kind)
    low_bits = np.uint64(2**_TOKEN_BITS - 1)
    offsets = cells.indptr.tolist()
    for row, kept in enumerate(lengths.tolist()):
        tokens[row, ends : ends + kept] = (
            np.sort(keys[offsets[row] : offsets[row + 1]])[:kept] & low_bits
        )
    if ends:
        tokens[:, 0], tokens[np.arange(len(tokens)), lengths + 1] = CLS, EOS
    return tokens, lengths + 2 * ends


def empty_histogram(genes: int) -> Array:
    """For one piece, which has far fewer than 65,536 cells. Sums of pieces are taken in 64 bits."""
    return np.zeros((genes, GRID_SIZE), np.uint16)


def add_to_histogram(histogram: Array, cells: csr_array) -> None:
    """Count each gene's non-zero values on the grid. Integers merge exactly, in any order."""
    steps = ((np.log(cells.data) - GRID_START) / GRID_STEP).clip(0, GRID_SIZE - 1)
    places = cells.indices.astype(np.int64) * GRID_SIZE + steps.astype(np.int64)
    np.add.at(histogram.reshape(-1), places, np.uint16(1))


def medians_of(histogram: Array) -> Array:
    """Each gene's median, within one step of the grid. One never seen gets the typical one."""
    medians = np.full(len(histogram), np.nan)
    seen = np.flatnonzero(histogram.any(axis=1))
    for genes in (seen[at : at + _GENES_AT_ONCE] for at in range(0, len(seen), _GENES_AT_ONCE)):
        counts = histogram[genes].astype(np.int64, copy=False).ravel()
        ends = counts.cumsum()
        totals = np.diff(last := ends[GRID_SIZE - 1 :: GRID_SIZE], prepend=0)
        # The middle value, or the two middle ones; a step's values are taken as evenly spread.
        middle = last - totals + np.array([(totals - 1) // 2, totals // 2])
        steps = np.searchsorted(ends, middle, side="right")
        places = steps % GRID_SIZE + 1 - (ends[steps] - middle - 0.5) / counts[steps]
        medians[genes] = np.exp(GRID_START + GRID_STEP * places).mean(0)
    medians[np.isnan(medians)] = np.nanmedian(medians)
    return medians.astype(np.float32)
