"""Muon (Jordan et al., 2024): momentum, made nearly orthogonal before it is applied."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
_ADAM_SIZE = 0.2
"""The root mean square of AdamW's update, which Muon's is given so that one rate serves both."""
_VALUES_AT_ONCE = 1 << 25


class Muon(torch.optim.Optimizer):
    """torch's own came in 2.9, and works in bf16 even on CPUs that must emulate it."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, weight_decay: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:
                    alike[matrix.shape].append(matrix)
            for shape, matrices in alike.items():
                count = max(1, _VALUES_AT_ONCE // shape.numel())
                for first in range(0, len(matrices), count):
                    self._update(matrices[first : first + count], group)

    def _update(self, matrices: list[Any], group: dict[str, Any]) -> None:
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        gradients = [matrix.grad for matrix in matrices]
        momenta = [self.state[matrix]["momentum"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        updates = orthogonal(torch.stack(torch._foreach_lerp(gradients, momenta, _MOMENTUM)))
        rate = group["lr"] * _ADAM_SIZE * max(matrices[0].shape) ** 0.5
        torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(matrices, updates.to(matrices[0].dtype).unbind(), alpha=-rate)


def orthogonal(matrices: Tensor) -> Tensor:
    """Each with its singular values brought near 1, by Newton and Schulz's iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    a, b, c = _QUINTIC
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Those of the linear and recurrent layers in a list of modules; else of all but the ends."""
    lists = [one for one in model.modules() if isinstance(one, nn.ModuleList)]
    layers = [layer for one in lists for layer in one.modules() if is_matrix_layer(layer)]
    layers = layers or list(filter(is_matrix_layer, model.modules()))[1:-1]
    tables = {one.weight for one in model.modules() if isinstance(one, nn.Embedding)}
    own = {one for layer in layers for one in layer.parameters() if one.ndim == 2}
    return {one for one in own - tables if min(one.shape) > 1}


def is_matrix_layer(module: nn.Module) -> bool:
    """`Conv1D` is GPT-2's linear layer."""
    return isinstance(module, nn.Linear | nn.RNNBase) or type(module).__name__ == "Conv1D"
