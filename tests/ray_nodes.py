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
    """Nodes are known by the names that they were added under; the first is "head"."""

    def __init__(self, cpus, dashboard=False, cwd=None, env=None, gpus=0):
        self.directory = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        # With this file in its home, Ray does not ask cloud metadata addresses where it is.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        port, dashboard_port = _free_port(), _free_port()
        self.address = f"127.0.0.1:{port}"
        self.dashboard = f"http://127.0.0.1:{dashboard_port}"
        self._cwd, self._nodes = cwd or self.directory, {}
        options = ["--head", f"--port={port}", f"--temp-dir={self.directory}"]
        options += [f"--include-dashboard={dashboard}", "--disable-usage-stats"]
        if dashboard:
            options += [f"--dashboard-port={dashboard_port}"]
        self._start("head", cpus, gpus, options, env)

    def add_node(self, name, cpus=1, env=None, gpus=0):
        """`env` is that node's own environment. Returns the node's id."""
        self._start(name, cpus, gpus, [f"--address={self.address}"], env)
        return self.node_id(name)

    def node_id(self, name):
        for process in self._processes(name):
            with suppress(psutil.Error):
                for word in process.cmdline() if process.name() == "raylet" else ():
                    if word.startswith("--node_id="):
                        return word.partition("=")[2]
        raise LookupError(name)

    def kill_node(self, name):
        """With no warning, as when a machine loses power."""
        while processes := self._processes(name):
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            self._nodes[name][0].wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(self._nodes):
            self.kill_node(name)
        shutil.rmtree(self.directory, ignore_errors=True)

    def _start(self, name, cpus, gpus, options, env):
        log, mark = self.directory / f"{name}.log", secrets.token_hex(8)
        command = [RAY, "start", "--block", f"--num-cpus={cpus}", f"--num-gpus={gpus}", *options]
        command += ["--object-store-memory=200000000", "--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--dashboard-agent-listen-port={_free_port()}"]
        environment = {
            **os.environ,
            "HOME": str(self.directory),
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "SPT_NOENV": "1",  # Or renaming a process would wipe the mark from its environment.
            _MARK: mark,
            **(env or {}),
        }
        with log.open("w") as output:
            process = subprocess.Popen(
                command, stdout=output, stderr=output, env=environment, cwd=self._cwd
            )
        self._nodes[name] = process, mark
        wait_until(lambda: "--block" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()

    def _processes(self, name):
        return marked_processes(_MARK, self._nodes[name][1])


def marked_processes(variable, value):
    """The live processes that inherited this from their environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == value:
                found.append(process)
    return found


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
