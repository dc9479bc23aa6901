"""The last completed step, kept where it outlives the workers and the driver.

One unsynchronised write a step makes `steps_lost` exact even when every process is killed.
A bucket has none: a request a step would cost too much.
"""

import os
from contextlib import suppress

from orchestra.storage import Location

_FILE = ".step"


class StepFile:
    def __init__(self, run: Location) -> None:
        self._descriptor: int | None = None
        if run.is_remote:
            return
        with suppress(OSError):
            self._descriptor = os.open((run / _FILE).local(), os.O_WRONLY | os.O_CREAT, 0o666)

    def set(self, step: int) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.pwrite(self._descriptor, b"%20d\n" % step, 0)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def read_step_file(run: Location) -> int:
    try:
        return int((run / _FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return 0


def reset_step_file(run: Location) -> None:
    (run / _FILE).remove()
