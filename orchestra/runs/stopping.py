"""Reasons to save and stop: a signal, or the time limit."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from orchestra.config.schema import RunSettings

_SLURM_MARGIN_S = 120.0


class StopRequest:
    """While it is entered, SIGINT and SIGTERM interrupt the caller, unless they are `deferred`."""

    def __init__(self, settings: RunSettings) -> None:
        limit = settings.time_limit_s()
        self._deadline = min(_slurm_deadline(), math.inf if limit is None else time.time() + limit)
        self._signal: str | None = None
        self._deferred = False
        self._handlers = ExitStack()

    @property
    def reason(self) -> str | None:
        return self._signal or ("the time limit" if time.time() >= self._deadline else None)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """There is work to save, so a signal only sets `reason`. A second Ctrl-C interrupts."""
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._handlers.callback(signal.signal, number, signal.signal(number, self._note))
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.close()

    def _note(self, number: int, _: object) -> None:
        # Schedulers often send SIGTERM more than once.
        repeated, self._signal = self._signal is not None, signal.Signals(number).name
        if number == signal.SIGINT if repeated else not self._deferred:
            raise KeyboardInterrupt


def _slurm_deadline() -> float:
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if not end.isdigit() or int(end) <= time.time():
        return math.inf
    return int(end) - min(_SLURM_MARGIN_S, (int(end) - time.time()) / 10)
