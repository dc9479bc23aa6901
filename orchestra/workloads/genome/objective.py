"""What is predicted: the next base, or masked bases. Only A, C, G and T are ever targets."""

from typing import Any

import torch
from torch import Tensor

from orchestra import Batch, Mean
from orchestra.workloads.genome import markov
from orchestra.workloads.genome.layers import as_read, complement, is_base
from orchestra.workloads.genome.settings import GenomeModel, GenomeObjective
from orchestra.workloads.genome.tokens import MASK, PAD, VOCABULARY


def next_base(model: Any, batch: Batch, settings: GenomeObjective) -> dict[str, Mean]:
    tokens, weights = _strand(batch, settings)
    return {"loss": _mean(_cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]), weights[:, 1:])}


def masked_bases(
    model: Any, batch: Batch, settings: GenomeObjective, kind: GenomeModel
) -> dict[str, Mean]:
    tokens, weights = _strand(batch, settings)
    real = tokens != PAD
    selected, hidden, replaced = _select(batch, real, settings)
    noise = (batch.uniform(tokens.shape[1:]) * len(VOCABULARY)).long()
    inputs = as_read(tokens, kind).masked_fill(hidden, MASK)
    losses = _cross_entropy(model(torch.where(replaced, noise, inputs), real), tokens)
    published = _mean(losses, weights * selected)
    if batch.training:
        return {"loss": published}
    # A target that is left visible gives its answer away, which no baseline could match.
    return {"loss": _mean(losses, weights * hidden), "selected_loss": published}


def markov_baselines(
    batch: Batch, settings: GenomeObjective, counts: Any, masked: bool
) -> dict[str, Mean]:
    tokens, weights = _strand(batch, settings)
    if masked:
        weights = weights * _select(batch, tokens != PAD, settings)[1]
    else:
        weights[:, 0] = 0
    return {
        f"markov_{order}": _mean(torch.from_numpy(losses).to(weights.device), weights)
        for order, losses in markov.losses(counts, tokens.cpu().numpy()).items()
    }


def _strand(batch: Batch, settings: GenomeObjective) -> tuple[Tensor, Tensor]:
    """The tokens, and each one's weight as a target."""
    tokens = batch["tokens"].long()
    weights = is_base(tokens).float()
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    if settings.repeat_weight != 1:
        repeats = batch["soft_mask"][:, positions // 8] >> (positions % 8) & 1
        weights = torch.where(repeats.bool(), weights * settings.repeat_weight, weights)
    if settings.reverse_complement and batch.training:
        real = tokens != PAD
        turned = real & (batch.uniform()[:, None] < 0.5)
        # Only the bases turn; the padding stays on the right.
        order = torch.where(turned, real.sum(1, keepdim=True) - 1 - positions, positions)
        tokens = torch.where(turned, complement(tokens), tokens).gather(1, order)
        weights = weights.gather(1, order)
    return tokens, weights


def _select(batch: Batch, real: Tensor, settings: GenomeObjective) -> tuple[Tensor, Tensor, Tensor]:
    """The selected positions; the 80% of them that are hidden; the 10% that are replaced."""
    draw = (batch.uniform(real.shape[1:]) / settings.mask_fraction).masked_fill(~real, 1)
    return draw < 1, draw < 0.8, (draw >= 0.8) & (draw < 0.9)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return -logits.float().log_softmax(-1).gather(-1, targets[..., None])[..., 0]


def _mean(losses: Tensor, weights: Tensor) -> Mean:
    return Mean((losses * weights).sum(), weights.sum())
