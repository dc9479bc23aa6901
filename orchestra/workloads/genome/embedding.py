"""A window of bases as a vector: from the model, and without one."""

from typing import Any

from torch import Tensor

from orchestra.workloads.genome.layers import is_base
from orchestra.workloads.genome.tokens import PAD, A, N

WORD = 4


def mean_state(model: Any, tokens: Tensor, architecture: str) -> Tensor:
    """The final norm's mean over the bases. Caduceus-PS gives both strands the same one."""
    tokens = tokens[:, : int((tokens != PAD).sum(1).max())].long()
    real = tokens != PAD
    if architecture == "hyenadna":
        states: Tensor = model.hidden_states(tokens)
    else:  # As in training, N is read as [PAD].
        states = model.hidden_states(tokens.masked_fill(tokens == N, PAD), real)
    mean = states.float().masked_fill(~real[..., None], 0).sum(1) / real.sum(1, keepdim=True)
    if architecture != "caduceus-ps":
        return mean
    given, other = mean.chunk(2, dim=-1)
    return (given + other.flip(-1)) / 2


def word_frequencies(tokens: Tensor) -> Tensor:
    """The share of each word of four bases, among those that have only A, C, G and T."""
    counts = tokens.new_zeros(len(tokens), 4**WORD).float()
    if tokens.shape[1] < WORD:
        return counts
    words = tokens.long().unfold(1, WORD, 1)
    known = is_base(words).all(-1)
    numbers = ((words - A) * words.new_tensor([4**place for place in range(WORD)])).sum(-1)
    counts.scatter_add_(1, numbers * known, known.float())
    return counts / known.sum(1, keepdim=True).clamp(min=1)
