"""scBERT's learning rate: cycles that grow longer and lower."""

import math

RISE_EPOCHS, _FIRST_FALL_EPOCHS, _PEAK_RATIO = 5, 10, 0.9


def warm_restarts(epoch: int, floor: float) -> float:
    """The multiplier of the rate, from `floor` to 1."""
    fall, peak = _FIRST_FALL_EPOCHS, 1.0
    while epoch >= RISE_EPOCHS + fall:
        epoch, fall, peak = epoch - RISE_EPOCHS - fall, 2 * fall, _PEAK_RATIO * peak
    if epoch < RISE_EPOCHS:
        height = epoch / RISE_EPOCHS
    else:
        height = (1 + math.cos(math.pi * (epoch - RISE_EPOCHS) / fall)) / 2
    return floor + (peak - floor) * height
