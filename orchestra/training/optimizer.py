"""The optimiser and its schedule."""

import math
from typing import Any

import torch

from orchestra.config.schema import OptimSettings
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError

_WSD_DECAY_SHARE = 0.2


def build_optimizer(workload: Workload, model: torch.nn.Module) -> torch.optim.Optimizer:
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
    optimizer = workload.optimizer(groups) or _standard(workload.config.optim, groups)
    for group in optimizer.param_groups:
        group["peak_lr"] = float(group["lr"])
    return optimizer


def _standard(settings: OptimSettings, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    common: dict[str, Any] = {
        "lr": settings.lr,
        "weight_decay": settings.weight_decay,
        "fused": all(p.is_floating_point() for group in groups for p in group["params"]),
    }
    first, second = settings.betas
    if settings.name == "sgd":
        return torch.optim.SGD(groups, momentum=first, **common)
    kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return kind(groups, betas=(first, second), eps=settings.eps, **common)


def rate_multiplier(settings: OptimSettings, decay_steps: int, step: int) -> float:
    """The share of the peak rate that `step`, counted from 1, uses."""
    warmup = round(settings.warmup * decay_steps if settings.warmup < 1 else settings.warmup)
    if step <= warmup:
        start = settings.warmup_lr / settings.lr
        return start + (1 - start) * step / warmup
    if settings.schedule == "constant":
        return 1.0
    held = warmup
    if settings.schedule == "wsd":
        held = max(warmup, round(decay_steps * (1 - _WSD_DECAY_SHARE)))
    # The floor is reached just after the last step, so that no step has a rate of zero.
    done = min(1.0, max(0, step - 1 - held) / max(1, decay_steps - held))
    left = (1 + math.cos(math.pi * done)) / 2 if settings.schedule == "cosine" else 1 - done
    floor = 0.1 if settings.min_lr is None else settings.min_lr / settings.lr
    return floor + (1 - floor) * left
