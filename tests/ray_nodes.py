"""Real Ray clusters on this machine, started as a user starts them: with `ray start`."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import ROOT, wait_until

RAY = str(Path(sys.executable).with_name("ray"))
_MARK = "ORCHESTRA_TEST_NODE"


def keep_ray_local():
    """Call before Ray or torch is imported. Clusters then stay on loopback and report nothing."""
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        RAY_AUTH_TOKEN=secrets.token_hex(16),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        OMP_NUM_THREADS="1",
    )


class LocalCluster:
    """A head alone. On loopback `ray start` adds no second node; `tests.checks.nodes` does."""

    def __init__(self, cpus, dashboard=False, cwd=None, env=None, gpus=0, store_mb=200):
        self._directory = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        # With this file in its home, Ray does not ask cloud metadata addresses where it is.
        (self._directory / "ray_bootstrap_config.yaml").write_text("{}")
        port, dashboard_port = free_port(), free_port()
        self.address = f"127.0.0.1:{port}"
        self.dashboard = f"http://127.0.0.1:{dashboard_port}"
        command = [RAY, "start", "--head", "--block", f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
        command += [f"--port={port}", f"--temp-dir={self._directory}", "--disable-usage-stats"]
        command += [f"--include-dashboard={dashboard}", f"--dashboard-port={dashboard_port}"]
        command += [f"--object-store-memory={store_mb}000000"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--dashboard-agent-listen-port={free_port()}"]
        environment = {
            **os.environ,
            "HOME": str(self._directory),
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "SPT_NOENV": "1",  # Or renaming a process would wipe the mark from its environment.
            _MARK: self._directory.name,
            **(env or {}),
        }
        log = self._directory / "start.log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, stdout=output, stderr=output, env=environment, cwd=cwd or self._directory
            )
        wait_until(lambda: "--block" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_marked(_MARK, self._directory.name)
        self._process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)


def marked_processes(variable, value):
    """The live processes that inherited this from their environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == value:
                found.append(process)
    return found


def kill_marked(variable, value):
    """With no warning, as when a machine loses power."""
    while processes := marked_processes(variable, value):
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
