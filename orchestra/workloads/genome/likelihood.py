"""What a worker computes for a batch of windows: the terms of scores, and a track's values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orchestra.workloads.genome.branching import logits_from
from orchestra.workloads.genome.layers import as_read, complement, is_base
from orchestra.workloads.genome.settings import GenomeModel
from orchestra.workloads.genome.tiles import Reading
from orchestra.workloads.genome.tokens import LETTERS, LOGITS, MASK, PAD, UNK, A, T
from orchestra.workloads.genome.windows import Masked, Pair

_PADDING, _MASKED = " ", "?"
_OWN = {ord(_PADDING): PAD, ord(_MASKED): MASK}
_TOKENS = bytes((LETTERS | _OWN).get(byte, UNK) for byte in range(256))


def pair_terms(model: torch.nn.Module, pairs: Sequence[Pair], device: torch.device) -> Tensor:
    """What precedes the first difference cancels, so it is read once and left out of the sums."""
    refs = {letters: n for n, letters in enumerate(dict.fromkeys(pair.ref for pair in pairs))}
    tokens = _encoded([*refs, *(pair.alt for pair in pairs)], device)
    parents = torch.tensor([refs[pair.ref] for pair in pairs], device=device)
    differs = (tokens[len(refs) :] != tokens[parents]).any(0)
    first = max(0, int(differs.int().argmax()) - 1)
    inputs, targets = tokens[:, : max(1, tokens.shape[1] - 1)], tokens[:, first + 1 :]
    # Float32 would lose the difference of the sums.
    logits = logits_from(model, inputs, parents, first).double()
    each = logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
    sums = (each * is_base(targets)).sum(1, keepdim=True)
    return sums[len(refs) :] - sums[parents]


def masked_terms(
    kind: GenomeModel, model: torch.nn.Module, rows: Sequence[Masked], device: torch.device
) -> Tensor:
    """Averaged over both strands. The alleles of one site share their passes."""
    windows: dict[str, int] = {}
    own = [windows.setdefault(row.before + _MASKED + row.after, len(windows)) for row in rows]
    tokens = _encoded(list(windows), device)
    logs = _masked_logits(kind, model, tokens)[tokens == MASK].double().log_softmax(-1)
    if kind.architecture != "caduceus-ps":  # Its two strands agree by construction.
        other = complement(_encoded([letters[::-1] for letters in windows], device))
        paired = complement(torch.arange(LOGITS, device=device))
        logits = _masked_logits(kind, model, other)[other == MASK][:, paired]
        logs = (logs + logits.double().log_softmax(-1)) / 2
    bases = _encoded([(row.alt or _PADDING) + (row.ref or _PADDING) for row in rows], device)
    terms = logs[own].gather(1, bases) * is_base(bases)
    return terms[:, :1] - terms[:, 1:]


def track_values(
    kind: GenomeModel,
    most_places: int,
    model: torch.nn.Module,
    readings: Sequence[Reading],
    device: torch.device,
) -> Tensor:
    """Each place's log-likelihood and entropy in turn. They are NaN where there is none."""
    tokens = _encoded([one.letters for one in readings], device)
    ranges = [(one.places.start, one.places.step, len(one.places)) for one in readings]
    first, step, count = torch.tensor(ranges, device=device).T[..., None]
    numbers = torch.arange(most_places, device=device)
    places = (first + step * numbers) * (numbers < count)
    rows = torch.arange(len(tokens), device=device)[:, None].expand_as(places)
    wanted = (numbers < count) & is_base(tokens[rows, places]) & (places >= kind.is_causal)
    values = torch.full((*places.shape, 2), torch.nan, device=device)
    if wanted.any():  # An assembly's gaps take no time.
        rows, places = rows[wanted], places[wanted]
        targets = tokens[rows, places]
        if kind.is_causal:
            logits = model(tokens)[rows, places - 1].float()
        else:
            tokens[rows, places] = MASK
            logits = _masked_logits(kind, model, tokens)[rows, places].float()
        if not logits.isfinite().all():
            raise FloatingPointError("the model's output is not finite")
        entropy = torch.special.entr(logits[:, A : T + 1].softmax(-1)).sum(-1, keepdim=True)
        values[wanted] = torch.cat([logits.log_softmax(-1).gather(1, targets[:, None]), entropy], 1)
    return values.flatten(1)


def _masked_logits(kind: GenomeModel, model: torch.nn.Module, tokens: Tensor) -> Tensor:
    logits: Tensor = model(as_read(tokens, kind), tokens != PAD)
    return logits


def _encoded(windows: Sequence[str], device: torch.device) -> Tensor:
    length = max(map(len, windows))
    letters = "".join(window.ljust(length, _PADDING) for window in windows)
    tokens = torch.frombuffer(bytearray(letters.encode().translate(_TOKENS)), dtype=torch.uint8)
    return tokens.to(device).long().view(-1, length)
