"""HyenaDNA and Caduceus for transformers, in plain torch. The config lists their tensors."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, MaskedLMOutput

PAD, A, T, N = 4, 7, 10, 11
_FIXED = ("complement_map", ".z", ".t", ".deltas")
_WRAPPERS = r"^\w+\.backbone\.|submodule\.|(?<=embeddings\.)embedding\."
Weights = Callable[[str], Tensor]


class HyenaDNAConfig(PretrainedConfig):  # type: ignore[misc]
    model_type = "hyenadna"


class CaduceusConfig(PretrainedConfig):  # type: ignore[misc]
    model_type = "caduceus"


class _Model(PreTrainedModel):  # type: ignore[misc]
    """`encode` gives the last layer's states, and calling it the logits."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._places = {}
        for name, shape in config.tensor_shapes.items():
            *parts, last = name.split(".")
            owner: nn.Module = self
            for part in parts:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = getattr(owner, part)
            if name.endswith(_FIXED):
                owner.register_buffer(last, torch.zeros(shape))
            else:
                owner.register_parameter(last, nn.Parameter(torch.zeros(shape)))
            self._places[re.sub(_WRAPPERS, "", name)] = owner, last
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """They all come from the export."""

    def _under(self, prefix: str) -> Weights:
        return lambda name: getattr(*self._places[prefix + name])


class HyenaDNAForCausalLM(_Model):
    config_class = HyenaDNAConfig

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Any:
        states = self.encode(input_ids, attention_mask).last_hidden_state
        return MaskedLMOutput(logits=states @ self.lm_head.weight.T, hidden_states=(states,))

    def encode(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Any:
        """Padding belongs on the right, where it changes nothing."""
        x = self._under("")("embeddings.word_embeddings.weight")[input_ids]
        for layer in range(self.config.n_layer):
            w = self._under(f"layers.{layer}.")
            mixed = _short_conv(
                _linear(_norm(x, w, "norm1"), w, "mixer.in_proj"), w, "mixer.short_filter"
            )
            outer, inner, value = mixed.chunk(3, dim=-1)
            filtered = self._long_conv(
                inner * value, self._under(f"layers.{layer}.mixer.filter_fn.")
            )
            x = x + _linear(outer * filtered, w, "mixer.out_proj")
            wide = functional.gelu(_linear(_norm(x, w, "norm2"), w, "mlp.fc1"), approximate="tanh")
            x = x + _linear(wide, w, "mlp.fc2")
        return BaseModelOutput(last_hidden_state=_norm(x, self._under(""), "ln_f"))

    def _long_conv(self, x: Tensor, w: Weights) -> Tensor:
        length = x.shape[1]
        hidden = w("pos_emb.z")[:, :length]
        for place in 0, 2, 4:
            hidden = _linear(hidden, w, f"implicit_filter.{place}")
            hidden = torch.sin(w("implicit_filter.1.freq") * hidden)
        decay = torch.exp(-w("pos_emb.t")[:, :length] * w("modulation.deltas").abs())
        shift = getattr(self.config, "filter_shift", 0.05)
        taps = hidden @ w("implicit_filter.6.weight").T * (decay + shift)
        signal, response = (torch.fft.rfft(one.float(), 2 * length, dim=1) for one in (x, taps))
        y: Tensor = torch.fft.irfft(signal * response, 2 * length, dim=1)[:, :length]
        return y.to(x.dtype) + w("bias") * x


class CaduceusForMaskedLM(_Model):
    config_class = CaduceusConfig

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Any:
        states = self.encode(input_ids, attention_mask).last_hidden_state
        table = self._under("")("embeddings.word_embeddings.weight")
        if not self.config.rcps:
            return MaskedLMOutput(logits=states @ table.T, hidden_states=(states,))
        given, other = states.chunk(2, dim=-1)
        paired = table[_complement(torch.arange(len(table), device=table.device))]
        logits = given @ table.T + other.flip(-1) @ paired.T
        return MaskedLMOutput(logits=logits, hidden_states=(states,))

    def encode(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Any:
        real = input_ids != PAD if attention_mask is None else attention_mask.bool()
        tokens, both = input_ids.masked_fill(input_ids == N, PAD), self.config.rcps  # As trained.
        if both:
            tokens = torch.cat([tokens, _complement(tokens).flip(1)])
            real = torch.cat([real, real.flip(1)])
        x, real = self._under("")("embeddings.word_embeddings.weight")[tokens], real[..., None]
        for layer in range(self.config.n_layer):
            if both and self.config.fused_add_norm:
                x = x.flip(1, 2).roll(len(x) // 2, dims=0)
            w = self._under(f"layers.{layer}.")
            forwards, backwards = (
                self._under(f"layers.{layer}.mixer.mamba_{way}.") for way in ("fwd", "rev")
            )
            u, gate = (_rms(x, w("norm.weight")) @ forwards("in_proj.weight").T).chunk(2, dim=-1)
            y = _scan(u, real, forwards) + _scan(u.flip(1), real.flip(1), backwards).flip(1)
            x = x + y * functional.silu(gate) @ forwards("out_proj.weight").T
        x = _rms(x, self._under("")("norm_f.weight"))
        if both:
            x = torch.cat([x[: len(x) // 2], x[len(x) // 2 :].flip(1, 2)], dim=-1)
        return BaseModelOutput(last_hidden_state=x)


def _scan(u: Tensor, real: Tensor, w: Weights) -> Tensor:
    """A position at a time, which needs no kernel and is slow on long rows."""
    u, rates = functional.silu(_short_conv(u * real, w, "conv1d")) * real, -w("A_log").exp()
    sizes = [w("dt_proj.weight").shape[1], rates.shape[1], rates.shape[1]]
    low_rank, into, out_of = (u @ w("x_proj.weight").T).split(sizes, dim=-1)
    steps = functional.softplus(_linear(low_rank, w, "dt_proj"))[..., None]
    state, outputs = u.new_zeros(()), []
    for t in range(u.shape[1]):
        drive = steps[:, t] * u[:, t, :, None] * into[:, t, None]
        state = torch.exp(steps[:, t] * rates) * state + drive
        outputs.append((state * out_of[:, t, None]).sum(-1))
    return torch.stack(outputs, 1) + w("D") * u


def _complement(tokens: Tensor) -> Tensor:
    return torch.where((tokens >= A) & (tokens <= T), A + T - tokens, tokens)


def _linear(x: Tensor, w: Weights, name: str) -> Tensor:
    return functional.linear(x, w(f"{name}.weight"), w(f"{name}.bias"))


def _norm(x: Tensor, w: Weights, name: str) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], w(f"{name}.weight"), w(f"{name}.bias"))


def _rms(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], gain, 1e-5)


def _short_conv(x: Tensor, w: Weights, name: str) -> Tensor:
    taps = w(f"{name}.weight")
    past = functional.pad(x.mT, (taps.shape[-1] - 1, 0))
    return functional.conv1d(past, taps, w(f"{name}.bias"), groups=len(taps)).mT
