"""Caduceus (Schiff et al., 2024). Tensors are named as under Ph's `caduceus.backbone.`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestra.workloads.genome.layers import CausalConv, Embeddings, complement, run_layer
from orchestra.workloads.genome.scan import selective_scan
from orchestra.workloads.genome.settings import GenomeModel
from orchestra.workloads.genome.tokens import LOGITS, PAD


class Caduceus(nn.Module):
    """Tokens (batch, length) to the logits of each token (batch, length, 16).

    `real` is false at padding, which then changes no other position. By default that is
    wherever the token is [PAD].
    """

    def __init__(self, settings: GenomeModel) -> None:
        super().__init__()
        self.both_strands = settings.architecture == "caduceus-ps"
        self.exchange_strands = self.both_strands and settings.fused_add_norm
        self.recompute = settings.activation_checkpointing
        self.embeddings = Embeddings(settings.width, settings.dropout)
        self.layers = nn.ModuleList(_Layer(settings) for _ in range(settings.layers))
        self.norm_f = nn.RMSNorm(settings.width, eps=1e-5)

    def forward(self, tokens: Tensor, real: Tensor | None = None) -> Tensor:
        hidden = self.hidden_states(tokens, real)
        if not self.both_strands:
            return self.embeddings.logits(hidden)
        given, other = hidden.chunk(2, dim=-1)
        paired = complement(torch.arange(LOGITS, device=tokens.device))
        return self.embeddings.logits(given) + self.embeddings.logits(other.flip(-1))[..., paired]

    def hidden_states(self, tokens: Tensor, real: Tensor | None = None) -> Tensor:
        """The final norm's output. PS appends the other strand's, with its channels reversed."""
        real = tokens != PAD if real is None else real
        if self.both_strands:  # The other strand rides along as further rows.
            tokens = torch.cat([tokens, complement(tokens).flip(1)])
            real = torch.cat([real, real.flip(1)])
        residual = self.embeddings(tokens)
        for layer in self.layers:
            if self.exchange_strands:
                residual = residual.flip(1, 2).roll(len(residual) // 2, dims=0)
            residual = run_layer(layer, self.recompute, residual, real[..., None])
        hidden: Tensor = self.norm_f(residual)
        if not self.both_strands:
            return hidden
        given, other = hidden.chunk(2)
        return torch.cat([given, other.flip(1, 2)], dim=-1)

    def undecayed(self) -> list[str]:
        """The parameters that the published recipe exempts from weight decay."""
        endings = (".bias", ".A_log", ".D", ".word_embeddings.weight")
        return [name for name, _ in self.named_parameters() if name.endswith(endings)]


class _Layer(nn.Module):
    def __init__(self, settings: GenomeModel) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(settings.width, eps=1e-5)
        self.mixer = _BiMamba(settings)

    def forward(self, residual: Tensor, real: Tensor) -> Tensor:
        return torch.add(residual, self.mixer(self.norm(residual), real))


class _BiMamba(nn.Module):
    """Both directions share their projections and gate, so those are computed once."""

    def __init__(self, settings: GenomeModel) -> None:
        super().__init__()
        self.mamba_fwd = _ProjectedDirection(settings)
        self.mamba_rev = _Direction(settings)

    def forward(self, hidden: Tensor, real: Tensor) -> Tensor:
        u, gate = self.mamba_fwd.in_proj(hidden).chunk(2, dim=-1)
        u = u * real
        y = self.mamba_fwd(u, real) + self.mamba_rev(u.flip(1), real.flip(1)).flip(1)
        mixed: Tensor = self.mamba_fwd.out_proj(y * functional.silu(gate))
        return mixed


class _Direction(nn.Module):
    def __init__(self, settings: GenomeModel) -> None:
        super().__init__()
        inner, state, rank = 2 * settings.width, settings.state_size, math.ceil(settings.width / 16)
        self.sizes = [rank, state, state]
        self.triton = settings.triton
        self.conv1d = CausalConv(inner, 4)
        self.x_proj = nn.Linear(inner, sum(self.sizes), bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        self.A_log = nn.Parameter(torch.arange(1.0, state + 1).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner))
        steps = torch.empty(inner).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_proj.bias = nn.Parameter(steps.expm1().log())  # The inverse of softplus.

    def forward(self, u: Tensor, real: Tensor) -> Tensor:
        u = functional.silu(self.conv1d(u)) * real
        low_rank, B, C = self.x_proj(u).split(self.sizes, dim=-1)
        # The bias is large beside the rest, so the two are added in full precision.
        delta = functional.linear(low_rank, self.dt_proj.weight) + self.dt_proj.bias
        y = selective_scan(u, functional.softplus(delta), -self.A_log.exp(), B, C, self.triton)
        return y + self.D * u


class _ProjectedDirection(_Direction):
    """The release keeps the shared projections under the forward direction's name."""

    def __init__(self, settings: GenomeModel) -> None:
        super().__init__(settings)
        self.in_proj = nn.Linear(settings.width, 4 * settings.width, bias=False)
        self.out_proj = nn.Linear(2 * settings.width, settings.width, bias=False)
        with torch.no_grad():
            self.out_proj.weight /= math.sqrt(settings.layers)
