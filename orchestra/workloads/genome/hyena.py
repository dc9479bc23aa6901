"""HyenaDNA (Nguyen et al., 2023). Tensors are named as under the release's `hyena.backbone.`."""

import math

import torch
from torch import Tensor, nn

from orchestra.workloads.genome.layers import Cache, CausalConv, Embeddings, run_layer, spread
from orchestra.workloads.genome.long_conv import long_conv
from orchestra.workloads.genome.settings import GenomeModel
from orchestra.workloads.genome.tokens import LOGITS

_SHORT_TAPS = 3


class HyenaDNA(nn.Module):
    """Tokens (batch, length) to the logits of each next token (batch, length, 16).

    Each filter reaches back over `max_length` positions. A row may be longer.
    """

    def __init__(self, settings: GenomeModel, max_length: int) -> None:
        super().__init__()
        self.recompute = settings.activation_checkpointing
        self.embeddings = Embeddings(settings.width, settings.dropout)
        self.layers = nn.ModuleList(_Layer(settings, max_length) for _ in range(settings.layers))
        self.ln_f = nn.LayerNorm(settings.width)
        self.lm_head = None if settings.tie_head else _linear(settings.width, LOGITS, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self._logits(self.hidden_states(tokens))

    def next_logits(self, tokens: Tensor, cache: Cache) -> Tensor:
        """Of the token after these, which follow those in `cache`: (batch, 16)."""
        logits = self._logits(self.hidden_states(tokens, cache)[:, -1])
        cache.length += tokens.shape[1]
        return logits

    def hidden_states(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        """The final norm's output, (batch, length, width)."""
        residual = self.embeddings(tokens)
        for layer in self.layers:
            residual = run_layer(layer, self.recompute, residual, cache)
        hidden: Tensor = self.ln_f(residual)
        return hidden

    def undecayed(self) -> list[str]:
        """The parameters that the published recipe exempts from weight decay."""
        return [name for name, _ in self.named_parameters() if ".implicit_filter." in name]

    def _logits(self, hidden: Tensor) -> Tensor:
        head = self.embeddings.logits if self.lm_head is None else self.lm_head
        logits: Tensor = head(hidden)
        return logits


class _Layer(nn.Module):
    def __init__(self, settings: GenomeModel, max_length: int) -> None:
        super().__init__()
        width = settings.width
        self.norm1 = nn.LayerNorm(width)
        self.mixer = _Mixer(settings, max_length)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential()
        self.mlp.add_module("fc1", _linear(width, 4 * width))
        self.mlp.add_module("gelu", _Gelu())
        self.mlp.add_module("fc2", _linear(4 * width, width, residuals=2 * settings.layers))

    def forward(self, residual: Tensor, cache: Cache | None) -> Tensor:
        residual = residual + self.mixer(self.norm1(residual), cache)
        return torch.add(residual, self.mlp(self.norm2(residual)))


class _Gelu(nn.Module):
    """The tanh form."""

    def forward(self, hidden: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return nn.functional.gelu(hidden, approximate="tanh")
        # The same function. Once fused, a sigmoid costs a CPU a third of a tanh.
        x = hidden.float()
        gate = torch.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
        return (x * gate).to(hidden.dtype)


class _Mixer(nn.Module):
    def __init__(self, settings: GenomeModel, max_length: int) -> None:
        super().__init__()
        width = settings.width
        self.in_proj = _linear(width, 3 * width)
        self.short_filter = CausalConv(3 * width, _SHORT_TAPS)
        self.filter_fn = _LongFilter(settings, max_length)
        self.out_proj = _linear(width, width, residuals=2 * settings.layers)

    def forward(self, hidden: Tensor, cache: Cache | None) -> Tensor:
        projected, new = self.in_proj(hidden), hidden.shape[1]
        if cache:
            recent = cache.joined(self, projected)[:, 1 - _SHORT_TAPS - new :]
            short = self.short_filter(recent)[:, -new:]
        else:
            short = self.short_filter(projected)
        outer_gate, inner_gate, value = short.chunk(3, dim=-1)
        filtered = self.filter_fn(inner_gate * value, cache)
        mixed: Tensor = self.out_proj(outer_gate * filtered.to(outer_gate.dtype))
        return mixed


class _LongFilter(nn.Module):
    """A causal convolution as long as the row, whose taps a small network makes from positions."""

    def __init__(self, settings: GenomeModel, max_length: int) -> None:
        super().__init__()
        width, inner = settings.width, settings.filter_width
        self.shift = settings.filter_shift
        self.bias = nn.Parameter(torch.randn(width))
        self.implicit_filter = nn.ModuleDict(
            {
                "0": _linear(5, inner),
                "1": _Sine(inner),
                "2": _linear(inner, inner),
                "4": _linear(inner, inner),
                "6": _linear(inner, width, bias=False),
            }
        )
        time = torch.linspace(0, 1, max_length)[None, :, None]
        rates = torch.linspace(math.log(0.01) / 1.5, math.log(0.01) / 0.3, width)
        self.pos_emb = _frozen(z=_position_features(time, max_length), t=time)
        self.modulation = _frozen(deltas=rates[None, None])

    def forward(self, signal: Tensor, cache: Cache | None = None) -> Tensor:
        if cache:
            past = cache.joined(self, signal)
            if cache.length:
                taps = cache.kept[self, "taps"][-past.shape[1] :]
                return (past[:, -len(taps) :] * taps).sum(1, keepdim=True) + self.bias * signal
            cache.kept[self, "taps"] = self._taps(cache.capacity)[0].to(signal.dtype).flip(0)
        # Half precision would give neighbouring positions of a long row the same tap.
        with torch.autocast(signal.device.type, enabled=False):
            signal, taps = signal.float(), self._taps(signal.shape[1])[0].float()
            taps = torch.cat([taps[:1] + self.bias, taps[1:]])
            return long_conv(signal.mT, taps.T).mT

    def _taps(self, length: int) -> Tensor:
        network, hidden = self.implicit_filter, self.pos_emb.get_parameter("z")[:, :length]
        if hidden.is_cuda:  # There single precision may be TF32, which has no more bits than half.
            hidden = hidden.double()
        for name in "024":
            hidden = network["1"](_in_type_of(hidden, network[name]))
        time = self.pos_emb.get_parameter("t")[:, :length]
        decay = torch.exp(-time * self.modulation.get_parameter("deltas").abs())
        return _in_type_of(hidden, network["6"]) * (decay + self.shift)


def _position_features(time: Tensor, period: int) -> Tensor:
    turn = 2 * math.pi * torch.arange(time.shape[1])[None, :, None] / period
    angles = turn * torch.tensor([1e-4, 1.0])
    return torch.cat([time, angles.cos(), -angles.sin()], dim=-1)


def with_reach(weights: dict[str, Tensor], length: int) -> dict[str, Tensor]:
    """Position tables of `length` rows. The old rows stay, and new ones go on at their pace.

    Stretching the tables over the new length would change every filter that was learnt.
    """
    resized = dict(weights)
    for name, old in weights.items():
        if name.endswith(".pos_emb.t") and (z := f"{name[:-1]}z") in weights and old.ndim == 3:
            # Time is 1 at the last row of the first tables, however often they were resized.
            period = round((old.shape[1] - 1) / float(old[0, -1, 0])) + 1
            time = torch.arange(length)[None, :, None] / (period - 1)
            for key, new in (name, time), (z, _position_features(time, period)):
                resized[key] = torch.cat([weights[key][:, :length], new[:, old.shape[1] :]], 1)
    return resized


def _in_type_of(hidden: Tensor, linear: nn.Module) -> Tensor:
    own = (getattr(linear, name) for name in ("weight", "bias"))
    weight, *bias = (one.to(hidden.dtype) for one in own if one is not None)
    return nn.functional.linear(hidden, weight, *bias)


class _Sine(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.freq = nn.Parameter(torch.full((1, width), 10.0))

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.sin(self.freq * hidden)


def _frozen(**tables: Tensor) -> nn.Module:
    """Tables that are saved with the weights but, unlike buffers, not sent at every step."""
    module = nn.Module()
    for name, table in tables.items():
        module.register_parameter(name, nn.Parameter(table, requires_grad=False))
    return module


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.bias is None or not torch.compiler.is_compiling():
            return super().forward(input)
        product = input @ self.weight.T  # Apart from it, the bias is fused with what follows.
        return product + spread(self.bias, product).to(product.dtype)


def _linear(inputs: int, outputs: int, *, residuals: int = 1, bias: bool = True) -> nn.Linear:
    linear = _Linear(inputs, outputs, bias=bias)
    nn.init.normal_(linear.weight, std=0.02 / math.sqrt(residuals))
    if bias:
        nn.init.zeros_(linear.bias)
    return linear
