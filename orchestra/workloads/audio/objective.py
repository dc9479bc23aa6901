"""Predicting a later frame: the loss, its baselines, and how the codebook is used."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestra import Batch, Mean, MetricState
from orchestra.workloads.audio.model import APC, valid_frames, without_padding


class CodebookUse(MetricState):
    """How often each code was chosen, on frames that are not padding."""

    def __init__(self, codes: Tensor, length: Tensor, size: int) -> None:
        weights = valid_frames(length, codes.shape[1]).flatten().long()
        super().__init__(counts=codes.new_zeros(size).index_add_(0, codes.flatten(), weights))

    def compute(self) -> dict[str, Any]:
        counts = np.asarray(self.arrays["counts"], np.float64)
        shares = counts[counts > 0] / counts.sum()
        perplexity = float(np.exp(-(shares * np.log(shares)).sum()))
        return {"used": len(shares), "size": len(counts), "perplexity": perplexity}


def predict_ahead(
    model: APC, batch: Batch, ahead: int, codes: int | None
) -> dict[str, MetricState]:
    features, length = _trimmed(batch)
    uniform = batch.uniform((features.shape[1], codes)) if codes and batch.training else None
    output = model(features, length, uniform)
    metrics: dict[str, MetricState] = {"loss": _l1(output.prediction, features, length, ahead)}
    if codes:
        metrics["codebook"] = CodebookUse(output.codes, length, codes)
    return metrics


def baselines(batch: Batch, ahead: int) -> dict[str, MetricState]:
    features, length = _trimmed(batch)
    return {
        "copy": _l1(features, features, length, ahead),
        "zero": _l1(torch.zeros_like(features), features, length, ahead),
    }


def _trimmed(batch: Batch) -> tuple[Tensor, Tensor]:
    length = batch["length"]
    return without_padding(batch["features"][:, : int(length.max())], length), length


def _l1(prediction: Tensor, features: Tensor, length: Tensor, ahead: int) -> Mean:
    error = (prediction[:, :-ahead].float() - features[:, ahead:]).abs().sum(-1)
    has_target = valid_frames(length - ahead, error.shape[1])
    return Mean((error * has_target).sum(), has_target.sum() * features.shape[-1])
