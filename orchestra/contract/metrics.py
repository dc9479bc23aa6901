"""Metric states: small arrays that merge by addition, so that nothing is ever gathered."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self


class MetricState(ABC):
    """Named arrays of a fixed size. Subclass it, and pass the arrays to this constructor."""

    arrays: dict[str, Any]

    def __init__(self, **arrays: Any) -> None:
        self.arrays = arrays

    @abstractmethod
    def compute(self) -> Any:
        """The metric, as JSON values. By now `self.arrays` holds numpy sums over all rows."""

    def __add__(self, other: Self) -> Self:
        merged = copy.copy(self)
        merged.arrays = {name: array + other.arrays[name] for name, array in self.arrays.items()}
        return merged

    def _convert(self, function: Callable[[Any], Any]) -> Self:
        converted = copy.copy(self)
        converted.arrays = {name: function(array) for name, array in self.arrays.items()}
        return converted


class Mean(MetricState):
    """A sum over targets, and how many there were. Weights make the count fractional."""

    def __init__(self, total: Any, count: Any) -> None:
        super().__init__(total=total, count=count)

    def compute(self) -> float:
        count = float(self.arrays["count"])
        return float(self.arrays["total"]) / count if count else math.nan


class Confusion(MetricState):
    """Counts of each true class (rows) against each predicted one (columns).

    `predicted` and `target` are tensors of class indices, and `classes` is a number or names.
    Positions where `mask` is false are left out.
    """

    def __init__(
        self, predicted: Any, target: Any, classes: int | Sequence[str], *, mask: Any = None
    ) -> None:
        self._classes = list(map(str, range(classes) if isinstance(classes, int) else classes))
        size = len(self._classes)
        cells = (target.long() * size + predicted.long()).flatten()
        weights = cells.new_ones(cells.shape) if mask is None else mask.flatten().long()
        # Unlike bincount, this needs no synchronisation with the device.
        counts = cells.new_zeros(size * size).index_add_(0, cells * weights, weights)
        super().__init__(counts=counts.view(size, size))

    def compute(self) -> dict[str, Any]:
        counts = self.arrays["counts"]
        right = counts.diagonal()

        def share(wholes: Any) -> dict[str, float]:
            return {
                name: float(part / whole) if whole else math.nan
                for name, part, whole in zip(self._classes, right, wholes, strict=True)
            }

        return {
            **class_figures(counts),
            "precision": share(counts.sum(0)),
            "recall": share(counts.sum(1)),
            "matrix": counts.astype("int64").tolist(),
        }


def class_figures(counts: Any) -> dict[str, float]:
    """Of a confusion matrix. A class that is neither true nor predicted has no F1."""
    counts = counts.astype("float64")
    right, true, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)
    total, both = true.sum(), true + predicted
    scores = 2 * right[both > 0] / both[both > 0]
    spread = ((total - true) @ true) * ((predicted.sum() - predicted) @ predicted)
    covariance = right.sum() * total - true @ predicted
    return {
        "accuracy": Mean(right.sum(), total).compute(),
        "macro_f1": Mean(scores.sum(), len(scores)).compute(),
        "mcc": float(covariance / math.sqrt(spread)) if spread > 0 else 0.0,
    }
