"""The learning rate at each step. Importing this does not import torch."""

import math

from orchestra.config.schema import OptimSettings


def rate_multiplier(
    settings: OptimSettings, decay_steps: int, step: int, decay_from: int = 0
) -> float:
    """The share of the peak rate that `step`, counted from 1, uses."""
    warmup = settings.warmup_steps(decay_steps)
    if step <= warmup:
        start = settings.warmup_lr / settings.lr
        return start + (1 - start) * step / warmup
    if settings.schedule == "constant":
        return 1.0
    held = settings.held_steps(decay_steps, decay_from)
    # The floor is reached just after the last step, so that no step has a rate of zero.
    done = min(1.0, max(0, step - 1 - held) / max(1, decay_steps - held))
    left = (1 + math.cos(math.pi * done)) / 2 if settings.schedule == "cosine" else 1 - done
    floor = 0.1 if settings.min_lr is None else settings.min_lr / settings.lr
    return floor + (1 - floor) * left
