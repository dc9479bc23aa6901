"""Each task's loss, and the sums from which its metrics come."""

import torch
from torch import Tensor
from torch.nn import functional

from orchestra.inference.tuning.task import (
    IGNORED,
    LABELS,
    LARGEST_LOGIT,
    NUMBER,
    POSITIONS,
    SCORE_BINS,
    Task,
)


def loss(task: Task, outputs: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """A total and its count."""
    if task.kind == NUMBER:
        return ((outputs[:, 0] - target) ** 2 * weight).sum(), weight.sum()
    weights = class_weights(task).to(outputs.device, non_blocking=True)
    if task.kind == LABELS:
        losses = functional.binary_cross_entropy_with_logits(
            outputs, target.float(), pos_weight=weights, reduction="none"
        )
        return (losses.mean(1) * weight).sum(), weight.sum()
    outputs, target, weight = _as_classes(task, outputs, target, weight)
    weight = weight * weights[target]
    return (
        functional.cross_entropy(outputs, target, reduction="none") * weight
    ).sum(), weight.sum()


def class_weights(task: Task) -> Tensor:
    """Halfway to equal classes, in logarithms: a rare one counts, and its odds stay near true."""
    shares = torch.tensor(task.shares).clamp(1e-6, 1 - 1e-6)
    return ((1 - shares if task.kind == LABELS else 1) / shares).sqrt()


def constant(task: Task, target: Tensor) -> Tensor:
    """The outputs that have the least loss, of those that ignore the input."""
    if task.kind == NUMBER:
        return target.new_zeros(len(target), 1)
    shares = torch.tensor(task.shares).clamp(1e-6, 1 - 1e-6)
    odds = shares * class_weights(task) / (1 - shares if task.kind == LABELS else 1)
    leading = target.shape if task.kind == POSITIONS else target.shape[:1]
    return odds.log().to(target.device).expand(*leading, -1)


def sums(task: Task, outputs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    size, weight = task.outputs, weight.double()
    if task.kind == NUMBER:
        x, y = outputs[:, 0].double(), target.double()
        return torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y]) @ weight
    if task.kind == LABELS:
        bins = (outputs.double().nan_to_num() * (SCORE_BINS / 2 / LARGEST_LOGIT)).floor()
        bins = (bins + SCORE_BINS // 2).clamp(0, SCORE_BINS - 1).long()
        cells = (target.long() * size + torch.arange(size, device=bins.device)) * SCORE_BINS + bins
        counts = weight.new_zeros(2 * size * SCORE_BINS)
        return counts.index_add_(0, cells.flatten(), weight.repeat_interleave(size)).view(
            2, size, -1
        )
    outputs, target, weight = _as_classes(task, outputs, target, weight)
    cells = target * size + outputs.argmax(-1)
    return weight.new_zeros(size * size).index_add_(0, cells, weight).view(size, size)


def _as_classes(
    task: Task, outputs: Tensor, target: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each position counts as an item. What one of the two has beyond the other is padding."""
    if task.kind != POSITIONS:
        return outputs, target.long(), weight
    length = min(outputs.shape[1], target.shape[1])
    target = target[:, :length].long()
    weight = weight[:, None] * (target != IGNORED)
    return outputs[:, :length].flatten(0, 1), target.clamp(min=0).flatten(), weight.flatten()
