"""Masking, losses and the per-gene frequency baseline, for bins and for ranks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from orchestra import Batch, Confusion, Mean, MetricState
from orchestra.workloads.expression.tokens import BIN_MASK, BINS, FIRST_GENE, PAD, RANK_MASK

_HIDDEN_SHARE = 0.9
_RANK_MASK_SHARE = 0.8
_BIN_NAMES = [str(level) for level in range(1, BINS)]


@dataclass(frozen=True)
class Masked:
    tokens: Tensor
    inputs: Tensor
    chosen: Tensor
    hidden: Tensor
    """The chosen positions whose token the model cannot see."""

    def scored(self, training: bool) -> tuple[Tensor, Tensor]:
        """Each cell's scored positions, filled up with others to one length; and which count."""
        wanted = self.chosen if training else self.hidden
        at = (~wanted).argsort(stable=True)[:, : max(1, int(wanted.sum(1).max()))]
        return at, wanted.gather(1, at)


class Objective(ABC):
    """Training scores every chosen position, as published. All else scores hidden ones alone."""

    def __init__(self, fraction: float, frequencies: Any, first: int = FIRST_GENE) -> None:
        self.fraction, self._first = fraction, first
        self._guess = self._log_probabilities(torch.tensor(frequencies, dtype=torch.float32))

    @abstractmethod
    def mask(self, batch: Batch) -> Masked: ...

    @abstractmethod
    def step(self, model: Any, batch: Batch) -> dict[str, MetricState]: ...

    @abstractmethod
    def baseline(self, batch: Batch) -> Mean: ...

    @abstractmethod
    def _log_probabilities(self, counts: Tensor) -> Tensor: ...

    def guess(self, like: Tensor) -> Tensor:
        """The baseline's log-probabilities, on the same device as `like`."""
        self._guess = self._guess.to(like.device)
        return self._guess


class MaskedBins(Objective):
    def mask(self, batch: Batch) -> Masked:
        tokens = batch["tokens"].long()
        expressed = tokens != 0
        # 0.07 * 100 is a little over 7.
        wanted = (expressed.sum(1, keepdim=True).double() * self.fraction - 1e-9).ceil()
        order = batch.uniform(tokens.shape[1:]).masked_fill(~expressed, 2).argsort(stable=True)
        first = torch.arange(tokens.shape[1], device=tokens.device) < wanted
        chosen = torch.zeros_like(expressed).scatter(1, order, first)
        hidden = chosen & (batch.uniform(tokens.shape[1:]) < _HIDDEN_SHARE)
        return Masked(tokens, tokens.masked_fill(hidden, BIN_MASK), chosen, hidden)

    def step(self, model: Any, batch: Batch) -> dict[str, MetricState]:
        masked = self.mask(batch)
        at, scored = masked.scored(batch.training)
        tokens, hidden = masked.tokens.gather(1, at), masked.hidden.gather(1, at)
        logits = model(masked.inputs, at).float()
        losses = cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
        predicted = logits[..., 1:BINS].argmax(-1) + 1
        metrics: dict[str, MetricState] = {
            "loss": _mean(losses.view_as(tokens), scored),
            "accuracy": _mean(predicted == tokens, hidden),
        }
        if not batch.training:
            guessed = self.guess(tokens).argmax(-1)[at]
            metrics["baseline_accuracy"] = _mean(guessed == tokens, hidden)
            metrics["confusion"] = Confusion(predicted - 1, tokens - 1, _BIN_NAMES, mask=hidden)
        return metrics

    def baseline(self, batch: Batch) -> Mean:
        masked = self.mask(batch)
        return _mean(-self.guess(masked.tokens).T.gather(0, masked.tokens), masked.hidden)

    def _log_probabilities(self, counts: Tensor) -> Tensor:
        """Each gene's own levels, and one more cell spread like all genes'. No target is 0."""
        counts = torch.nn.functional.pad(counts, (0, 0, 0, 1))
        overall = counts.sum(0) + 1
        overall[0] = 0
        smoothed = counts + overall / overall.sum()
        return (smoothed / smoothed.sum(1, keepdim=True)).log()


class MaskedRanks(Objective):
    def mask(self, batch: Batch) -> Masked:
        # Waiting for the longest length costs less than attending over padding.
        tokens = batch["tokens"][:, : int(batch["length"].max())].long()
        choice, fate, stand_in = (batch.uniform(tokens.shape[1:]) for _ in range(3))
        chosen = (tokens >= self._first) & (choice < self.fraction)
        hidden = chosen & (fate < _HIDDEN_SHARE)
        random_genes = self._first + (stand_in * (len(self._guess) - self._first)).long()
        replacement = torch.where(fate < _RANK_MASK_SHARE, RANK_MASK, random_genes)
        return Masked(tokens, torch.where(hidden, replacement, tokens), chosen, hidden)

    def step(self, model: Any, batch: Batch) -> dict[str, MetricState]:
        masked = self.mask(batch)
        at, among = masked.scored(batch.training)
        scored = among.nonzero(as_tuple=True)
        targets, hidden = (one.gather(1, at)[scored] for one in (masked.tokens, masked.hidden))
        logits = model.predict(model.encode(masked.inputs, at)[scored]).float()
        metrics: dict[str, MetricState] = {
            "loss": Mean(cross_entropy(logits, targets, reduction="sum"), (targets != PAD).sum()),
            "accuracy": _mean(logits.argmax(-1) == targets, hidden),
        }
        if not batch.training:
            metrics["baseline_accuracy"] = _mean(self.guess(targets).argmax() == targets, hidden)
        return metrics

    def baseline(self, batch: Batch) -> Mean:
        masked = self.mask(batch)
        return _mean(-self.guess(masked.tokens)[masked.tokens], masked.hidden)

    def _log_probabilities(self, counts: Tensor) -> Tensor:
        smoothed = counts + 1
        smoothed[: self._first] = 0
        return (smoothed / smoothed.sum()).log()


def _mean(values: Tensor, where: Tensor) -> Mean:
    return Mean(values.masked_fill(~where, 0).sum(), where.sum())
