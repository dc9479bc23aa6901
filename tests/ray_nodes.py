"""Real Ray clusters on this machine, each of which takes its processes and files with it."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir, suppress
from functools import cached_property
from pathlib import Path
from unittest import mock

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


class RayHome:
    """A cluster's directory, and the environment by which its processes are found and ended."""

    def __init__(self):
        # Not under pytest's directory: a socket's path must be short.
        self.home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        # With this file in its home, Ray does not ask cloud metadata addresses where it is.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.variables = {
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "PYTHONUNBUFFERED": "1",
            "SPT_NOENV": "1",  # Or renaming a process would wipe the mark from its environment.
            _MARK: self.home.name,
        }
        self.process = None

    def start_head(self, ray, options, cwd=None):
        """As a user starts one. `ray` is the command."""
        port, dashboard_port, agent_port = self._ports
        command = [*ray, "start", "--head", "--block", f"--port={port}", *options]
        command += [f"--dashboard-port={dashboard_port}", "--disable-usage-stats"]
        command += [f"--dashboard-agent-listen-port={agent_port}"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]
        log, environment = self.home / "start.log", os.environ | self.variables
        with ExitStack() as on_failure, log.open("w") as output:
            on_failure.push(self)
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, env=environment, cwd=cwd or self.home
            )
            wait_until(lambda: "--block" in log.read_text() or self.process.poll() is not None)
            assert self.process.poll() is None, log.read_text()
            on_failure.pop_all()

    @cached_property
    def _ports(self):
        return free_ports(3)

    @property
    def address(self):
        return f"127.0.0.1:{self._ports[0]}"

    @property
    def dashboard(self):
        return f"http://127.0.0.1:{self._ports[1]}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_marked(_MARK, self.home.name)
        self._reap()
        shutil.rmtree(self.home, ignore_errors=True)

    def _reap(self):
        if self.process:
            self.process.wait()


class LocalCluster(RayHome):
    """A head alone. On loopback `ray start` adds no second node; `Nodes` does."""

    def __init__(self, cpus, dashboard=False, cwd=None, env=None, gpus=0, store_mb=200):
        super().__init__()
        self.variables |= {"PYTHONPATH": str(ROOT), **(env or {})}
        options = [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--temp-dir={self.home}"]
        options += [f"--include-dashboard={dashboard}", f"--object-store-memory={store_mb}000000"]
        self.start_head([RAY], options, cwd)


class Nodes(RayHome):
    """Nodes that each have their own directory and environment."""

    def __init__(self):
        from ray.cluster_utils import Cluster

        self._cluster = Cluster()
        super().__init__()

    @property
    def address(self):
        return self._cluster.address

    def add(self, directory=ROOT, **variables):
        """A node of one CPU that runs in `directory`, and imports from its `lib`. Gives its id."""
        own = {"PYTHONPATH": f"{directory}/lib:{ROOT}", "RAY_CHDIR_TO_TRIAL_DIR": "0", **variables}
        with mock.patch.dict(os.environ, self.variables | own), chdir(directory):
            return self._cluster.add_node(include_dashboard=False).node_id

    def _reap(self):
        self._cluster.shutdown()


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


def free_ports(count):
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in taken]
