"""When rank 0 saves, and the thread that writes."""

import threading
import time

from orchestra.errors import StorageError
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.link import Link
from orchestra.training.messages import Plan, Saved, SaveFailed, Stage
from orchestra.training.state import Snapshot, TrainingState

_SHORTEST_S, _LONGEST_S = 30.0, 600.0
_COST_SHARE = 0.01
_FREEZE_TIMEOUT_S = 30.0


class Saver:
    def __init__(self, state: TrainingState, plan: Plan, link: Link) -> None:
        self._state, self._run, self._link = state, plan.run, link
        self._settings = plan.workload.config.checkpoint
        self._freeze_s = min(_FREEZE_TIMEOUT_S, plan.workload.config.cluster.stall_timeout_s)
        self._saved_step = state.step
        self._saved_at = time.monotonic()
        self._cost_s = 0.0
        self._writer: threading.Thread | None = None

    def is_due(self) -> bool:
        every, every_s = self._settings.every, self._settings.every_s
        if every and self._state.step % every == 0:
            return True
        if self._writer and self._writer.is_alive():  # The clock can wait; training should not.
            return False
        if every is None and every_s is None:
            every_s = min(_LONGEST_S, max(_SHORTEST_S, self._cost_s / _COST_SHARE))
        return bool(every_s and time.monotonic() - self._saved_at >= every_s)

    def save(self) -> None:
        """Copy the state now; write it in the background."""
        self.wait()
        if self._saved_step != self._state.step:
            self._saved_at = time.monotonic()
            self._writer = threading.Thread(
                target=self._write, args=[self._state.snapshot()], daemon=True
            )
            self._writer.start()

    def wait(self) -> None:
        self._link.proceed(Stage.SAVE)
        if self._writer:
            self._writer.join()

    def freeze(self) -> int | None:
        return self._state.freeze(self._freeze_s)

    def rescue(self) -> None:
        if self._writer:
            self._writer.join()
        self._saved_at = time.monotonic()
        try:
            if self._saved_step != self._state.step:
                self._write(self._state.snapshot())
        except Exception as error:  # A lost device fails in many ways.
            self._link.send(SaveFailed(self._state.step, str(error)))

    def _write(self, snapshot: Snapshot) -> None:
        try:
            Checkpoint.at(self._run, snapshot.step).write(snapshot.files())
        except Exception as error:
            text = str(error) if isinstance(error, StorageError) else repr(error)
            self._link.send(SaveFailed(snapshot.step, text))
        else:
            self._saved_step, self._cost_s = snapshot.step, time.monotonic() - self._saved_at
            self._link.send(Saved(snapshot.step, self._cost_s, snapshot.train_seconds))
