"""Telling from the numbers alone whether a matrix holds counts, or normalised or logged values."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array, vstack

from orchestra import InputError
from orchestra.workloads.expression.encoding import TARGET_TOTAL
from orchestra.workloads.expression.readers.matrix import Array, Matrix, sample_ranges

BASES = {"log": math.e, "log2": 2.0, "log10": 10.0}
_ENOUGH_CELLS = 3


@dataclass(frozen=True)
class Meaning:
    description: str
    scale: str = "counts"
    """`counts` for any linear scale, or one of `BASES`."""
    rescale: bool = True
    """False where the values are already shares of a total that the file no longer holds."""
    whole: bool = False

    def linear(self, values: Array) -> Array:
        if self.scale == "counts":
            return values
        with np.errstate(over="ignore"):
            return np.asarray(np.expm1(values * math.log(BASES[self.scale])))


COUNTS = Meaning("counts", whole=True)


def judge(matrix: Matrix, stated: str) -> Meaning:
    """What the matrix holds. `stated` is `data.values`, and decides only what is unclear."""
    samples = [(start, matrix.read(start, stop)) for start, stop in sample_ranges(matrix.cells)]
    if sum(np.count_nonzero(np.diff(part.indptr)) for _, part in samples) < _ENOUGH_CELLS:
        # Mostly empty droplets: look until there are cells.
        parts = (
            (start, matrix.read(start, stop)) for start, stop in matrix.chunks(0, matrix.cells)
        )
        samples = []
        for start, part in parts:
            samples += [(start, part)] if part.nnz else []
            if len(samples) >= _ENOUGH_CELLS:
                break
    for start, part in samples:
        _refuse_impossible(matrix, start, part)
    if not samples:
        return COUNTS
    sample = vstack([part for _, part in samples], "csr")
    if meaning := recognise(sample):
        return meaning
    if stated != "auto":
        return Meaning(f"what data.values={stated} says", stated)
    fractions = sample.data[~_whole(sample.data)]
    hint = "Most are whole: look for a thousands separator. " * (10 * len(fractions) < sample.nnz)
    raise InputError(
        f"Cannot tell what {matrix.label} holds: it has values such as {fractions[0]:.6g}, up to "
        f"{sample.data.max():.6g}, and its cells have no common total, logged or not. "
        f"{hint}{_other_layers(matrix)}Set data.values to counts (any linear scale), or to log, "
        "log2 or log10 (of 1 + x)."
    )


def recognise(sample: csr_array) -> Meaning | None:
    """The first meaning that fits. The values are positive and finite."""
    if _whole(sample.data).all():
        return COUNTS
    cells = [sample.data[start:stop] for start, stop in pairwise(sample.indptr) if stop > start]
    if _constant([cell.sum() for cell in cells]):
        return Meaning("normalised values")
    for fits, description, rescale in (
        (_have_one_total, "log-normalised values ({})", True),
        (_are_whole, "logged counts ({})", True),
        (_are_multiples, "log-normalised values ({}) from which genes were dropped", False),
    ):
        meanings = [Meaning(description.format(scale), scale, rescale) for scale in BASES]
        with np.errstate(invalid="ignore", over="ignore"):
            fitting = [one for one in meanings if fits([one.linear(cell) for cell in cells])]
        if len(fitting) == 1:
            (meaning,) = fitting
            # A part cannot exceed the whole, so these were normalised to more, such as a million.
            if not rescale and max(meaning.linear(c).sum() for c in cells) > 1.01 * TARGET_TOTAL:
                told = f"{meaning.description}, with totals above {TARGET_TOTAL:,} (rescaled)"
                return Meaning(told, meaning.scale)
            if not rescale and not _per_target(meaning, cells):
                return Meaning(f"logs of counts over size factors ({meaning.scale})", meaning.scale)
            return meaning
    return None


def _per_target(meaning: Meaning, cells: list[Array]) -> bool:
    """Whether they were normalised to 10,000, or to a tenth or a hundredth of it.

    One count's worth then goes into 10,000 a whole number of times; with size factors it does not.
    """
    totals = TARGET_TOTAL / meaning.linear(np.array([cell.min() for cell in cells]))
    values = np.concatenate(cells)
    if np.allclose(values, values.round(4), rtol=2e-7, atol=0):
        # Too rounded to tell. scran's logarithms are in base 2, and its factors average 1.
        return meaning.scale == "log" and not 0.8 < totals.mean() / TARGET_TOTAL < 1.25
    return bool(np.mean(abs(totals - totals.round()) < 0.05 + 1e-5 * totals) >= 0.8)


def linear_values(matrix: Matrix, meaning: Meaning, start: int, stop: int) -> csr_array:
    """These cells on a linear scale. Each is checked, since only a sample was judged."""
    values = matrix.read(start, stop)
    _refuse_impossible(matrix, start, values)
    if meaning.whole and not (whole := _whole(values.data)).all():
        raise InputError(
            f"{_place(matrix, start, values, ~whole)}, but other cells hold whole counts. "
            "Save counts for every cell, or each kind of value in a file of its own."
        )
    linear = meaning.linear(values.data)
    if meaning.scale != "counts" and linear.max(initial=0) > 1e12:
        raise InputError(
            f"{_place(matrix, start, values, linear > 1e12)}, too much for a logarithm. "
            "Correct data.values, or save each kind of value in a file of its own."
        )
    values.data = linear
    return values


def _refuse_impossible(matrix: Matrix, start: int, values: csr_array) -> None:
    if _possible(values):
        return
    if not (finite := np.isfinite(values.data)).all():
        raise InputError(
            f"{_place(matrix, start, values, ~finite)}. Correct the value, or remove the cell."
        )
    raise InputError(
        f"{_place(matrix, start, values, values.data < 0)}. Negative values are scaled or "
        "corrected, and the counts cannot be recovered from them. "
        + (_other_layers(matrix) or "Give a file of counts or log-normalised values.").strip()
    )


def _possible(values: csr_array) -> bool:
    return bool(values.data.min(initial=0) >= 0 and values.data.max(initial=0) < math.inf)


def _other_layers(matrix: Matrix) -> str:
    offers = [
        f"data.layer={name} would serve: it holds {meaning.description}. "
        for name, sample in matrix.alternatives()
        if sample.nnz and _possible(sample) and (meaning := recognise(sample))
    ]
    return "".join(offers)


def _place(matrix: Matrix, start: int, values: csr_array, wrong: Array) -> str:
    entry = int(wrong.argmax())
    cell = start + int(np.searchsorted(values.indptr, entry, side="right")) - 1
    gene = next(iter(matrix.names.values()))[values.indices[entry]]
    return (
        f"{matrix.label}: cell {matrix.barcodes(cell, cell + 1)[0]!r} (number {cell + 1:,}) has "
        f"{values.data[entry]:.6g} for {gene!r}"
    )


def _whole(values: Array) -> Array:
    return np.asarray(values == np.rint(values))


def _constant(totals: list[float]) -> bool:
    return len(totals) >= _ENOUGH_CELLS and max(totals) < 1.01 * min(totals)


def _have_one_total(cells: list[Array]) -> bool:
    return _constant([cell.sum() for cell in cells])


def _are_whole(cells: list[Array]) -> bool:
    values = np.concatenate(cells)
    counts = np.rint(values)
    return bool(counts.min() == 1 and (abs(values - counts) < 0.002 * (1 + counts)).all())


def _are_multiples(cells: list[Array]) -> bool:
    """Whether a cell's least values are 1, 2, 3... times one count's worth."""
    least = [values for cell in cells if len(values := np.unique(cell)[:5]) > 1]
    ratios = [values / values[0] for values in least]
    fits = [ratio[1] > 1.5 and abs(ratio - np.rint(ratio)).max() <= 0.05 for ratio in ratios]
    # Where the least count is not 1, a cell may fail.
    small = sum(ratio[1] < 10 for ratio in ratios)
    return len(fits) >= _ENOUGH_CELLS and min(sum(fits), small) >= 0.9 * len(fits)
