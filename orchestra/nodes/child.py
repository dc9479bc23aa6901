"""A process that runs checks, so that a crash or a hang costs nothing else."""

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from orchestra.nodes.facts import CRASHED, HUNG, KILLED, Outcome

_EXIT_S = 5.0
_TAIL_BYTES = 4096


class Inline:
    """Runs checks in this process, with no time limit."""

    def ask(self, limit_s: float, function: Callable[..., Any], *arguments: Any) -> Outcome:
        return attempt(function, *arguments)

    def end(self) -> None:
        """Interrupt any call. The next one gets a new process."""


class Child(Inline):
    """Takes one call at a time. The process starts when it is needed."""

    def __init__(self, environment: Mapping[str, str], start_limit_s: float) -> None:
        self._environment, self._start_limit_s = environment, start_limit_s
        self._process: _Process | None = None
        self._turn = threading.Lock()

    def ask(self, limit_s: float, function: Callable[..., Any], *arguments: Any) -> Outcome:
        with self._turn:
            if self._process is None or self._process.ended:
                self._process = _Process(self._environment)
                if (greeting := self._process.answer(self._start_limit_s)).error:
                    return greeting
            with suppress(OSError):  # The answer tells how it died.
                self._process.line.send((function, arguments))
            return self._process.answer(limit_s)

    def end(self) -> None:
        if self._process:
            self._process.kill()


class _Process:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.ended = False
        self.line, theirs = Pipe()
        their_lifeline, self._lifeline = Pipe(duplex=False)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs, their_lifeline:
            descriptors = theirs.fileno(), their_lifeline.fileno()
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", __spec__.name, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=descriptors,
                start_new_session=True,
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                    "OMP_NUM_THREADS": "1",
                    "RAY_ENABLE_AUTO_CONNECT": "0",  # Or a workload's call would start a Ray.
                    **environment,
                },
            )

    def answer(self, limit_s: float) -> Outcome:
        try:
            if self.line.poll(limit_s):
                outcome: Outcome = self.line.recv()
                return outcome
        except (EOFError, OSError):
            return self._post_mortem()
        self.kill()
        return Outcome(error=f"it hung: no answer in {limit_s:.0f} s", kinds=(HUNG,))

    def kill(self) -> None:
        if not self.ended:
            self.ended = True
            with suppress(OSError):
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._reap()

    def _reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):  # Inside a broken driver, it may never go.
            self._popen.wait(_EXIT_S)

    def _post_mortem(self) -> Outcome:
        self._reap()
        self.kill()
        status = self._popen.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _TAIL_BYTES))
        said = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
        return Outcome(
            error=": ".join([f"its process crashed ({how})", *said]),
            kinds=(KILLED if status == -signal.SIGKILL else CRASHED,),
        )

    def __del__(self) -> None:
        self._output.close()


def attempt(function: Callable[..., Any], *arguments: Any) -> Outcome:
    try:
        return Outcome(function(*arguments))
    except (Exception, SystemExit) as error:
        return Outcome.of_error(error)


def _die_with_parent(lifeline: int) -> None:
    """The pipe closes when the parent dies, however it does."""
    if sys.platform == "linux":  # The kernel acts even while a hung check holds the interpreter.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _serve(descriptor: int, lifeline: int) -> None:
    _die_with_parent(lifeline)
    os.set_inheritable(descriptor, False)
    line = Connection(descriptor)
    line.send(Outcome())
    while True:
        function, arguments = line.recv()
        line.send(attempt(function, *arguments))


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
