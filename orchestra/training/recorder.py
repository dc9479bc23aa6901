"""What a worker tells the driver of its steps: the journal's records, and skipped updates."""

import math
import time

from orchestra.errors import TrainingError
from orchestra.training.guards import NON_FINITE, SPIKE
from orchestra.training.link import Link
from orchestra.training.memory import peak_bytes
from orchestra.training.messages import Notice, PeakMemory, Plan, Trained, UpdateSkipped
from orchestra.training.meter import Meter
from orchestra.training.state import TrainingState
from orchestra.training.step import Outcome

_LONG_STREAK = 10
_NOTABLE_RISE = 1.01


class Recorder:
    """Only rank 0 sends. Every rank keeps the records, since any may have to save them."""

    def __init__(
        self, state: TrainingState, plan: Plan, link: Link, meter: Meter, steps_per_epoch: int
    ) -> None:
        self.meter = meter
        self._state, self._link, self._leader = state, link, link.rank == 0
        self._every, self._last_step = plan.workload.config.log.every, plan.steps
        self._steps_per_epoch = steps_per_epoch
        self._peak = 0

    def note_memory(self) -> None:
        """Every rank sends this, whenever it has risen by more than a trifle."""
        if (peak := peak_bytes(self._state.device)) > self._peak * _NOTABLE_RISE:
            self._peak = peak
            self._link.send(PeakMemory(peak), urgent=False)

    def record(self, outcome: Outcome) -> None:
        step = self._state.step
        if self._leader and outcome.skipped in (NON_FINITE, SPIKE):
            self._link.send(UpdateSkipped(step, outcome.skipped))
        is_due = step % self._every == 0 or step == self._last_step
        if is_due or not self._peak:
            self.note_memory()
        if not is_due:
            return
        record = {
            "step": step,
            "split": "train",
            "loss": outcome.loss if math.isfinite(outcome.loss) else None,
            "time": time.time(),
            "lr": outcome.lr,
            "grad_norm": outcome.grad_norm if math.isfinite(outcome.grad_norm) else None,
            "epoch": step / self._steps_per_epoch,
            **self.meter.read(step),
        }
        if outcome.skipped:
            record["skipped"] = outcome.skipped
        self._state.records.append(record)
        if self._leader:
            self._link.send(Trained(record), urgent=False)

    def require_learning(self) -> None:
        step, guards = self._state.step, self._state.guards
        if guards.non_finite_streak >= _LONG_STREAK:
            raise TrainingError(
                f"The loss or gradient was not finite in {guards.non_finite_streak} steps in a "
                f"row, up to step {step}; events.jsonl lists their rows. Resume with "
                "train.precision=fp32, or start a new run with a lower optim.lr or mended data."
            )
        if self._leader and guards.no_target_streak == min(_LONG_STREAK, self._last_step):
            self._link.send(
                Notice(
                    f"The {guards.no_target_streak} batches up to step {step} had no target, so "
                    "they changed no weight. Check the data, and the count that is given to Mean."
                )
            )
