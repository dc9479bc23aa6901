"""A Ray instance for one command: loopback only, silent to the outside, and gone afterwards."""

import math
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Self

from orchestra.errors import OrchestraError

# The keeper and Ray add up to 87 bytes to this path for its sockets, which may have 103 in all.
_LONGEST_TEMPORARY_ROOT = 16
# Ray's daemons share the workers' cores. A user's own values win.
_FRUGAL = {
    # Spare workers would lack the job's environment, and never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # With no dashboard, nothing reads these figures.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    # It sees only the hosts, so would end them all. The kernel ends just the largest job.
    "RAY_memory_monitor_refresh_ms": "0",
    # Look for new log files twice a second, not ten times.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
}


def usable_cores() -> int:
    """The cores that this process was given, by its affinity, container and Slurm."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_CPUS_ON_NODE"]))
    return max(1, min(limits))


class PrivateRay:
    """Ray runs under a keeper process, which ends it when this process lets go or dies."""

    def __init__(self, cpus: int, modules: Sequence[str], log_file: Path) -> None:
        self._log_file, self.fork_server = log_file, secrets.token_hex(8)
        root = tempfile.gettempdir()
        directory = tempfile.mkdtemp(
            prefix="orchestra-", dir=root if len(root) <= _LONGEST_TEMPORARY_ROOT else "/tmp"
        )
        # Ray asks cloud metadata addresses where it runs unless this file is in its home.
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        self.worker_environment = {"HOME": str(Path.home())}
        environment = {
            **_FRUGAL,
            **os.environ,
            "HOME": directory,
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
            "RAY_AUTH_TOKEN": _token(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: listen on loopback.
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        arguments = directory, str(cpus), self.fork_server, *modules
        with log_file.open("a") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-m", "orchestra.cluster.keeper", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                text=True,
                start_new_session=True,  # Ctrl-C must reach only the driver, which saves first.
            )

    def address(self) -> str:
        """Waits until Ray is up."""
        assert self._keeper.stdout
        if address := self._keeper.stdout.readline().strip():
            return address
        reason = "".join(self._log_file.read_text(errors="replace").splitlines()[-1:])
        raise OrchestraError(
            f"Ray did not start: {reason} See {self._log_file}, "
            "or set cluster.address=none to run without it."
        )

    def has_died(self, within_s: float = 0.0) -> bool:
        """Once it has given its address."""
        return bool(self._keeper.stdout and wait([self._keeper.stdout.fileno()], within_s))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._keeper.communicate("\n")


def _token() -> str:
    """A process keeps the first token that it uses, so the user's own serves if there is one."""
    if not os.environ.get("RAY_AUTH_TOKEN"):
        path = os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token"
        with suppress(OSError):
            if token := Path(path).read_text().strip():
                return token
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    return os.environ["RAY_AUTH_TOKEN"]
