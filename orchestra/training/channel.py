"""A worker's line to the driver. It has threads of its own, so it works while training is stuck."""

import queue
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from orchestra.training.messages import (
    Beat,
    Command,
    Halt,
    Halted,
    Quit,
    Report,
    Rescue,
    Stage,
)

# With the driver's own wait for reports, this keeps the journals current within a second.
_BEAT_S = 0.4

C = TypeVar("C", bound=Command)


class Halting(BaseException):
    """Unwinds the training thread once the driver has halted the group."""


class Rescuable(Protocol):
    last_begun: int

    def freeze(self) -> int | None:
        """Allow no more updates. Give the last completed step, or None if the state is torn."""

    def rescue(self) -> None:
        """Save the frozen state, and report how that went."""


class DriverChannel:
    """Make it on the training thread."""

    def __init__(
        self, rank: int, send: Callable[[list[Report]], object], receive: Callable[[], Command]
    ) -> None:
        self.rank = rank
        self.step = 0
        self.stage = Stage.SETUP
        self.warm = False
        self.rows: Any = None
        """The ids of the rows in hand, for the report of an error."""
        self.rescuable: Rescuable | None = None
        self._send, self._receive = send, receive
        self._trainer = threading.get_ident()
        self._ticks = 0
        self._outbox: deque[Report] = deque()
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._halted = self._closing = False
        self._wake = threading.Event()
        self._reporter = threading.Thread(target=self._report, daemon=True)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._reporter.start()
        self._listener.start()

    def mark(self, stage: Stage) -> None:
        """Tell the watchdog that training moves."""
        if stage is Stage.EVALUATE and self.stage is not stage:
            self._wake.set()  # If memory now runs out, the driver must know in what.
        self.stage = stage
        self._ticks += 1

    def tick(self) -> None:
        """As `mark`, from a thread for which training may be waiting."""
        self._ticks += 1

    def completed(self, step: int) -> None:
        self.step = step
        if not self.warm:
            self.warm = True
            self._wake.set()

    def proceed(self, stage: Stage) -> None:
        """As `mark`, at a place where the training thread may be told to go no further."""
        if self._halted:
            raise Halting
        self.mark(stage)

    def send(self, report: Report, urgent: bool = True) -> None:
        self._outbox.append(report)
        if urgent:
            self._wake.set()

    def expect(self, kind: type[C]) -> C:
        """Wait for the driver's word."""
        self.proceed(Stage.WAIT)
        command = self._inbox.get()
        if not isinstance(command, kind):
            raise Halting
        return command

    def stand_by(self) -> None:
        """Stay alive, and able to save, until the driver says to quit."""
        self._listener.join()

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._reporter.join()

    def _report(self) -> None:
        closing = False
        while not closing:
            self._wake.wait(_BEAT_S)
            self._wake.clear()
            closing = self._closing
            reports = [self._outbox.popleft() for _ in range(len(self._outbox))]
            self._send([*reports, Beat(self.step, self._ticks, self.stage, self.warm)])

    def _listen(self) -> None:
        command: Command | None = None
        while not isinstance(command, Quit):
            try:
                command = self._receive()
            except EOFError:
                command = Quit()
            self._obey(command)

    def _obey(self, command: Command) -> None:
        # Freezing and saving may take long, and the beats must go on meanwhile.
        if isinstance(command, Halt):
            threading.Thread(target=self._answer_halt, args=[self._stack()], daemon=True).start()
        elif isinstance(command, Rescue) and command.rank == self.rank and self.rescuable:
            threading.Thread(target=self.rescuable.rescue, daemon=True).start()
        self._halted |= isinstance(command, Halt | Quit)
        self._inbox.put(command)

    def _answer_halt(self, stack: str) -> None:
        step = self.rescuable.freeze() if self.rescuable else None
        last_save = self.rescuable.last_begun if self.rescuable else 0
        self.send(Halted(self.step if step is None else step, step is not None, stack, last_save))

    def _stack(self) -> str:
        frame = sys._current_frames().get(self._trainer)
        return "".join(traceback.format_stack(frame, limit=20)) if frame else ""
