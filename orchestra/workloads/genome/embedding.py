"""A window of bases as a vector: from the model, and without one."""

from typing import Any

from torch import Tensor

from orchestra import Positions
from orchestra.workloads.genome.layers import as_read, is_base
from orchestra.workloads.genome.settings import GenomeModel
from orchestra.workloads.genome.tokens import PAD, A

WORD = 4


def base_states(model: Any, tokens: Tensor, kind: GenomeModel) -> Positions:
    """The final norm's output. Caduceus-PS has the other strand's beside it."""
    tokens = tokens[:, : int((tokens != PAD).sum(1).max())].long()
    real = tokens != PAD
    if kind.is_causal:
        return Positions(model.hidden_states(tokens), real)
    return Positions(model.hidden_states(as_read(tokens, kind), real), real)


def mean_state(model: Any, tokens: Tensor, kind: GenomeModel) -> Tensor:
    """Their mean over the bases. Caduceus-PS gives both strands the same one."""
    mean = base_states(model, tokens, kind).mean()
    if kind.architecture != "caduceus-ps":
        return mean
    given, other = mean.chunk(2, dim=-1)
    return (given + other.flip(-1)) / 2


def one_hot(tokens: Tensor) -> Tensor:
    return (tokens[..., None] == tokens.new_tensor(range(A, A + 4))).float()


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
