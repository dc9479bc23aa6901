"""Drawing bases from a causal model, one after another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestra import InputError
from orchestra.workloads.genome.hyena import HyenaDNA
from orchestra.workloads.genome.layers import Cache
from orchestra.workloads.genome.tokens import A
from orchestra.workloads.genome.transformer import Transformer


@dataclass(frozen=True)
class Sampler:
    model: Any
    device: torch.device
    window: int
    """The most bases that the model sees, with the one that it predicts."""
    temperature: float
    top_k: int

    def bases(
        self, prompt: Sequence[int], randoms: Sequence[np.random.Generator]
    ) -> Iterator[NDArray[np.uint8]]:
        """Without end: the next token of each sample, which draws only from its own generator."""
        context = torch.tensor(prompt[1 - self.window :], dtype=torch.uint8, device=self.device)
        context, cache = context.expand(len(randoms), -1), Cache(self.window - 1)
        while True:
            draws = np.array([random.random() for random in randoms])
            # No token stands before a row's first base, so the model has no opinion of it.
            picked = (
                self._pick(self._logits(context, cache), draws) if context.shape[1] else 4 * draws
            )
            yield (tokens := picked.astype(np.uint8) + np.uint8(A))
            context = torch.cat([context, torch.tensor(tokens, device=self.device)[:, None]], 1)
            if context.shape[1] == self.window:
                # Sliding by one base would change every position's state, and so void the cache.
                context, cache = context[:, -(self.window // 2) :], Cache(self.window - 1)

    @torch.inference_mode()
    def _logits(self, context: Tensor, cache: Cache) -> NDArray[np.float64]:
        if type(self.model) in (HyenaDNA, Transformer):  # A subclass may compute something else.
            logits = self.model.next_logits(context[:, cache.length :], cache)
        else:
            logits = self.model(context.long())[:, -1]
        of_bases: NDArray[np.float64] = logits[:, A : A + 4].cpu().double().numpy()
        if not np.isfinite(of_bases).all():
            raise InputError("The model's output is not finite. Choose an earlier checkpoint.")
        return of_bases

    def _pick(self, logits: NDArray[np.float64], draws: NDArray[np.float64]) -> NDArray[Any]:
        likeliest = np.argsort(-logits, kind="stable")[:, : self.top_k]
        if not self.temperature:
            return likeliest[:, 0]
        kept = np.take_along_axis(logits, likeliest, 1)
        with np.errstate(over="ignore"):
            totals = np.exp((kept - kept[:, :1]) / self.temperature).cumsum(1)
        ranks = (totals < draws[:, None] * totals[:, -1:]).sum(1)
        return np.take_along_axis(likeliest, ranks[:, None], 1)[:, 0]
