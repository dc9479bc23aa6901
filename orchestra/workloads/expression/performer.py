"""scBERT's model: a Performer with a position for every gene."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from orchestra.workloads.expression.favor import favor_attention
from orchestra.workloads.expression.settings import ExpressionModel
from orchestra.workloads.expression.tokens import BIN_MASK


def draw_features(count: int, width: int, key: Iterable[int]) -> Tensor:
    """Rows that are each Gaussian, and orthogonal within each block of `width`."""
    random = np.random.default_rng(list(key))
    blocks, triangles = np.linalg.qr(random.standard_normal((-(-count // width), width, width)))
    # QR's own choice of signs favours some directions, which would bias the estimate.
    blocks *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]
    norms = np.linalg.norm(random.standard_normal((count, width)), axis=1, keepdims=True)
    return torch.from_numpy(blocks.reshape(-1, width)[:count] * norms).float()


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
        self.expand = nn.Linear(width, settings.feed_forward_width)
        self.contract = nn.Linear(settings.feed_forward_width, width)
        self.dropout = nn.Dropout(settings.dropout)
        count = settings.random_features or max(1, int(head * math.log(head)))
        self.register_buffer("features", torch.zeros(count, head))

    def forward(self, states: Tensor, at: Tensor | None = None) -> Tensor:
        asking = others = self.attention_norm(states)
        if at is not None:
            states, asking = (one.take_along_dim(at[..., None], 1) for one in (states, others))
        weights = self.query_key_value.weight.chunk(3)
        query, key, value = (
            nn.functional.linear(given, weight).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for given, weight in zip((asking, others, others), weights, strict=True)
        )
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
        self.seed, self.recompute = seed, settings.activation_checkpointing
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

    def encode(self, tokens: Tensor, at: Tensor | None = None) -> Tensor:
        """The last layer's states: (cells, genes + 1, width).

        With `at`, (cells, some), that layer works only at those positions of each cell.
        """
        states = self.tokens(tokens.long()) + nn.functional.pad(self.genes, (0, 0, 0, 1))
        for depth, layer in enumerate(self.layers, 1):
            is_last = depth == len(self.layers)  # The backward pass needs its tensors at once.
            inputs = states, at if is_last else None
            again = self.recompute and torch.is_grad_enabled() and not is_last
            states = checkpoint(layer, *inputs, use_reentrant=False) if again else layer(*inputs)
        normalised: Tensor = self.norm(states)
        return normalised

    def forward(self, tokens: Tensor, at: Tensor | None = None) -> Tensor:
        logits: Tensor = self.head(self.encode(tokens, at))
        return logits
