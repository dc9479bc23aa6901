"""The optimiser, or several as one."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch

from orchestra.config.schema import OptimSettings
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError
from orchestra.training.muon import Muon, hidden_matrices

_OTHERS = "other_optimizers"
# How an optimiser runs depends on the device at hand, not on the one that saved it.
_DEVICE_OPTIONS = ("fused", "foreach", "capturable")


class Optimizers:
    """One or more, stepped and saved as if they were one with all their groups."""

    def __init__(self, parts: Sequence[torch.optim.Optimizer]) -> None:
        self.parts = parts

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]

    def step(self) -> None:
        for part in self.parts:
            part.step()

    def state_dict(self) -> dict[str, Any]:
        """The first's own, with those of the others beside its entries."""
        first, *others = (part.state_dict() for part in self.parts)
        return first | {_OTHERS: others} if others else first

    def load_state_dict(self, saved: dict[str, Any], own_settings: bool = False) -> None:
        """With `own_settings`, the rates, betas and decays stay as they are."""
        states = [saved, *saved.pop(_OTHERS, ())]
        if len(states) != len(self.parts):
            raise ConfigError(
                f"The checkpoint is of {len(states)} optimisers, but the workload now has "
                f"{len(self.parts)}. Restore its code, or choose another run.name."
            )
        for part, own in zip(self.parts, states, strict=True):
            own["state"] = {int(k) if k.isdigit() else k: v for k, v in own["state"].items()}
            for stored, group in zip(own["param_groups"], part.param_groups, strict=False):
                kept = group.keys() - {"params"} if own_settings else _DEVICE_OPTIONS
                stored.update({key: group[key] for key in kept if key in group})
            part.load_state_dict(own)


def build_optimizer(workload: Workload, model: torch.nn.Module) -> Optimizers:
    groups = [dict(group) for group in workload.parameter_groups(model)]
    for group in groups:
        given = group["params"]
        group["params"] = [given] if isinstance(given, torch.Tensor) else list(given)
    groups = [group for group in groups if group["params"]]
    if not groups:
        raise ConfigError(
            f"{type(workload).__name__}.model has no trainable parameter. "
            "Unfreeze some, or include them in parameter_groups."
        )
    given = workload.optimizer(groups) or _described(workload.config.optim, groups, model)
    optimizer = Optimizers(given if isinstance(given, Sequence) else [given])
    held = list(chain.from_iterable(group["params"] for group in optimizer.param_groups))
    if len(optimizer.parts) > 1 and len(set(held)) < len(held):
        raise ConfigError(
            f"{type(workload).__name__}.optimizer gives a parameter to two optimisers, which "
            "would both update it. Give each to one."
        )
    for group in optimizer.param_groups:
        group["peak_lr"] = float(group["lr"])
    return optimizer


def _described(
    settings: OptimSettings, groups: list[dict[str, Any]], model: torch.nn.Module
) -> list[torch.optim.Optimizer]:
    if settings.name != "muon":
        return [_standard(settings, groups)]
    hidden = hidden_matrices(model)

    def part(is_hidden: bool) -> list[dict[str, Any]]:
        own = ([one for one in g["params"] if (one in hidden) == is_hidden] for g in groups)
        return [group | {"params": ones} for group, ones in zip(groups, own, strict=True) if ones]

    muon = [Muon(part(True), settings.lr, settings.weight_decay)] if part(True) else []
    return [*muon, _standard(settings, part(False))] if part(False) else [*muon]


def _standard(settings: OptimSettings, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    common: dict[str, Any] = {
        "lr": settings.lr,
        "weight_decay": settings.weight_decay,
        "fused": all(p.is_floating_point() for group in groups for p in group["params"]),
    }
    first, second = settings.betas
    if settings.name == "sgd":
        return torch.optim.SGD(groups, momentum=first, **common)
    kind = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
    return kind(groups, betas=(first, second), eps=settings.eps, **common)
