"""When rank 0 saves, and the thread that writes."""

import errno
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from orchestra.errors import StorageError
from orchestra.training.channel import DriverChannel
from orchestra.training.checkpoint import LONGEST_INTERVAL_S, SHORTEST_INTERVAL_S, Checkpoint
from orchestra.training.messages import CopyFailed, Notice, Plan, Saved, SaveFailed, Stage
from orchestra.training.state import Snapshot, TrainingState

_COST_SHARE = 0.01
_FREEZE_TIMEOUT_S = 30.0
_COPY_S, _SLOWEST_COPY_BYTES_PER_S = 10.0, 2e8
_LOOK_FOR_SPACE_S = 0.5
_NO_SPACE = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)


class Saver:
    def __init__(self, state: TrainingState, plan: Plan, channel: DriverChannel) -> None:
        self._state, self._run, self._channel = state, plan.run, channel
        self._settings = plan.workload.config.checkpoint
        self._freeze_s = min(_FREEZE_TIMEOUT_S, plan.workload.config.cluster.stall_timeout_s)
        self._patience_s = plan.workload.config.cluster.patience_s
        self.lacks_space = False
        """Training must then `wait`: a step that is made now might never be saved."""
        self.last_begun = 0
        """The step of the last save that went to the background."""
        self._saved_step = state.step
        self._saved_at = time.monotonic()
        self._cost_s = 0.0
        self._writer: threading.Thread | None = None
        # A rescue and a save that was under way would share the one copy on the host.
        self._copying = threading.Lock()

    def is_due(self) -> bool:
        every, every_s = self._settings.every, self._settings.every_s
        if every and self._state.step % every == 0:
            return True
        if self._writer and self._writer.is_alive():  # The clock can wait; training should not.
            return False
        if every is None and every_s is None:
            every_s = min(LONGEST_INTERVAL_S, max(SHORTEST_INTERVAL_S, self._cost_s / _COST_SHARE))
        return bool(every_s and time.monotonic() - self._saved_at >= every_s)

    def save(self) -> None:
        """Copy the state now; write it in the background."""
        self.wait()
        with self._copying:
            if self._saved_step != self._state.step:
                self._saved_at = time.monotonic()
                self._writer = threading.Thread(
                    target=self._write, args=[self._state.snapshot()], daemon=True
                )
                self._writer.start()
                self.last_begun = self._state.step

    def wait(self) -> None:
        self._channel.proceed(Stage.SAVE)
        if self._writer:
            self._writer.join()

    def freeze(self) -> int | None:
        return self._state.freeze(self._freeze_s)

    def rescue(self) -> None:
        threading.Thread(target=_abort_collectives, daemon=True).start()
        with self._copy_limit():
            self._copying.acquire()
        try:
            self._save_frozen()
        finally:
            self._copying.release()

    def _save_frozen(self) -> None:
        if self._writer:
            self._writer.join()
        if self._saved_step == self._state.step:
            return
        self._saved_at = time.monotonic()
        try:
            with self._copy_limit():
                snapshot = self._state.snapshot()
        except Exception as error:  # A lost device fails in many ways.
            self._channel.send(CopyFailed(" ".join(str(error).split())[:200]))
        else:
            self._write(snapshot, rescue=True)

    @contextmanager
    def _copy_limit(self) -> Iterator[None]:
        """A copy from a stuck device cannot be interrupted, but the driver can be told."""
        limit_s = _COPY_S + self._state.size() / _SLOWEST_COPY_BYTES_PER_S
        blocked = CopyFailed(f"the copy from its device was blocked for {limit_s:.0f} s", True)
        timer = threading.Timer(limit_s, self._channel.send, [blocked])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _write(self, snapshot: Snapshot, rescue: bool = False) -> None:
        try:
            self._write_when_there_is_space(snapshot)
        except Exception as error:
            text = str(error) if isinstance(error, StorageError) else repr(error)
            self._channel.send(SaveFailed(snapshot.step, text, self.lacks_space, rescue))
        else:
            self._saved_step, self._cost_s = snapshot.step, time.monotonic() - self._saved_at
            self._channel.send(Saved(snapshot.step, self._cost_s, snapshot.train_seconds))

    def _write_when_there_is_space(self, snapshot: Snapshot) -> None:
        size, deadline = sum(map(len, snapshot.files.values())), 0.0
        while True:
            try:
                Checkpoint.at(self._run, snapshot.step).write(snapshot.files)
            except StorageError as error:
                is_full = any(words in str(error) for words in _NO_SPACE)
                if is_full and not self.lacks_space:
                    self.lacks_space, deadline = True, time.monotonic() + self._patience_s
                    self._channel.send(Notice(self._call_for_space(snapshot.step, size)))
                if not (is_full and self._await_space(size, deadline)):
                    raise
            else:
                self.lacks_space = False
                return

    def _call_for_space(self, step: int, size: int) -> str:
        return (
            f"The disk of {self._run} is full. Training is held, so that no step is lost. Free "
            f"{size / 1e6:,.0f} MB for the checkpoint of step {step} within "
            f"{self._patience_s:.0f} s (cluster.wait_s), and it goes on."
        )

    def _await_space(self, size: int, deadline: float) -> bool:
        while time.monotonic() < deadline:
            self._channel.tick()
            time.sleep(_LOOK_FOR_SPACE_S)
            if (self._run.free_bytes() or 0) > size:
                return True
        return False


def _abort_collectives() -> None:
    """DDP may be copying to the host behind an all-reduce that never ends.

    CUDA holds every other thread's copies until that one is done. The state is frozen by now, so
    what the aborted all-reduce leaves cannot reach it.
    """
    if dist.is_initialized() and dist.get_backend() == "nccl":
        with suppress(RuntimeError):
            dist.group.WORLD.abort()  # type: ignore[union-attr]
