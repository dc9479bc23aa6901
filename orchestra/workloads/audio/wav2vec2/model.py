"""The encoder, and the quantiser that gives it targets."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from orchestra.workloads.audio.settings import CODE_GROUPS, AudioModel
from orchestra.workloads.audio.wav2vec2.convolutions import Convolutions
from orchestra.workloads.audio.waveform import frames_in

POSITION_KERNEL = 128
# Not cuDNN's, which makes a plan for every new shape: each batch has its own lengths.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Frames:
    """Those of a batch, which are packed without padding wherever they need no neighbours."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, counts = lengths, torch.tensor(list(map(frames_in, lengths)))
        real = torch.arange(max(1, int(counts.max()))) < counts[:, None]
        self.real = real.to(device, non_blocking=True)
        """`(rows, frames)`."""
        self.is_full = bool(real.all())
        self._places = real.flatten().nonzero()[:, 0].to(device, non_blocking=True)

    def packed(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.is_full else flat.index_select(0, self._places)

    def padded(self, packed: Tensor) -> Tensor:
        if not self.is_full:
            zeros = packed.new_zeros(self.real.numel(), packed.shape[1])
            packed = zeros.index_copy_(0, self._places, packed)
        return packed.view(*self.real.shape, packed.shape[1])


class Wav2Vec2(nn.Module):
    """From normalised samples (rows, samples) to the last layer (rows, frames, width)."""

    def __init__(self, settings: AudioModel) -> None:
        super().__init__()
        self.wav2vec2 = _Body(settings)
        for name, part in pretraining_parts(settings).named_children():
            self.add_module(name, part)

    def forward(self, samples: Tensor, length: Tensor | None = None) -> Tensor:
        """`length` has each row's samples that are not padding."""
        lengths = [samples.shape[1]] * len(samples) if length is None else length.tolist()
        frames = Frames(lengths, samples.device)
        return frames.padded(self.wav2vec2(samples, frames)[0])


def pretraining_parts(settings: AudioModel) -> nn.Module:
    parts, codes, width = nn.Module(), CODE_GROUPS * settings.code_count, settings.target_width
    parts.quantizer = quantizer = nn.Module()
    quantizer.codevectors = nn.Parameter(torch.rand(1, codes, width // CODE_GROUPS))
    quantizer.weight_proj = _linear(settings.channels, codes, deviation=1)
    parts.project_hid, parts.project_q = nn.Linear(settings.width, width), nn.Linear(width, width)
    return parts


class _Body(nn.Module):
    def __init__(self, settings: AudioModel) -> None:
        super().__init__()
        self.recompute = settings.activation_checkpointing
        self.feature_extractor = Convolutions(settings.channels, settings.norm_first)
        self.feature_projection: Any = nn.Module()
        self.feature_projection.layer_norm = nn.LayerNorm(settings.channels)
        self.feature_projection.projection = nn.Linear(settings.channels, settings.width)
        self.masked_spec_embed = nn.Parameter(torch.rand(settings.width))
        self.dropout = nn.Dropout(settings.dropout)
        self.encoder = _Encoder(settings)

    def forward(
        self, samples: Tensor, frames: Frames, hidden: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The last layer's states and the convolutions', packed, as is the mask `hidden`."""
        features = _run(self.feature_extractor, self.recompute, samples, frames.lengths)
        features = self.feature_projection.layer_norm(features)
        x = self.dropout(self.feature_projection.projection(features))
        if hidden is not None:
            x = torch.where(hidden[:, None], self.masked_spec_embed.to(x.dtype), x)
        return self.encoder(x, frames), features


class _Encoder(nn.Module):
    def __init__(self, settings: AudioModel) -> None:
        super().__init__()
        self.norm_first, self.recompute = settings.norm_first, settings.activation_checkpointing
        self.pos_conv_embed: Any = nn.Module()
        self.pos_conv_embed.conv = _Positions(settings.width, settings.position_groups)
        self.layer_norm = nn.LayerNorm(settings.width)
        self.dropout = nn.Dropout(settings.dropout)
        self.layers = nn.ModuleList(_Layer(settings) for _ in range(settings.layers))

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        x = x + functional.gelu(frames.packed(self.pos_conv_embed.conv(frames.padded(x))))
        x = self.dropout(x if self.norm_first else self.layer_norm(x))
        for layer in self.layers:
            x = _run(layer, self.recompute, x, frames)
        return self.layer_norm(x) if self.norm_first else x


class _Positions(nn.Module):
    """A wide, grouped convolution, whose weights have a gain for each place in the kernel."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        weight = torch.randn(width, width // groups, POSITION_KERNEL)
        weight *= 2 / math.sqrt(POSITION_KERNEL * width)
        self.groups, self.bias = groups, nn.Parameter(torch.zeros(width))
        self.weight_g = nn.Parameter(weight.norm(dim=(0, 1), keepdim=True))
        self.weight_v = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        weight = torch._weight_norm(self.weight_v, self.weight_g, 2)
        y = functional.conv1d(x.mT, weight, self.bias, 1, POSITION_KERNEL // 2, 1, self.groups)
        return y[..., :-1].mT


class _Layer(nn.Module):
    def __init__(self, settings: AudioModel) -> None:
        super().__init__()
        width, self.heads, self.norm_first = (
            settings.width,
            settings.head_count,
            settings.norm_first,
        )
        self.attention: Any = nn.Module()
        for name in "k_proj", "v_proj", "q_proj", "out_proj":
            self.attention.add_module(name, _linear(width, width))
        self.layer_norm = nn.LayerNorm(width)
        self.feed_forward: Any = nn.Module()
        self.feed_forward.intermediate_dense = _linear(width, settings.inner_width)
        self.feed_forward.output_dense = _linear(settings.inner_width, width)
        self.final_layer_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        if self.norm_first:
            x = x + self._attend(self.layer_norm(x), frames)
            return x + self._transform(self.final_layer_norm(x))
        x = self.layer_norm(x + self._attend(x, frames))
        output: Tensor = self.final_layer_norm(x + self._transform(x))
        return output

    def _attend(self, x: Tensor, frames: Frames) -> Tensor:
        own = self.attention
        query, key, value = (
            frames.padded(project(x)).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (own.q_proj, own.k_proj, own.v_proj)
        )
        visible = None if frames.is_full else frames.real[:, None, None]
        rate = self.dropout.p if self.dropout.training else 0.0
        with sdpa_kernel(_KERNELS):
            mixed = functional.scaled_dot_product_attention(query, key, value, visible, rate)
        output: Tensor = self.dropout(own.out_proj(frames.packed(mixed.transpose(1, 2).flatten(2))))
        return output

    def _transform(self, x: Tensor) -> Tensor:
        wide = functional.gelu(self.feed_forward.intermediate_dense(x))
        output: Tensor = self.dropout(self.feed_forward.output_dense(wide))
        return output


def _run(part: nn.Module, recompute: bool, *inputs: Any) -> Tensor:
    is_kept = not (recompute and torch.is_grad_enabled())
    output: Tensor = part(*inputs) if is_kept else checkpoint(part, *inputs, use_reentrant=False)
    return output


def _linear(inputs: int, outputs: int, deviation: float = 0.02) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.normal_(linear.weight, std=deviation)
    nn.init.zeros_(linear.bias)
    return linear
