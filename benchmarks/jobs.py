"""A command and all the processes that it starts, to be paused or ended as one."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.ray_nodes import kill_marked, marked_processes
from tests.support import ROOT, wait_until

_MARK = "ORCHESTRA_BENCHMARK_JOB"


class Job:
    """`python WORDS`, with a home and a temporary directory of its own."""

    def __init__(self, *words, **variables):
        # Short, because Ray's sockets go there.
        self._home = Path(tempfile.mkdtemp(prefix="b-", dir="/tmp"))
        # With this file in its home, Ray does not ask cloud metadata addresses where it is.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            **os.environ,
            **dict.fromkeys(["HOME", "TMPDIR", "RAY_TMPDIR", _MARK], str(self._home)),
            "PYTHONPATH": str(ROOT),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "SPT_NOENV": "1",  # Or renaming a process would wipe the mark from its environment.
            **variables,
        }
        self._command = [sys.executable, *map(str, words)]
        self.started = time.time()
        with (self._home / "output").open("w") as output:
            self.process = subprocess.Popen(
                self._command, cwd=ROOT, env=environment, stdout=output, stderr=output
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_marked(_MARK, str(self._home))
        self.process.wait()
        shutil.rmtree(self._home, ignore_errors=True)

    def processes(self):
        return marked_processes(_MARK, str(self._home))

    def wait_for(self, condition, timeout_s=600):
        """The condition's first true value, which must come before the command ends."""

        def value():
            ended = self.process.poll() is not None
            if not (found := condition()) and ended:
                output = (self._home / "output").read_text(errors="replace")
                command, status = " ".join(self._command), self.process.returncode
                raise RuntimeError(f"{command} ended early, with {status}:\n{output[-3000:]}")
            return found

        return wait_until(value, timeout_s)

    def pause(self):
        self._signal(signal.SIGSTOP)

    def resume(self):
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(number)


def orchestra_job(*arguments, settings):
    return Job("-m", "orchestra", *arguments, *(f"{k}={v}" for k, v in settings.items()))
