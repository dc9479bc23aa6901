"""A test's figures for several predictors, with the intervals of a bootstrap."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from orchestra.inference.tuning import objective
from orchestra.inference.tuning.split import Numbers, numbered
from orchestra.inference.tuning.task import CLASS, LABELS, NUMBER, TEXT, Task
from orchestra.inference.tuning.text import error_sums
from orchestra.runs.progress import metric_name

MODEL, CONSTANT, SIMPLE = "model", "constant", "simple_features"
_RESAMPLES, _MOST_BYTES, _MOST_BUCKETS, _FEWEST_UNITS = 1000, 1 << 26, 1000, 20
_MOST_POINTS, _MOST_CLASSES_SHOWN = 500, 200
Array = NDArray[Any]


def sums_of(task: Task, outputs: Array, targets: Array) -> Array:
    if task.kind == TEXT:
        return error_sums(outputs, targets)
    tensors = torch.tensor(outputs), torch.tensor(targets), torch.ones(len(targets))
    return objective.sums(task, *tensors).numpy()


class Scores:
    """Items are summed into buckets, which the bootstrap draws. A unit lies in one bucket."""

    def __init__(self, task: Task, units: Numbers, seed: int) -> None:
        self._task, self._random = task, np.random.default_rng(seed)
        units = numbered(units)
        if units.max() + 1 < _FEWEST_UNITS:
            units = np.arange(len(units))
        size = 8 * task.outputs * (2048 if task.kind == LABELS else task.outputs)
        self._count = min(units.max() + 1, _MOST_BUCKETS, max(_FEWEST_UNITS, _MOST_BYTES // size))
        self._buckets = self._random.permutation(units.max() + 1)[units] % self._count
        self._sums: dict[str, Array] = {}
        self._kept: dict[str, list[tuple[Array, Array]]] = defaultdict(list)

    def add(self, predictor: str, items: slice, outputs: Array, targets: Array) -> None:
        buckets = self._buckets[items]
        for bucket in np.unique(buckets):
            own = sums_of(self._task, outputs[buckets == bucket], targets[buckets == bucket])
            if predictor not in self._sums:
                self._sums[predictor] = np.zeros((self._count, *own.shape))
            self._sums[predictor][bucket] += own
        if not self._task.by_position:  # Ranks are not sums.
            self._kept[predictor].append((outputs, targets))

    def result(self) -> dict[str, Any]:
        task, figures = self._task, {name: self._figures(name) for name in self._sums}
        draws = self._random.multinomial(self._count, [1 / self._count] * self._count, _RESAMPLES)
        drawn = {
            name: np.array([task.figures(np.tensordot(one, sums, 1))[task.metric] for one in draws])
            for name, sums in self._sums.items()
        }
        rival = max(
            drawn.keys() - {MODEL}, key=lambda n: (task.sign * figures[n][task.metric], n == SIMPLE)
        )
        low, high = _interval(task.sign * (drawn[MODEL] - drawn[rival]))
        outcome = "won" if low > 0 else "lost" if high < 0 else "level"
        own, interval = figures.pop(MODEL), _interval(drawn[MODEL])
        scores = own[task.metric], figures[rival][task.metric]
        return {
            "chosen_by": task.metric,
            **own,
            "interval": interval,
            "baselines": figures,
            "outcome": outcome,
            "verdict": _verdict(task, outcome, rival, *scores),
            **self._picture(),
        }

    def _figures(self, predictor: str) -> dict[str, float]:
        from scipy.stats import spearmanr
        from sklearn.metrics import roc_auc_score

        task = self._task
        figures = task.figures(self._sums[predictor].sum(0))
        if task.by_position or (task.kind == CLASS and task.outputs > 2):
            return figures
        outputs, targets = self._all(predictor)
        if task.kind == NUMBER:
            varies = np.ptp(outputs) > 0 and np.ptp(targets) > 0
            return figures | {
                "spearman": float(spearmanr(outputs[:, 0], targets)[0]) if varies else 0.0
            }
        if task.kind == CLASS:
            outputs, targets = np.diff(outputs.astype(np.float64)), targets[:, None]
        pairs = zip(targets.T, outputs.T, strict=True)
        areas = [roc_auc_score(true, given) for true, given in pairs if np.ptp(true)]
        return figures | {"auroc": float(np.mean(areas)) if areas else 0.5}

    def _all(self, predictor: str) -> tuple[Array, Array]:
        outputs, targets = zip(*self._kept[predictor], strict=True)
        return np.concatenate(outputs), np.concatenate(targets)

    def _picture(self) -> dict[str, Any]:
        """What the report draws."""
        task = self._task
        if task.kind == NUMBER:
            outputs, targets = self._all(MODEL)
            points = np.column_stack([targets, outputs[:, 0]]) * task.deviation + task.mean
            return {"points": points[:: 1 + (len(points) - 1) // _MOST_POINTS].tolist()}
        if task.kind in (LABELS, TEXT) or task.outputs > _MOST_CLASSES_SHOWN:
            return {"classes": task.classes}
        return {"classes": task.classes, "matrix": self._sums[MODEL].sum(0).astype(int).tolist()}


def _interval(values: Array) -> list[float]:
    return [float(one) for one in np.percentile(values, [2.5, 97.5])]


def _verdict(task: Task, outcome: str, rival: str, own: float, theirs: float) -> str:
    simple = "the nearest training item by" if task.kind == TEXT else "a linear model on"
    other = f"{simple} simple features" if rival == SIMPLE else "a constant prediction"
    metric, lead = metric_name(task.metric), task.sign * (own - theirs)
    if outcome == "lost":
        return f"The tuned model loses to {other}: {metric} {own:.3f} against {theirs:.3f}."
    if outcome == "won":
        return f"The tuned model beats {other}: {metric} {own:.3f} against {theirs:.3f}."
    side = "ahead of" if lead > 0 else "behind" if lead < 0 else "level with"
    return (
        f"The tuned model is {side} {other}, {metric} {own:.3f} against {theirs:.3f}, but this "
        "test cannot tell the two apart."
    )
