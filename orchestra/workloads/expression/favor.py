"""FAVOR+ attention (Choromanski et al., 2021), in time and memory linear in positions.

With u = z / d^¼, the feature map is exp(Ωu − |u|²/2 − peak) + floor. A query's peak is its own
largest Ωu. The keys share theirs within a cell and head, never across the batch. The floor's share
is added to the small products, and a CPU takes as many positions at a time as stay in its cache.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_FLOOR = 1e-4
_CACHED_VALUES = 1 << 19
_FEWEST_POSITIONS = 128


def favor_attention(query: Tensor, key: Tensor, value: Tensor, features: Tensor) -> Tensor:
    """On (cells, heads, positions, width). There may be fewer queries than keys."""
    apply = torch.compiler.disable(_attend) if torch.compiler.is_compiling() else _attend
    mixed: Tensor = apply(query, key, value, features)
    return mixed


def _attend(query: Tensor, key: Tensor, value: Tensor, features: Tensor) -> Tensor:
    # Sums over every gene would overflow in half precision.
    with torch.autocast(key.device.type, enabled=False):
        query, key, value = (one.to(features.dtype) for one in (query, key, value))
        keep = torch.is_grad_enabled()
        context = _Summarise.apply(key, value, features, keep)  # type: ignore[no-untyped-call]
        mixed: Tensor = _Consult.apply(query, context, features, keep)  # type: ignore[no-untyped-call]
    return mixed


class _FeatureMap:
    """In base 2, whose powers a CPU finds in half the time."""

    def __init__(self, vectors: Tensor, features: Tensor) -> None:
        cells, heads, positions, width = vectors.shape
        self.vectors, self.shrink = vectors, width**-0.5
        self.directions = features * width**-0.25
        self.in_bits = (self.directions / math.log(2)).T.contiguous()
        size = max(_FEWEST_POSITIONS, _CACHED_VALUES // max(1, cells * heads * len(features)))
        size = size if vectors.is_cpu else max(1, positions)
        self.spans = [(..., slice(at, at + size), slice(None)) for at in range(0, positions, size)]

    def project(self, span: Any) -> tuple[Tensor, Tensor]:
        """Ωu, and |u|²/2."""
        vectors = self.vectors[span].contiguous()
        norms = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
        return vectors @ self.in_bits, norms.square_().mul_(self.shrink / 2 / math.log(2))

    def pull_back(self, span: Any, dexponent: Tensor, into: Tensor) -> Tensor:
        """Write the vectors' gradient but for the peak's part, and return what the peak loses."""
        total = dexponent.sum(-1, keepdim=True)
        along = dexponent @ self.directions
        torch.addcmul(along, self.vectors[span], total, value=-self.shrink, out=into[span])
        return total


def _with_ones(value: Tensor) -> Tensor:
    """The last column sums the weights."""
    return torch.nn.functional.pad(value, (0, 1), value=1.0)


def _argmax(values: Tensor) -> Tensor:
    # numpy's is vectorised, and torch's is not.
    return torch.from_numpy(values.numpy().argmax(-1)) if values.is_cpu else values.argmax(-1)


class _Summarise(torch.autograd.Function):
    """Σ [value, 1]·φ(key)ᵀ, of shape (cells, heads, width + 1, features)."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, value: Tensor, features: Tensor, keep: bool) -> Tensor:
        phi, kept, tops, peaks = _FeatureMap(key, features), [], [], []
        context = key.new_zeros(*key.shape[:2], value.shape[-1] + 1, len(features))
        peak = key.new_full((*key.shape[:2], 1, 1), -math.inf)
        for span in phi.spans:
            projected, energy = phi.project(span)
            tops.append(projected.amax(-1, keepdim=True))
            earlier, peak = peak, peak.maximum(tops[-1].amax(-2, keepdim=True))
            weights = projected.sub_(energy.add_(peak)).exp2_()
            context.mul_((earlier - peak).exp2_()).add_(_with_ones(value[span]).mT @ weights)
            peaks.append(peak)
            kept += [weights] * keep
        place = torch.cat(tops, -2).argmax(-2, keepdim=True).expand(-1, -1, -1, key.shape[-1])
        late = (torch.stack(peaks) - peak).exp2_()  # What each span's weights still lack.
        ctx.save_for_backward(key, value, features, place, late, *kept)
        context[..., :-1, :] += _FLOOR * value.sum(-2)[..., None]
        context[..., -1, :] += _FLOOR * value.shape[-2]
        return context

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dcontext: Tensor) -> tuple[Tensor, Tensor, None, None]:
        key, value, features, place, late, *kept = ctx.saved_tensors
        with torch.autocast(key.device.type, enabled=False):
            phi = _FeatureMap(key, features)
            dkey, dvalue = torch.empty_like(key), torch.empty_like(value)
            from_floor = _FLOOR * dcontext[..., None, :-1, :].sum(-1)
            dpeak = torch.zeros_like(late[0])
            for span, weights, lack in zip(phi.spans, kept, late, strict=True):
                scaled = dcontext * lack
                torch.add(weights @ scaled[..., :-1, :].mT, from_floor, out=dvalue[span])
                dexponent = (_with_ones(value[span]) @ scaled).mul_(weights)
                dpeak -= phi.pull_back(span, dexponent, dkey).sum(-2, keepdim=True)
            largest = (key.gather(-2, place) @ phi.in_bits).argmax(-1)
            dkey.scatter_add_(-2, place, dpeak * phi.directions[largest])
        return dkey, dvalue, None, None


class _Consult(torch.autograd.Function):
    """Each query's weighted mean of the values, from their summary."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, context: Tensor, features: Tensor, keep: bool) -> Tensor:
        phi, kept = _FeatureMap(query, features), []
        cells, heads, positions, _ = query.shape
        mixed = query.new_empty(cells, positions, heads, context.shape[-2] - 1).transpose(1, 2)
        totals = query.new_empty(cells, heads, positions, 1)
        largest = torch.empty_like(totals, dtype=torch.long)
        from_floor, summary = _FLOOR * context[..., None, :, :].sum(-1), context.mT.contiguous()
        for span in phi.spans:
            projected, energy = phi.project(span)
            largest[span] = _argmax(projected)[..., None]
            weights = projected.sub_(energy.add_(projected.gather(-1, largest[span]))).exp2_()
            sums = (weights @ summary).add_(from_floor)
            totals[span] = sums[..., -1:]
            torch.div(sums[..., :-1], totals[span], out=mixed[span])
            kept += [weights] * keep
        ctx.save_for_backward(query, context, features, mixed, totals, largest, *kept)
        return mixed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dmixed: Tensor) -> tuple[Tensor, Tensor, None, None]:
        query, context, features, mixed, totals, largest, *kept = ctx.saved_tensors
        with torch.autocast(query.device.type, enabled=False):
            phi = _FeatureMap(query, features)
            dquery, dcontext = torch.empty_like(query), torch.zeros_like(context)
            to_floor = torch.zeros_like(context[..., 0])
            for span, weights in zip(phi.spans, kept, strict=True):
                dtotal = -(dmixed[span] * mixed[span]).sum(-1, keepdim=True)
                dsums = torch.cat([dmixed[span], dtotal], -1).div_(totals[span])
                dcontext += dsums.mT @ weights
                to_floor += dsums.sum(-2)
                lost = phi.pull_back(span, (dsums @ context).mul_(weights), dquery)
                direction = torch.nn.functional.embedding(largest[span][..., 0], phi.directions)
                dquery[span].addcmul_(direction, lost, value=-1)
        return dquery, dcontext.add_(to_floor[..., None], alpha=_FLOOR), None, None
