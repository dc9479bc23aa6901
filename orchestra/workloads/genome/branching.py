"""A causal model's logits for rows that begin alike, such as the alleles of one site.

The beginning that they share, the trunk, goes through each layer once, and through the last only
as far as the branches need it.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from orchestra.workloads.genome.hyena import HyenaDNA
from orchestra.workloads.genome.transformer import NORM_EPSILON, Transformer

_QUERIES = {"cpu": 128, "cuda": 2048}
_GELU = math.sqrt(8 / math.pi)


def logits_from(model: torch.nn.Module, tokens: Tensor, parents: Tensor, first: int) -> Tensor:
    """`model(tokens)[:, first:]`. Before `first`, the last rows equal those that `parents` name."""
    walk = {HyenaDNA: _hyena, Transformer: _transformer}.get(type(model))
    if not walk or first < 2:
        logits: Tensor = model(tokens)[:, first:]
        return logits
    trunks = len(tokens) - len(parents)
    owners = torch.cat([torch.arange(trunks, device=tokens.device), parents])
    return walk(model, tokens[:trunks, :first], tokens[:, first:], owners)


def _hyena(model: Any, trunk: Tensor, branch: Tensor, owners: Tensor) -> Tensor:
    parts, trunks, first = [model.embeddings(trunk), model.embeddings(branch)], *trunk.shape
    for layer in model.layers:
        mixer = layer.mixer
        if layer is model.layers[0]:  # Its input depends on the token alone.
            table = mixer.in_proj(layer.norm1(model.embeddings.word_embeddings.weight))
            early, late = (functional.embedding(one, table) for one in (trunk, branch))
        else:
            early, late = (mixer.in_proj(layer.norm1(part)) for part in parts)
        late = _short(mixer.short_filter, late, early[owners, -2:])
        early = _short(mixer.short_filter, early, torch.zeros_like(early[:, :2]))
        gates, inner, values = zip(early.chunk(3, -1), late.chunk(3, -1), strict=True)
        signal = torch.cat([(inner[0] * values[0])[owners], inner[1] * values[1]], 1)
        filtered = mixer.filter_fn(signal)
        own = filtered[:trunks, :first], filtered[:, first:]
        for n in (1,) if layer is model.layers[-1] else (0, 1):
            parts[n] = parts[n] + mixer.out_proj(gates[n] * own[n])
            parts[n] += layer.mlp.fc2(_gelu(layer.mlp.fc1(layer.norm2(parts[n]))))
    logits: Tensor = model._logits(model.ln_f(parts[1]))
    return logits


def _gelu(hidden: Tensor) -> Tensor:
    """The tanh form, in place. A sigmoid is quicker, on pieces that stay in a CPU's cache."""
    if not hidden.is_cpu or hidden.dtype != torch.float32:
        return functional.gelu(hidden, approximate="tanh")
    for x in hidden.view(-1).split(1 << 17):
        x *= torch.addcmul(x.new_tensor(_GELU), x, x, value=0.044715 * _GELU).mul_(x).sigmoid_()
    return hidden


def _short(conv: Any, signal: Tensor, past: Tensor) -> Tensor:
    """Three taps, as a sum: a convolution would need the channels first."""
    oldest, older, newest = conv.weight[:, 0].T.contiguous()
    total = torch.addcmul(conv.bias, signal, newest)
    for lag, weight in (1, older), (2, oldest):
        total[:, lag:].addcmul_(signal[:, :-lag], weight)
        total[:, :lag].addcmul_(past[:, -lag:][:, : signal.shape[1]], weight)
    return total


def _transformer(model: Any, trunk: Tensor, branch: Tensor, owners: Tensor) -> Tensor:
    stack, first = model.model, trunk.shape[1]
    parts = [stack.embed_tokens(trunk), stack.embed_tokens(branch)]
    turns = torch.complex(*model._rotation(0, first + branch.shape[1], trunk.device))
    for layer in stack.layers:
        attention, mlp, past = layer.self_attn, layer.mlp, list[Tensor]()
        weight = _projections(attention) * layer.input_layernorm.weight
        for n, part in enumerate(parts):
            if layer is stack.layers[0]:
                table = _normed(stack.embed_tokens.weight) @ weight.T
                projected = functional.embedding((trunk, branch)[n], table)
            else:
                projected = _normed(part) @ weight.T
            heads = projected.float().unflatten(-1, (3 * attention.heads, -1))
            pairs = torch.view_as_complex(heads[:, :, : 2 * attention.heads].unflatten(-1, (-1, 2)))
            pairs *= turns[first:] if n else turns[:first]
            query, *own = heads.chunk(3, 2)
            past = [torch.cat([past[i][owners], own[i]], 1) for i in (0, 1)] if n else own
            if n or layer is not stack.layers[-1]:
                part += attention.o_proj(_attended(query, *past))
                normed = _normed(part).mul_(layer.post_attention_layernorm.weight)
                gate = functional.silu(mlp.gate_proj(normed), inplace=True)
                part += mlp.down_proj(gate.mul_(mlp.up_proj(normed)))
    logits: Tensor = model.lm_head(stack.norm(parts[1]))
    return logits


def _projections(attention: Any) -> Tensor:
    """Of queries, keys and values. Channels that turn together are paired, as complex numbers."""
    turned = torch.cat([attention.q_proj.weight, attention.k_proj.weight])
    paired = turned.unflatten(0, (2 * attention.heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    return torch.cat([paired, attention.v_proj.weight])


def _normed(hidden: Tensor) -> Tensor:
    squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square()
    normed: Tensor = hidden * (squares / hidden.shape[-1] + NORM_EPSILON).rsqrt()
    return normed


def _attended(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The queries are the last positions'. Taken a few at a time, they skip most of the future."""
    query, key, value = (one.transpose(1, 2) for one in (query, key, value))
    size, length, mixed = _QUERIES[query.device.type], key.shape[2], []
    future = query.new_full((size, length), -math.inf).triu_(length - size + 1)
    end = length - query.shape[2]
    for some in query.split(size, 2):
        end += (count := some.shape[2])
        seen = key[:, :, :end], value[:, :, :end], future[-count:, -end:].contiguous()
        mixed.append(functional.scaled_dot_product_attention(some, *seen).transpose(1, 2))
    return torch.cat(mixed, 1).flatten(2)
