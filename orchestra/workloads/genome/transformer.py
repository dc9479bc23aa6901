"""A transformer with rotary positions, causal or masked, under Llama's and EuroBERT's names."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestra.workloads.genome.attention import causal_attention
from orchestra.workloads.genome.layers import Cache, run_layer, spread
from orchestra.workloads.genome.settings import GenomeModel
from orchestra.workloads.genome.tokens import LOGITS, PAD

NORM_EPSILON = 1e-5
_DEVIATION = 0.02


class Transformer(nn.Module):
    """Tokens (batch, length) to logits (batch, length, 16): of the next token, or of each one.

    For the encoder, `real` is false at padding. By default that is wherever the token is [PAD].
    """

    def __init__(self, settings: GenomeModel) -> None:
        super().__init__()
        self.is_causal, self.recompute = settings.is_causal, settings.activation_checkpointing
        self.theta, self.head_width = settings.rope_theta, settings.width // settings.head_count
        self.model = _Stack(settings)
        self.dropout = nn.Dropout(settings.dropout)
        self.lm_head = _linear(settings.width, LOGITS)

    def forward(self, tokens: Tensor, real: Tensor | None = None) -> Tensor:
        logits: Tensor = self.lm_head(self.hidden_states(tokens, real))
        return logits

    def hidden_states(self, tokens: Tensor, real: Tensor | None = None) -> Tensor:
        """The final norm's output, (batch, length, width)."""
        if self.is_causal:  # Padding on the right is invisible to it anyway.
            return self._states(tokens, None, None)
        return self._states(tokens, (tokens != PAD if real is None else real)[:, None, None], None)

    def next_logits(self, tokens: Tensor, cache: Cache) -> Tensor:
        """Of the token after these, which follow those in `cache`: (batch, 16)."""
        logits: Tensor = self.lm_head(self._states(tokens, None, cache)[:, -1])
        cache.length += tokens.shape[1]
        return logits

    def undecayed(self) -> list[str]:
        return [n for n, one in self.named_parameters() if one.ndim < 2 or "embed_tokens" in n]

    def _states(self, tokens: Tensor, visible: Tensor | None, cache: Cache | None) -> Tensor:
        start = cache.length if cache else 0
        cos, sin = self._rotation(start, start + tokens.shape[1], tokens.device)
        residual = self.dropout(self.model.embed_tokens(tokens.long()))
        for layer in self.model.layers:
            residual = run_layer(layer, self.recompute, residual, cos, sin, visible, cache)
        hidden: Tensor = self.model.norm(residual)
        return hidden

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _rotation(self, start: int, end: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """In single precision: half would merge positions past 256."""
        pairs = torch.arange(0, self.head_width, 2, device=device) / self.head_width
        angles = torch.arange(start, end, device=device)[:, None, None] * (1 / self.theta**pairs)
        return angles.cos(), angles.sin()


class _Stack(nn.Module):
    def __init__(self, settings: GenomeModel) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(LOGITS, settings.width)
        self.layers = nn.ModuleList(_Layer(settings) for _ in range(settings.layers))
        self.norm = _Norm(settings.width)
        nn.init.normal_(self.embed_tokens.weight, std=_DEVIATION)


class _Layer(nn.Module):
    def __init__(self, settings: GenomeModel) -> None:
        super().__init__()
        self.input_layernorm = _Norm(settings.width)
        self.self_attn = _Attention(settings)
        self.post_attention_layernorm = _Norm(settings.width)
        self.mlp = _FeedForward(settings)

    def forward(
        self,
        residual: Tensor,
        cos: Tensor,
        sin: Tensor,
        visible: Tensor | None,
        cache: Cache | None,
    ) -> Tensor:
        normed = self.input_layernorm(residual)
        residual = residual + self.self_attn(normed, cos, sin, visible, cache)
        return torch.add(residual, self.mlp(self.post_attention_layernorm(residual)))


class _Attention(nn.Module):
    def __init__(self, settings: GenomeModel) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.head_count
        self.q_proj, self.k_proj, self.v_proj = (_linear(width, width) for _ in range(3))
        self.o_proj = _linear(width, width, residuals=2 * settings.layers)

    def forward(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, visible: Tensor | None, cache: Cache | None
    ) -> Tensor:
        query, key, value = (
            project(hidden).unflatten(-1, (self.heads, -1))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = _rotated(query, cos, sin), _rotated(key, cos, sin)
        if cache:
            key, value = cache.joined(self.k_proj, key), cache.joined(self.v_proj, value)
        query, key, value = (one.transpose(1, 2) for one in (query, key, value))
        if visible is None and not (cache and cache.length):
            mixed = causal_attention(query, key, value)
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value, visible)
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """A channel pairs with the one half a head on, as in transformers; not with its neighbour."""
    a, b = heads.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(heads.dtype)


class _FeedForward(nn.Module):
    def __init__(self, settings: GenomeModel) -> None:
        super().__init__()
        width, inner = settings.width, settings.inner_width
        self.gate_proj, self.up_proj = _linear(width, inner), _linear(width, inner)
        self.down_proj = _linear(inner, width, residuals=2 * settings.layers)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down_proj(
            functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden)
        )
        return output


class _Norm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, NORM_EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return super().forward(x)
        return functional.rms_norm(x, x.shape[-1:], eps=NORM_EPSILON) * spread(self.weight, x)


def _linear(inputs: int, outputs: int, residuals: int = 1) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(linear.weight, std=_DEVIATION / math.sqrt(residuals))
    return linear
