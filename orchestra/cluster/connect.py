"""Choosing, joining or starting the cluster that the settings ask for."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from orchestra.cluster.base import RAY_DIED, Cluster
from orchestra.cluster.in_process import InProcessCluster
from orchestra.cluster.job_stop import lengthen_job_stop
from orchestra.cluster.private import PrivateRay, usable_cores
from orchestra.cluster.quiet import ray_output_to
from orchestra.config.schema import NO_CLUSTER, ClusterSettings
from orchestra.contract.registry import is_built_in
from orchestra.contract.workload import Workload, unwrapped
from orchestra.errors import ConfigError, OrchestraError, StorageError
from orchestra.storage import Location

PRIVATE = "local"
# Read when Ray is imported, or starts a controller. A user's own values win.
_RAY_DEFAULTS = {
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",  # They would be of the hosts, which only wait.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # The driver watches instead.
}


@contextmanager
def open_cluster(
    settings: ClusterSettings, log: Location, model_of: Workload | None = None
) -> Iterator[Cluster]:
    """A Ray that the caller has started is used as it is, and left running.

    With `model_of`, each node imports at once what running that workload's model takes.
    """
    if settings.address == NO_CLUSTER:
        lengthen_job_stop(connected=False)
        yield InProcessCluster(settings)
        return
    if not find_spec("ray"):
        raise ConfigError(
            "Ray is not installed. Install Orchestra with its dependencies, or "
            "set cluster.address=none to run in this process."
        )
    for name, value in _RAY_DEFAULTS.items():
        os.environ.setdefault(name, value)
    callers_own, address = _callers_ray_is_up(), _address(settings)
    if "://" in address and not callers_own:
        raise ConfigError(
            f"{address} is not an address that a driver can join. Use `ray job submit` with it, "
            "or set cluster.address to the head's HOST:PORT, or to `local`."
        )
    modules = _modules_for(model_of) if model_of else []
    with ExitStack() as stack:
        log_file, private = stack.enter_context(_local_log(log)), None
        if address == PRIVATE and not callers_own:
            # Before this process imports Ray, so that the two overlap.
            cpus = max(usable_cores(), settings.workers or 0, settings.fewest_workers)
            private = stack.enter_context(PrivateRay(cpus, modules, log_file))
        from orchestra.cluster.ray_cluster import RayCluster, connection

        stack.enter_context(ray_output_to(log_file))
        if not callers_own:
            stack.enter_context(connection(private or address))
        lengthen_job_stop(connected=True)
        cluster = RayCluster(private, modules)
        stack.callback(cluster.close)
        try:
            yield cluster
        except Exception as error:
            if cluster.explains(error):
                raise OrchestraError(RAY_DIED) from None
            raise


def is_one_machine(settings: ClusterSettings) -> bool:
    is_private = _address(settings) == PRIVATE and not _callers_ray_is_up()
    return is_private or settings.address == NO_CLUSTER


def _address(settings: ClusterSettings) -> str:
    return settings.address or os.environ.get("RAY_ADDRESS") or PRIVATE


def _callers_ray_is_up() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _modules_for(workload: Workload) -> list[str]:
    """Not the user's own: they might start CUDA or a thread, which no fork survives."""
    kinds = {*type(workload).__mro__, *type(unwrapped(workload)).__mro__}
    ours = sorted(kind.__module__ for kind in kinds if is_built_in(kind))
    return ["torch._dynamo", "orchestra.training.loop", *ours]  # Any optimiser imports dynamo.


@contextmanager
def _local_log(log: Location) -> Iterator[Path]:
    """In a bucket, the log is added to when the command ends."""
    if not log.is_remote:
        log.append(b"")
        yield log.local()
        return
    with tempfile.NamedTemporaryFile(prefix="orchestra-ray-", suffix=".log") as file:
        try:
            yield Path(file.name)
        finally:
            with suppress(StorageError):
                log.write_bytes((log.read_bytes() if log.exists() else b"") + file.read())
