"""Cross-entropy on the genotype, and what class frequencies alone would score."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from orchestra import Batch, Confusion, Mean, MetricState
from orchestra.workloads.pileup.settings import GENOTYPES


def genotype_loss(
    model: torch.nn.Module, batch: Batch, class_weights: Sequence[float], counts: Any
) -> dict[str, MetricState]:
    """Weighted in training only. `counts` are the training rows of each genotype."""
    labels, logits = batch["type_label"].long(), model(batch["images"]).float()
    losses = cross_entropy(logits, labels, reduction="none")
    if batch.training:
        weights = torch.tensor(class_weights).to(labels.device, non_blocking=True)[labels]
        return {"loss": Mean((losses * weights).sum(), weights.sum())}
    predicted, rows = logits.argmax(-1), len(labels)
    commonest = {}
    if counts is not None:
        commonest["baseline_accuracy"] = Mean((labels == int(counts.argmax())).sum(), rows)
    return {
        "loss": Mean(losses.sum(), rows),
        "accuracy": Mean((predicted == labels).sum(), rows),
        **commonest,
        "confusion": Confusion(predicted, labels, GENOTYPES),
    }


def frequency_loss(batch: Batch, counts: Any) -> Mean:
    labels = batch["type_label"].long()
    smoothed = torch.tensor(counts + 1, device=labels.device)
    return Mean(-(smoothed / smoothed.sum()).log()[labels].sum(), len(labels))
