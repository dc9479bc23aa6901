"""Scores and tracks as the manual defines them, a window at a time. Only the model is shared."""

import numpy as np
import torch

from tests.genome.helpers import IDS, MASK, PAD, encode

ARCHITECTURES = ["hyenadna", "llama", "caduceus-ph", "caduceus-ps", "encoder"]


def is_causal(model):
    return getattr(model, "is_causal", type(model).__name__ == "HyenaDNA")


def other_strand(letters):
    return letters.translate(str.maketrans("ACGT", "TGCA"))[::-1]


@torch.no_grad()
def _logs(model, letters, hidden=()):
    """For each position, the log-probabilities of its token."""
    tokens = torch.tensor(encode(letters)).long()
    if is_causal(model):
        logs = model(tokens[None])[0].double().log_softmax(-1)
        return torch.cat([logs[:1] * torch.nan, logs[:-1]]).numpy()
    if type(model).__name__ == "Caduceus":
        tokens[tokens == IDS["N"]] = PAD
    tokens[list(hidden)] = MASK
    logits = model(tokens[None], torch.ones(1, len(tokens), dtype=torch.bool))[0]
    return logits.double().log_softmax(-1).numpy()


def _likelihood(model, letters, first, spare):
    if is_causal(model):
        logs = _logs(model, letters)
        return sum(logs[at, IDS[b]] for at, b in enumerate(letters) if at and b in "ACGT")
    places = [at for at in range(first, len(letters) - spare) if letters[at] in "ACGT"]
    return sum(_logs(model, letters, [at])[at, IDS[letters[at]]] for at in places)


def score(model, genome, changed, window, both_strands=False):
    """From the contig as it is and as it becomes, so that no notation plays a part."""
    after = 0
    while after < min(len(genome), len(changed)) and genome[~after] == changed[~after]:
        after += 1
    before = 0
    while before + after < min(len(genome), len(changed)) and genome[before] == changed[before]:
        before += 1
    alleles = [one[before : len(one) - after] for one in (genome, changed)]
    left = right = 0
    for _ in range(window - max(map(len, alleles))):
        if left < before and (left <= right or right == after):
            left += 1
        elif right < after:
            right += 1
    near = 0 if list(map(len, alleles)) == [1, 1] else 3
    margins = max(0, left - near), max(0, right - near)
    ref, alt = (one[before - left : len(one) - after + right] for one in (genome, changed))
    given = _likelihood(model, alt, *margins) - _likelihood(model, ref, *margins)
    if is_causal(model) and not both_strands:
        return given
    ref, alt = (_likelihood(model, other_strand(one), *margins[::-1]) for one in (ref, alt))
    return (given + alt - ref) / 2


def base_values(model, genome, at, window, both_strands=False, mask_every=None):
    """The log-likelihood and the entropy."""
    size = window // 2 if is_causal(model) or mask_every else 1
    tile, spare, found = at - at % size, window - size, []
    for is_other in (False, True) if both_strands or not is_causal(model) else (False,):
        if is_causal(model):
            start, end = (at, tile + window) if is_other else (max(0, tile - spare), at + 1)
        else:
            start = max(0, min(tile - (spare + 1) // 2, len(genome) - window))
            end = start + window
        letters, step = genome[start:end], mask_every or size
        together = [n for n in range(tile, min(tile + size, len(genome))) if (n - at) % step == 0]
        place, *hidden = (n - start for n in (at, *together) if n == at or genome[n] in "ACGT")
        if is_other:
            letters = other_strand(letters)
            place, *hidden = (len(letters) - 1 - n for n in (place, *hidden))
        if letters[place] in "ACGT" and (place or not is_causal(model)):
            logs = _logs(model, letters, hidden)[place]
            shares = np.exp(logs[7:11]) / np.exp(logs[7:11]).sum()
            found.append([logs[IDS[letters[place]]], -(shares * np.log(shares)).sum()])
    return np.mean(found, 0) if found else [np.nan, np.nan]
