"""scBERT's model: a Performer with a position for every gene."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from orchestra.workloads.expression.settings import BIN_MASK, ExpressionModel

_FLOOR = 1e-4


def draw_features(count: int, width: int, key: Iterable[int]) -> Tensor:
    """Rows that are each Gaussian, and orthogonal within each block of `width`."""
    random = np.random.default_rng(list(key))
    blocks, triangles = np.linalg.qr(random.standard_normal((-(-count // width), width, width)))
    # QR's own choice of signs favours some directions, which would bias the estimate.
    blocks *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]
    norms = np.linalg.norm(random.standard_normal((count, width)), axis=1, keepdims=True)
    return torch.from_numpy(blocks.reshape(-1, width)[:count] * norms).float()


def favor_attention(query: Tensor, key: Tensor, value: Tensor, features: Tensor) -> Tensor:
    """FAVOR+ on (cells, heads, positions, width), in time and memory linear in positions.

    The feature map is exp(...) + floor. Adding the floor's share to the small products saves
    two of the large tensors.
    """
    value = nn.functional.pad(value, (0, 1), value=1.0)  # The last column sums the weights.
    context = _exponentials(key, features, shared_peak=True).mT @ value
    context = context + _FLOOR * value.sum(-2, keepdim=True)
    mixed = _exponentials(query, features, shared_peak=False) @ context
    mixed = mixed + _FLOOR * context.sum(-2, keepdim=True)
    return mixed[..., :-1] / mixed[..., -1:]


def _exponentials(vectors: Tensor, features: Tensor, shared_peak: bool) -> Tensor:
    scaled = vectors * vectors.shape[-1] ** -0.25
    projected: Tensor = scaled @ features.T
    # The largest projection, found again so that the backward pass need not keep them all.
    peak: Tensor = (scaled * features[projected.detach().argmax(-1)]).sum(-1, keepdim=True)
    if shared_peak:
        peak = peak.amax(-2, keepdim=True)  # Within a cell and head, never across the batch.
    return projected.add_(-peak - scaled.square().sum(-1, keepdim=True) / 2).exp_()


class PerformerLayer(nn.Module):
    features: Tensor

    def __init__(self, settings: ExpressionModel) -> None:
        super().__init__()
        width, head = settings.width, settings.head_width
        self.heads = settings.heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * self.heads * head, bias=False)
        self.attention_output = nn.Linear(self.heads * head, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, settings.feed_forward)
        self.contract = nn.Linear(settings.feed_forward, width)
        self.dropout = nn.Dropout(settings.dropout)
        count = settings.features or max(1, int(head * math.log(head)))
        self.register_buffer("features", torch.zeros(count, head))

    def forward(self, states: Tensor) -> Tensor:
        projected = self.query_key_value(self.attention_norm(states))
        # Sums over every gene would overflow in half precision.
        with torch.autocast(states.device.type, enabled=False):
            parts = projected.to(self.features.dtype).unflatten(-1, (3, self.heads, -1))
            query, key, value = parts.permute(2, 0, 3, 1, 4)
            mixed = favor_attention(query, key, value, self.features)
        states = states + self.dropout(self.attention_output(mixed.transpose(1, 2).flatten(2)))
        inner = nn.functional.gelu(self.expand(self.mlp_norm(states)))
        output: Tensor = states + self.dropout(self.contract(inner))
        return output


class Performer(nn.Module):
    """From bins (cells, genes + 1) to logits (cells, genes + 1, 7)."""

    draw: Tensor

    def __init__(
        self, settings: ExpressionModel, genes: int, seed: int = 0, vectors: Tensor | None = None
    ) -> None:
        super().__init__()
        self.seed, self.recompute = seed, settings.recompute
        self.tokens = nn.Embedding(BIN_MASK + 1, settings.width)
        if vectors is None:
            generator = torch.Generator().manual_seed(seed + 1)
            vectors = torch.randn(genes, settings.width, generator=generator)
        self.genes = nn.Parameter(vectors, requires_grad=settings.learn_genes)
        self.layers = nn.ModuleList(PerformerLayer(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.width)
        self.head = nn.Linear(settings.width, BIN_MASK + 1)
        self.register_buffer("draw", torch.tensor(-1))
        self.redraw(0)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def redraw(self, draw: int) -> None:
        """Make the random features those of this draw, which depend on the seed and layer alone."""
        if int(self.draw) == draw:
            return
        self.draw.fill_(draw)
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, PerformerLayer)
            count, width = layer.features.shape
            layer.features.copy_(draw_features(count, width, (self.seed, index, draw)))

    def encode(self, tokens: Tensor) -> Tensor:
        """The last layer's states: (cells, genes + 1, width)."""
        states = self.tokens(tokens.long()) + nn.functional.pad(self.genes, (0, 0, 0, 1))
        for layer in self.layers:
            again = self.recompute and torch.is_grad_enabled()
            states = checkpoint(layer, states, use_reentrant=False) if again else layer(states)
        normalised: Tensor = self.norm(states)
        return normalised

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encode(tokens))
        return logits
