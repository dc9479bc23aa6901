"""scBERT's Performer and Geneformer's BERT. Neither recomputes anything."""

import torch
from torch import nn
from torch.nn import functional


def random_features(vectors, features, peak_axes):
    u = vectors * vectors.shape[-1] ** -0.25
    projected = u @ features.T
    shift = u.square().sum(-1, keepdim=True) / 2 + projected.amax(peak_axes, keepdim=True)
    return torch.exp(projected - shift) + 1e-4  # The 1/√m cancels.


class Performer(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.ours, self.redraw = ours, ours.redraw

    def forward(self, tokens, at):
        states = self.ours.tokens(tokens) + functional.pad(self.ours.genes, (0, 0, 0, 1))
        for layer in self.ours.layers:
            projected = layer.query_key_value(layer.attention_norm(states))
            query, key, value = projected.unflatten(-1, (3, layer.heads, -1)).permute(2, 0, 3, 1, 4)
            query = random_features(query, layer.features, -1)
            key = random_features(key, layer.features, (-1, -2))
            mixed = query @ (key.mT @ value) / (query @ key.sum(-2)[..., None])
            states = states + layer.attention_output(mixed.transpose(1, 2).flatten(2))
            states = states + layer.contract(functional.gelu(layer.expand(layer.mlp_norm(states))))
        return self.ours.head(self.ours.norm(states.take_along_dim(at[..., None], 1)))


class Bert(nn.Module):
    """With torch's own attention, and logits at the chosen positions only."""

    def __init__(self, ours):
        super().__init__()
        self.ours, self.predict = ours, ours.predict

    def encode(self, tokens, at):
        ours = self.ours
        places = ours.positions.weight[: tokens.shape[1]] + ours.segments.weight[0]
        states = ours.dropout(ours.norm(ours.tokens(tokens) + places))
        visible = (tokens != 0)[:, None, None]
        for layer in ours.layers:
            query, key, value = (
                project(states).unflatten(-1, (layer.heads, -1)).transpose(1, 2)
                for project in (layer.query, layer.key, layer.value)
            )
            rate = layer.dropout.p * layer.dropout.training
            mixed = functional.scaled_dot_product_attention(query, key, value, visible, rate)
            update = layer.attention_output(mixed.transpose(1, 2).flatten(2))
            states = layer.attention_norm(states + layer.dropout(update))
            update = layer.contract(layer.expand(states).relu())
            states = layer.mlp_norm(states + layer.dropout(update))
        return states.take_along_dim(at[..., None], 1)
