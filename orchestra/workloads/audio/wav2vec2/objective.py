"""Telling a masked frame's code from others of its row. No row's loss depends on another row."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from orchestra import Batch, Mean, MetricState
from orchestra.workloads.audio.settings import CODE_GROUPS, AudioObjective
from orchestra.workloads.audio.wav2vec2.model import Frames

SIMILARITY_TEMPERATURE = 0.1
_FEWEST_SPANS = 2
_MOST_LEFT_OUT = 0.5


class CodeUse(MetricState):
    """The codes that masked frames chose, and the negatives that equalled their target."""

    def __init__(self, counts: Tensor, equal: Tensor) -> None:
        left_out, frames = equal.float().mean(1).sum(), equal.new_ones(len(equal)).sum()
        chance = (~equal).sum(1).log1p().sum()
        super().__init__(counts=counts, left_out=left_out, chance=chance, frames=frames)

    def compute(self) -> dict[str, Any]:
        counts, frames = self.arrays["counts"], max(1.0, float(self.arrays["frames"]))
        shares, left_out = counts / frames, float(self.arrays["left_out"]) / frames
        entropies = -(shares * np.log(shares.clip(min=1e-30))).sum(1)
        return {
            "used": int((counts > 0).sum()),
            "size": counts.size,
            "perplexity": float(np.exp(entropies).sum()),
            "negatives_left_out": left_out,
            "chance": float(self.arrays["chance"]) / frames,
            "collapsed": left_out > _MOST_LEFT_OUT,
        }


def normalised(batch: Batch, by_row: bool) -> Tensor:
    """The samples, up to the longest row; `by_row`, with mean 0 and variance 1 in each."""
    length = batch["length"][:, None]
    samples = batch["waveform"][:, : int(length.max())] * batch["scale"][:, None].float()
    if not by_row:
        return samples
    real = torch.arange(samples.shape[1], device=samples.device) < length
    centred = (samples - (samples * real).sum(1, keepdim=True) / length) * real
    return centred / (centred.square().sum(1, keepdim=True) / length + 1e-7).sqrt()


def choose_masks(batch: Batch, real: Tensor, settings: AudioObjective) -> Tensor:
    """`(rows, frames)`: spans from distinct starts. A row shorter than a span has none."""
    span, counts = settings.mask_span, real.sum(1)
    wanted = (counts * (settings.mask_fraction / span) + batch.uniform()).clamp(min=_FEWEST_SPANS)
    fits = torch.arange(real.shape[1], device=real.device) <= (counts - span)[:, None]
    order = batch.uniform(real.shape[1:]).masked_fill(~fits, 2).argsort(stable=True).argsort()
    begun = (fits & (order < wanted.long()[:, None])).cumsum(1)
    return begun > functional.pad(begun, (span, 0))[:, :-span]


def choose_negatives(batch: Batch, masked: Tensor, count: int) -> Tensor:
    """`(rows, most masked, count)`: for a row's nth masked frame, the numbers of others."""
    sizes = masked.sum(1)
    most = max(2, int(sizes.max()))
    drawn = (batch.uniform((most, count)) * (sizes - 1).clamp(min=1)[:, None, None]).long()
    return drawn + (drawn >= torch.arange(most, device=drawn.device)[:, None])


def contrast(
    model: Any, samples: Tensor, batch: Batch, settings: AudioObjective, temperature: float
) -> dict[str, MetricState]:
    frames = Frames(batch["length"].tolist(), samples.device)
    masked = choose_masks(batch, frames.real, settings)
    negatives = choose_negatives(batch, masked, settings.negatives)
    hidden, sizes = frames.packed(masked), masked.sum(1)
    states, features = model.wav2vec2(samples, frames, hidden)
    # From here on, each row's masked frames stand first in it.
    own = (torch.arange(negatives.shape[1], device=sizes.device) < sizes[:, None]).nonzero(
        as_tuple=True
    )
    taken = hidden.nonzero()[:, 0]

    def by_row(values: Tensor) -> Tensor:
        return values.new_zeros(*negatives.shape[:2], *values.shape[1:]).index_put_(own, values)

    context = model.project_hid(states.index_select(0, taken))
    with torch.autocast(samples.device.type, enabled=False):
        logits = model.quantizer.weight_proj(features.index_select(0, taken).float())
        logits = logits.unflatten(1, (CODE_GROUPS, -1))
        noise = (
            batch.uniform((negatives.shape[1], *logits.shape[1:]))[own] if batch.training else None
        )
        chosen, codes = _chosen(logits, noise, temperature)
        book = model.quantizer.codevectors.view(CODE_GROUPS, logits.shape[2], -1)
        targets = model.project_q(torch.einsum("fgc,gcw->fgw", chosen, book).flatten(1))
        context, targets = (
            by_row(functional.normalize(one.float(), dim=1, eps=1e-8)) for one in (context, targets)
        )
        # Every pair of a row costs far less than gathering a hundred vectors for each frame.
        similar = context @ targets.mT / SIMILARITY_TEMPERATURE
        words = codes[:, 0] * logits.shape[2] + codes[:, 1]
        equal = by_row(words)[own[0][:, None], negatives[own]] == words[:, None]
        right = similar.diagonal(dim1=1, dim2=2)[own]
        wrong = similar.gather(2, negatives)[own].masked_fill(equal, -math.inf)
        total = (torch.cat([right[:, None], wrong], dim=1).logsumexp(1) - right).sum()
        shares = by_row(logits.softmax(-1) if batch.training else chosen).sum(1)
        unused = _unused_share(shares / sizes.clamp(min=1)[:, None, None])
    loss = Mean(total + settings.diversity_weight * (unused * sizes).sum(), sizes.sum())
    if batch.training:
        return {"loss": loss}
    return {
        "loss": loss,
        "contrastive_loss": Mean(total, sizes.sum()),
        "accuracy": Mean((right > wrong.amax(1)).sum(), sizes.sum()),
        "codebook": CodeUse(chosen.sum(0), equal),
    }


def chance(batch: Batch, settings: AudioObjective) -> Mean:
    """The contrastive loss of a guess among distinct codes."""
    rows = batch["length"].new_tensor(len(batch.ids))
    return Mean(rows * math.log1p(settings.negatives), rows)


def _chosen(logits: Tensor, uniform: Tensor | None, temperature: float) -> tuple[Tensor, Tensor]:
    """Each group's code, one-hot and as a number. With noise, the gradient is a softmax's."""
    if uniform is not None:
        logits = logits - uniform.clamp(min=2.0**-25).log_().neg_().log_()
    codes = logits.argmax(-1)
    chosen = torch.zeros_like(logits).scatter_(-1, codes[..., None], 1.0)
    if uniform is not None:
        soft = (logits / temperature).softmax(-1)
        chosen = chosen + (soft - soft.detach())
    return chosen, codes


def _unused_share(shares: Tensor) -> Tensor:
    """By the perplexity of each row's own codes; a batch's would depend on how it is split."""
    perplexity = (-(shares * shares.clamp(min=1e-30).log()).sum(-1)).exp().sum(-1)
    return 1 - perplexity / shares[0].numel()
