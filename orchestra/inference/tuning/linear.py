"""The linear model that a fine-tuning has to beat. Validation chooses its features and penalty."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestra.inference.tuning.task import LABELS, LARGEST_LOGIT, NUMBER, Task

_STRENGTHS = 2 * 10.0 ** np.arange(-4, 0.5, 0.5)
_NOISE = 0.01
"""Of the penalties that score within this of the best, the middle one is taken."""
Array = NDArray[Any]
Features = Mapping[str, Array]


@dataclass(frozen=True)
class Linear:
    kind: str
    """Of the features that it takes."""
    weights: Array
    bias: Array

    def __call__(self, features: Array) -> Array:
        outputs: Array = (features @ self.weights + self.bias).astype(np.float32)
        return outputs


def fit_linear(
    task: Task, train: Features, targets: Array, valid: Features, score: Callable[[Array], float]
) -> Linear:
    """`score` judges outputs for the validation items."""
    found = []
    for kind, features in train.items():
        centre, spread = features.mean(0), features.std(0)
        spread[spread < 1e-12] = 1
        # Standardising each feature suits some data, and drowns sparse data in noise.
        for scale in spread, np.full_like(spread, np.median(spread)):
            scaled, tried = (features - centre) / scale, list[tuple[float, Linear]]()
            for strength in _STRENGTHS:
                weights, bias = _fit(task, scaled, targets, strength)
                weights = weights / scale[:, None]
                linear = Linear(kind, weights, bias - centre @ weights)
                tried.append((score(linear(valid[kind])), linear))
                best = max(own for own, _ in tried)
                if tried[-1][0] < best - _NOISE:
                    break
            level = [linear for own, linear in tried if own >= best - _NOISE]
            found.append((best, level[len(level) // 2]))
    return max(found, key=lambda one: one[0])[1]


def _fit(task: Task, features: Array, targets: Array, strength: float) -> tuple[Array, Array]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    if task.kind in (NUMBER, LABELS):  # One solution serves any number of labels.
        values = targets.reshape(len(targets), -1).astype(np.float32)
        values = 4 * (values - 0.5) if task.kind == LABELS else values
        ridge = Ridge(1 / strength).fit(features, values)
        return ridge.coef_.reshape(task.outputs, -1).T, np.atleast_1d(ridge.intercept_)
    weights = np.zeros((features.shape[1], task.outputs))
    bias, seen = np.full(task.outputs, -1e3 * LARGEST_LOGIT), np.unique(targets)
    bias[seen] = 0
    if len(seen) > 1:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            fitted = LogisticRegression(C=strength, max_iter=200).fit(features, targets)
        own = seen[-len(fitted.coef_) :]  # Of two classes, only the second has weights.
        weights[:, own], bias[own] = fitted.coef_.T, fitted.intercept_
    return weights, bias
