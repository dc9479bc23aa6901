"""Geneformer's model: BERT over a cell's genes in rank order.

Each tensor has one counterpart, of the same shape, in a stock BertForMaskedLM with ReLU.
"""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from orchestra.workloads.expression.attention import attend
from orchestra.workloads.expression.settings import ExpressionModel
from orchestra.workloads.expression.tokens import PAD

_NORM_EPSILON = 1e-12
_INITIAL_DEVIATION = 0.02


class BertLayer(nn.Module):
    def __init__(self, settings: ExpressionModel) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.attention_output = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, _NORM_EPSILON)
        self.expand = nn.Linear(width, settings.feed_forward_width)
        self.contract = nn.Linear(settings.feed_forward_width, width)
        self.mlp_norm = nn.LayerNorm(width, _NORM_EPSILON)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, states: Tensor, visible: Tensor, at: Tensor | None = None) -> Tensor:
        others = states
        if at is not None:
            states = states.take_along_dim(at[..., None], 1)
        query, key, value = (
            projected.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projected in (self.query(states), self.key(others), self.value(others))
        )
        mixed = attend(query, key, value, visible, self.dropout.p if self.dropout.training else 0.0)
        update = self.attention_output(mixed.transpose(1, 2).flatten(2))
        states = self.attention_norm(states + self.dropout(update))
        update = self.contract(self.expand(states).relu())
        output: Tensor = self.mlp_norm(states + self.dropout(update))
        return output


class Bert(nn.Module):
    """From ranks (cells, positions), padded with 0, to logits (cells, positions, tokens)."""

    def __init__(self, settings: ExpressionModel, tokens: int, length: int) -> None:
        super().__init__()
        width, self.recompute = settings.width, settings.activation_checkpointing
        self.tokens = nn.Embedding(tokens, width, padding_idx=PAD)
        self.positions = nn.Embedding(length, width)
        self.segments = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width, _NORM_EPSILON)
        self.dropout = nn.Dropout(settings.dropout)
        self.layers = nn.ModuleList(BertLayer(settings) for _ in range(settings.layers))
        self.head = nn.Linear(width, width)
        self.head_norm = nn.LayerNorm(width, _NORM_EPSILON)
        self.head_bias = nn.Parameter(torch.zeros(tokens))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=_INITIAL_DEVIATION)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)
        nn.init.zeros_(self.tokens.weight[PAD])

    def encode(self, tokens: Tensor, at: Tensor | None = None) -> Tensor:
        """The last layer's states: (cells, positions, width).

        With `at`, (cells, some), that layer works only at those positions of each cell.
        """
        tokens = tokens.long()
        places = self.positions.weight[: tokens.shape[1]] + self.segments.weight[0]
        states: Tensor = self.dropout(self.norm(self.tokens(tokens) + places))
        visible = tokens != PAD
        for depth, layer in enumerate(self.layers, 1):
            inputs = states, visible, at if depth == len(self.layers) else None
            if self.recompute and torch.is_grad_enabled():
                states = checkpoint(layer, *inputs, use_reentrant=False)
            else:
                states = layer(*inputs)
        return states

    def predict(self, states: Tensor) -> Tensor:
        """Logits for any selection of states."""
        transformed = self.head_norm(self.head(states).relu())
        return nn.functional.linear(transformed, self.tokens.weight, self.head_bias)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.predict(self.encode(tokens))
