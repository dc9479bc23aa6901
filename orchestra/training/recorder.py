"""What a worker records of its steps: how fast they go, which were skipped, and any traces."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.profiler import ProfilerActivity, profile

from orchestra.contract.source import Dataset
from orchestra.errors import StorageError, TrainingError
from orchestra.training.channel import DriverChannel
from orchestra.training.guards import NON_FINITE, SPIKE
from orchestra.training.memory import peak_bytes
from orchestra.training.messages import Notice, PeakMemory, Plan, Stage, Trained, UpdateSkipped
from orchestra.training.state import TrainingState
from orchestra.training.step import Outcome

DATA_WAIT, SAVE_WAIT = "data_wait_s", "save_wait_s"


def tokens_in_a_row(dataset: Dataset) -> int | None:
    """Only a column like that of `token_rows` is known to hold tokens."""
    shape, kind = dataset.shapes.get("tokens", ()), dataset.dtypes.get("tokens", "")
    return shape[0] if len(shape) == 1 and kind.startswith(("int", "uint")) else None


class Meter:
    """`peak_rows_per_s` is the rate at which the group's devices would be fully used."""

    def __init__(
        self,
        step: int,
        batch_size: int,
        length: int | None,
        peak_rows_per_s: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._batch_size, self._length, self._peak = batch_size, length, peak_rows_per_s
        self._clock = clock
        self._waits = {DATA_WAIT: 0.0, SAVE_WAIT: 0.0}
        self.restart(step)

    def restart(self, step: int) -> None:
        """Leave the time so far out of the next rate. The waits are kept."""
        self._step, self._since = step, self._clock()

    @contextmanager
    def waiting(self, kind: str) -> Iterator[None]:
        started = self._clock()
        yield
        self._waits[kind] += self._clock() - started

    def read(self, step: int) -> dict[str, float]:
        """The figures since the last reading."""
        rate = (step - self._step) * self._batch_size / (self._clock() - self._since)
        figures = {"rows_per_s": rate}
        if self._length:
            figures["tokens_per_s"] = rate * self._length
        if self._peak:
            figures["mfu"] = rate / self._peak
        figures |= {kind: round(seconds, 6) for kind, seconds in self._waits.items()}
        self._waits = dict.fromkeys(self._waits, 0.0)
        self.restart(step)
        return figures


_LONG_STREAK = 10
_NOTABLE_RISE = 1.01


class Recorder:
    """Only rank 0 sends. Every rank keeps the records, since any may have to save them."""

    def __init__(
        self,
        state: TrainingState,
        plan: Plan,
        channel: DriverChannel,
        meter: Meter,
        steps_per_epoch: int,
    ) -> None:
        self.meter = meter
        self._state, self._channel, self._leader = state, channel, channel.rank == 0
        self._every, self._last_step = plan.workload.config.log.every, plan.steps
        self._steps_per_epoch = steps_per_epoch
        self._peak = 0

    def note_memory(self) -> None:
        """Every rank sends this, whenever it has risen by more than a trifle."""
        if (peak := peak_bytes(self._state.device)) > self._peak * _NOTABLE_RISE:
            self._peak = peak
            self._channel.send(PeakMemory(peak), urgent=False)

    def record(self, outcome: Outcome) -> None:
        step = self._state.step
        if self._leader and outcome.skipped in (NON_FINITE, SPIKE):
            self._channel.send(UpdateSkipped(step, outcome.skipped))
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
            self._channel.send(Trained(record), urgent=False)

    def require_learning(self) -> None:
        step, guards = self._state.step, self._state.guards
        if guards.non_finite_streak >= _LONG_STREAK:
            raise TrainingError(
                f"The loss or gradient was not finite in {guards.non_finite_streak} steps in a "
                f"row, up to step {step}; events.jsonl lists their rows. Resume with "
                "train.precision=fp32, or start a new run with a lower optim.lr or mended data."
            )
        if self._leader and guards.no_target_streak == min(_LONG_STREAK, self._last_step):
            self._channel.send(
                Notice(
                    f"The {guards.no_target_streak} batches up to step {step} had no target, so "
                    "they changed no weight. Check the data, and the count that is given to Mean."
                )
            )


class Tracer:
    """`log.profile`: a torch profiler trace of chosen steps, from each rank."""

    def __init__(self, plan: Plan, channel: DriverChannel, device: torch.device) -> None:
        self._run, self._channel = plan.run, channel
        self._steps = set(plan.workload.config.log.profile)
        self._activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            self._activities.append(ProfilerActivity.CUDA)
        if channel.rank == 0 and (
            late := sorted(step for step in self._steps if step > plan.steps)
        ):
            channel.send(Notice(f"log.profile has {late}, but the run ends at step {plan.steps}."))

    def around(self, step: int) -> AbstractContextManager[None]:
        return self._traced(step) if step in self._steps else nullcontext()

    @contextmanager
    def _traced(self, step: int) -> Iterator[None]:
        """A trace that cannot be written costs a notice, not the run."""
        channel = self._channel
        channel.mark(Stage.SETUP)  # The profiler may take seconds to start, and to stop.
        with profile(activities=self._activities, record_shapes=True, acc_events=True) as profiler:
            yield
            channel.mark(Stage.SAVE)
        try:
            with (self._run / f"profiles/step-{step}-rank-{channel.rank}.json").staged() as path:
                profiler.export_chrome_trace(str(path))
        except (StorageError, OSError, RuntimeError) as error:
            channel.send(
                Notice(f"Rank {channel.rank} could not write its trace of step {step}. {error}")
            )
