"""What a tuned model predicts, and its metrics from sums that merge. This imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orchestra.config.schema import TASKS
from orchestra.contract.metrics import MetricState, class_figures

CLASS, LABELS, NUMBER, POSITIONS, TEXT = TASKS
TARGET, WEIGHT = "finetune_target", "finetune_weight"
"""The columns that a fine-tuning adds to the rows."""
IGNORED = -1
SCORE_BINS, LARGEST_LOGIT = 1024, 16.0
"""Several labels' logits are counted in bins, since their ranks cannot be summed."""


@dataclass(frozen=True)
class Task:
    kind: str
    classes: list[str] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    """Of the training targets, for each class."""
    mean: float = 0.0
    deviation: float = 1.0
    """A number is learnt in these units."""
    longest: int = 0
    """The most positions in a row, if the source tells."""
    one_length: bool = True
    """Whether every item is one row of that many."""
    letters: int = 0
    """The most in a transcript."""
    blank: int = 0
    """The class that stands for no letter."""

    @property
    def by_position(self) -> bool:
        """Whether the model has outputs for each position."""
        return self.kind in (POSITIONS, TEXT)

    @property
    def sign(self) -> int:
        """Makes the higher `metric` the better."""
        return -1 if self.kind == TEXT else 1

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    @property
    def metric(self) -> str:
        """The one that chooses the head and the checkpoint."""
        return {LABELS: "auroc", NUMBER: "pearson", TEXT: "wer"}.get(self.kind, "mcc")

    def figures(self, sums: Any) -> dict[str, float]:
        """From the sum of what `objective.sums` gave."""
        if self.kind == LABELS:
            return _label_figures(sums)
        if self.kind == TEXT:
            return {
                "wer": float(sums[0] / max(1, sums[1])),
                "cer": float(sums[2] / max(1, sums[3])),
            }
        if self.kind != NUMBER:
            return class_figures(sums)
        x, y, xx, yy, xy = sums[1:] / sums[0]
        variances = xx - x * x, yy - y * y
        varies = min(variances) > 1e-12
        return {
            "pearson": float((xy - x * y) / math.sqrt(math.prod(variances))) if varies else 0.0,
            "rmse": math.sqrt(max(0.0, xx - 2 * xy + yy)) * self.deviation,
        }


class HeadScores(MetricState):
    """Each head's sums and loss. It computes to the figures of the head that does best."""

    def __init__(self, task: Task, sums: Mapping[str, Any], losses: Mapping[str, Any]) -> None:
        self._task, self._heads = task, list(sums)
        super().__init__(**sums, **{f"{head}_loss": loss for head, loss in losses.items()})

    def compute(self) -> dict[str, Any]:
        metric = self._task.metric
        figures = {head: self._task.figures(self.arrays[head]) for head in self._heads}

        def rank(head: str) -> list[float]:
            loss = float(self.arrays[f"{head}_loss"])
            return (
                [-self._task.sign * figures[head][metric], loss]
                if math.isfinite(loss)
                else [math.inf]
            )

        best = min(self._heads, key=rank)
        others = {"heads": {head: own[metric] for head, own in figures.items()}}
        return {
            "chosen_by": metric,
            "head": best,
            **figures[best],
            **(others if self._heads[1:] else {}),
        }


def _label_figures(counts: Any) -> dict[str, float]:
    """`counts` is (absent or present, labels, bins). A label that never varies has no AUROC."""
    absent, present = counts
    pairs = absent.sum(1) * present.sum(1)
    wins = (present * (absent.cumsum(1) - absent / 2)).sum(1)
    predicted = counts[..., SCORE_BINS // 2 :].sum(2)
    both = predicted.sum(0) + present.sum(1)
    return {
        "auroc": float(np.mean(wins[pairs > 0] / pairs[pairs > 0])) if pairs.any() else 0.5,
        "macro_f1": float(np.mean(2 * predicted[1] / np.where(both > 0, both, 1))),
    }
