"""Whether a step's update is applied. Every rank decides alike, from the same numbers."""

import math
from dataclasses import dataclass, field

import numpy as np

NO_TARGET = "no_target"
OVERFLOW = "overflow"
NON_FINITE = "non_finite"
SPIKE = "spike"

_SCALE_GROWTH_STEPS = 2000
_MAX_SCALE = 2.0**24
_SPIKE_WINDOW = 128
_SPIKE_DEVIATIONS = 6


@dataclass
class Guards:
    """Part of the saved state."""

    nominal_count: float = 0.0
    """The last batch's count of targets, as a power of two, so that dividing by it is exact."""
    loss_scale: float = 2.0**16
    steps_at_scale: int = 0
    non_finite_streak: int = 0
    no_target_streak: int = 0
    recent: list[list[float]] = field(default_factory=list)
    """Loss and gradient norm of the latest steps, when spikes are skipped."""

    def reason_to_skip(
        self, count: float, loss: float, norm: float, scaled: bool, skip_spikes: bool
    ) -> str | None:
        self.no_target_streak = self.no_target_streak + 1 if count == 0 else 0
        if count == 0:
            return NO_TARGET
        if not math.isfinite(norm) and math.isfinite(loss) and scaled and self.loss_scale > 1:
            self.loss_scale, self.steps_at_scale = self.loss_scale / 2, 0
            return OVERFLOW
        if not math.isfinite(count + loss + norm):
            self.non_finite_streak += 1
            return NON_FINITE
        self.non_finite_streak = 0
        self.nominal_count = power_of_two(count)
        self.steps_at_scale += scaled
        if self.steps_at_scale == _SCALE_GROWTH_STEPS:
            self.loss_scale, self.steps_at_scale = min(self.loss_scale * 2, _MAX_SCALE), 0
        return SPIKE if skip_spikes and self._is_spike([loss, norm]) else None

    def _is_spike(self, values: list[float]) -> bool:
        window = np.array(self.recent)
        # Spikes enter the window too, so a lasting change is accepted after a few steps.
        self.recent = [*self.recent, values][-_SPIKE_WINDOW:]
        if len(window) < _SPIKE_WINDOW // 2:
            return False
        return bool((values > window.mean(0) + _SPIKE_DEVIATIONS * window.std(0, ddof=1)).any())


def power_of_two(value: float) -> float:
    return math.ldexp(1.0, math.frexp(value)[1])
