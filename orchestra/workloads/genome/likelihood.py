"""A substitution's log-likelihood ratio under a causal or a masked model."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from orchestra import ConfigError
from orchestra.workloads.genome.alleles import Substitution
from orchestra.workloads.genome.layers import as_read, complement, is_base
from orchestra.workloads.genome.reference import Reference
from orchestra.workloads.genome.settings import GenomeModel
from orchestra.workloads.genome.tokens import LETTERS, MASK, UNK

_TOKENS = bytes(LETTERS.get(byte, UNK) for byte in range(256))


class _Site(NamedTuple):
    contig: int
    position: int


class Scorer:
    def __init__(
        self, model: torch.nn.Module, kind: GenomeModel, window: int, device: torch.device
    ) -> None:
        self._model, self._kind = model.to(device), kind
        self._window, self._device = window, device

    @torch.inference_mode()
    def score(
        self, substitutions: Iterable[Substitution], reference: Reference
    ) -> dict[Substitution, float]:
        """One batch. Only a contig shorter than the window needs a call of its own."""
        by_length = defaultdict(list)
        for one in dict.fromkeys(substitutions):
            by_length[min(self._window, reference.lengths[one.contig])].append(one)
        scores: dict[Substitution, float] = {}
        try:
            for length, group in by_length.items():
                scores |= zip(group, self._ratios(group, length, reference).tolist(), strict=True)
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"{self._device} ran out of memory on windows of {self._window:,} bases. "
                "Lower the batch size or the window."
            ) from None
        return scores

    def _ratios(self, group: list[Substitution], length: int, reference: Reference) -> Tensor:
        # The alleles of one site share the passes that do not depend on them.
        sites: dict[_Site, int] = {}
        rows = [sites.setdefault(_Site(one.contig, one.position), len(sites)) for one in group]
        letters, offsets = "", []
        for contig, position in sites:
            start = max(0, min(position - length // 2, reference.lengths[contig] - length))
            letters += reference.letters(contig, start, start + length)
            offsets.append(position - start)
        windows = self._encode(letters).view(-1, length)
        at, row = (torch.tensor(values, device=self._device) for values in (offsets, rows))
        alt = self._encode("".join(one.alt for one in group))
        if self._kind.is_causal:
            changed = windows[row].scatter(1, at[row, None], alt[:, None])
            before = self._log_likelihood(windows)
            after = torch.cat([self._log_likelihood(part) for part in changed.split(len(windows))])
            return after - before[row]
        logits = self._masked_logits(windows, at)
        return logits[row, alt] - logits[row, windows[row, at[row]]]

    def _encode(self, letters: str) -> Tensor:
        tokens = bytearray(letters.encode().translate(_TOKENS))
        return torch.frombuffer(tokens, dtype=torch.uint8).to(self._device).long()

    def _log_likelihood(self, windows: Tensor) -> Tensor:
        """Of each A, C, G and T after the first position. Float32 would lose the difference."""
        logits, targets = self._model(windows)[:, :-1].double(), windows[:, 1:]
        each: Tensor = logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        return (each * is_base(targets)).sum(1)

    def _masked_logits(self, windows: Tensor, at: Tensor) -> Tensor:
        """At each window's masked site, averaged over both strands."""
        inputs = as_read(windows, self._kind).scatter(1, at[:, None], MASK)
        real = torch.ones_like(inputs, dtype=torch.bool)
        rows = torch.arange(len(inputs), device=self._device)
        given: Tensor = self._model(inputs, real)[rows, at]
        if self._kind.architecture == "caduceus-ps":  # Its two strands agree by construction.
            return given
        other: Tensor = self._model(complement(inputs).flip(1), real).flip(1)[rows, at]
        paired = complement(torch.arange(given.shape[1], device=self._device))
        return (given + other[:, paired]) / 2
