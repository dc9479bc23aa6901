"""HyenaDNA and Caduceus-PS."""

import torch
from torch import nn
from torch.nn import functional

from orchestra.workloads.genome.layers import complement


def causal_conv(conv, signal):
    """On (batch, channels, length)."""
    taps = conv.weight.shape[-1]
    full = functional.conv1d(signal, conv.weight, conv.bias, padding=taps - 1, groups=conv.groups)
    return full[..., : signal.shape[-1]]


class HyenaDNA(nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.ours = ours

    def forward(self, tokens):
        residual = self.ours.embeddings(tokens)
        for layer in self.ours.layers:
            residual = residual + self.mix(layer.mixer, layer.norm1(residual))
            inner = functional.gelu(layer.mlp.fc1(layer.norm2(residual)), approximate="tanh")
            residual = residual + layer.mlp.fc2(inner)
        return self.ours.embeddings.logits(self.ours.ln_f(residual))

    def mix(self, mixer, hidden):
        a, b, v = causal_conv(mixer.short_filter, mixer.in_proj(hidden).mT).chunk(3, dim=1)
        g, length = b * v, hidden.shape[1]
        size = self.fft_size(length)
        taps = torch.fft.rfft(self.taps(mixer.filter_fn, length).mT, size)
        y = torch.fft.irfft(torch.fft.rfft(g, size) * taps, size)[..., :length]
        return mixer.out_proj((a * (y + mixer.filter_fn.bias[:, None] * g)).mT)

    def fft_size(self, length):
        return 1 << (2 * length - 1).bit_length()

    def taps(self, long, length):
        network, hidden = long.implicit_filter, long.pos_emb.z[:, :length]
        for name in "024":
            hidden = torch.sin(network["1"].freq * network[name](hidden))
        decay = torch.exp(-long.pos_emb.t[:, :length] * long.modulation.deltas.abs())
        return network["6"](hidden) * (decay + long.shift)


class LiteralHyenaDNA(HyenaDNA):
    """With the original's transforms, of exactly twice the row's length."""

    def fft_size(self, length):
        return 2 * length


def loop_scan(u, delta, A, B, C):
    """A position at a time. On a CPU this beats a parallel scan, and forming every decay first."""
    state, outputs = 0, []
    for drive, step, b, c in zip(*(one.unbind(1) for one in (u * delta, delta, B, C)), strict=True):
        state = torch.exp(step[:, None] * A.T) * state + b[..., None] * drive[:, None]
        outputs.append(c[:, None] @ state)
    return torch.cat(outputs, 1)


class Caduceus(nn.Module):
    """For rows with no padding."""

    def __init__(self, ours):
        super().__init__()
        self.ours = ours

    def forward(self, tokens, real=None):
        embeddings = self.ours.embeddings
        p, q = embeddings(tokens), embeddings(complement(tokens).flip(1))
        for layer in self.ours.layers:
            both = torch.cat([q.flip(1, 2), p.flip(1, 2)])
            p, q = (both + self.mix(layer.mixer, layer.norm(both))).chunk(2)
        given, other = (embeddings.logits(self.ours.norm_f(one)) for one in (p, q))
        return given + other.flip(1)[..., complement(torch.arange(16, device=tokens.device))]

    def mix(self, mixer, hidden):
        shared = mixer.mamba_fwd
        backwards = self.mamba(shared, mixer.mamba_rev, hidden.flip(1)).flip(1)
        return self.mamba(shared, shared, hidden) + backwards

    def mamba(self, shared, own, hidden):
        u, z = shared.in_proj(hidden).chunk(2, dim=-1)
        u = functional.silu(causal_conv(own.conv1d, u.mT)).mT.contiguous()
        low_rank, B, C = own.x_proj(u).split(own.sizes, dim=-1)
        delta = functional.softplus(own.dt_proj(low_rank))
        y = loop_scan(u, delta, -own.A_log.T.contiguous().exp().T, B, C) + own.D * u
        return shared.out_proj(y * functional.silu(z))
