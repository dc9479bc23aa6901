"""A Ray cluster: its nodes, tasks on them, and Ray Data for the pieces of an input."""

import logging
import secrets
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray._private import ray_constants
from ray._private.state import state as ray_state

from orchestra.cluster.autoscaler import Autoscaler
from orchestra.cluster.base import (
    Cluster,
    Group,
    Node,
    Placement,
    Process,
    Shortfall,
    StartError,
    in_thread,
)
from orchestra.cluster.fork_server import server_of_node
from orchestra.cluster.host import EXIT_S
from orchestra.cluster.hosts import Host, Hosts, run_on
from orchestra.cluster.private import PrivateRay, usable_cores
from orchestra.cluster.remote_jobs import RemoteGroup, RemoteProcess
from orchestra.cluster.shipping import require_picklable
from orchestra.errors import ConfigError

if TYPE_CHECKING:
    from orchestra.cluster.train import TrainGroup

T = TypeVar("T")


@contextmanager
def connection(target: PrivateRay | str) -> Iterator[None]:
    with ExitStack() as stack:
        options: dict[str, Any] = {"address": target}
        if isinstance(target, PrivateRay):
            # Otherwise Ray turns 127.0.0.1 into an outward address, where nothing listens.
            stack.callback(
                setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
            )
            ray_constants.ENABLE_RAY_CLUSTER = False
            address = target.address()
            # Without the address, Ray Train's helpers search the machine for any instance.
            variables = {**target.worker_environment, "RAY_ADDRESS": address}
            options = {"address": address, "runtime_env": {"env_vars": variables}}
        on_main_thread = threading.current_thread() is threading.main_thread()
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(configure_logging=False, logging_level=logging.ERROR, **options)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise ConfigError(
                f"Cannot join the Ray cluster at {options['address']}: {error} "
                "Check cluster.address, RAY_ADDRESS and the token."
            ) from None
        finally:
            if on_main_thread:  # ray.init replaces the handler.
                signal.signal(signal.SIGTERM, on_terminate)
        stack.callback(ray.shutdown)
        yield


class RayCluster(Cluster):
    def __init__(self, private: PrivateRay | None, modules: Sequence[str]) -> None:
        """Every job starts with `modules` imported."""
        self.fixed, self._private = private is not None, private
        server = private.fork_server if private else secrets.token_hex(8)
        self._server = partial(server_of_node, server, modules, not private)
        self._autoscaler = Autoscaler()
        self._all_hosts = [Hosts(self._server)]
        self._group: TrainGroup | None = None
        self._all_groups: list[TrainGroup] = []
        self._workers: list[Host] = []
        self._renewing = threading.Lock()

    @property
    def _hosts(self) -> Hosts:
        with self._renewing:
            if self._all_hosts[-1].is_broken:
                self.require_alive()
                self._all_hosts.append(Hosts(self._server))
            return self._all_hosts[-1]

    def has_died(self, within_s: float = 0.0) -> bool:
        return self._private is not None and self._private.has_died(within_s)

    def nodes(self) -> list[Node]:
        # A dead Ray would never answer.
        return self._fixed_nodes if self.fixed else self._live_nodes()

    @cached_property
    def _fixed_nodes(self) -> list[Node]:
        return self._live_nodes()

    def _live_nodes(self) -> list[Node]:
        # Ray Train's public notice is a barrier among workers, and knows nothing of idle nodes.
        draining = ray_state.get_draining_nodes()
        return [
            Node(
                id=node["NodeID"],
                host=node["NodeManagerHostname"],
                cpus=(cpus := int(node["Resources"].get("CPU", 0))),
                gpus=int(node["Resources"].get("GPU", 0)),
                cores=usable_cores() if self.fixed else cpus,
                draining=node["NodeID"] in draining,
                address=node["NodeManagerAddress"],
            )
            for node in sorted(ray.nodes(), key=lambda node: node["NodeID"])
            if node["Alive"]
        ]

    def driver_node(self) -> str | None:
        return str(ray.get_runtime_context().get_node_id())

    def autoscales(self) -> bool:
        return self._autoscaler.is_present()

    def can_add_gpus(self) -> bool:
        return self._autoscaler.grants_gpu()

    def ask_for(self, shortfall: Shortfall | None) -> None:
        self._autoscaler.ask(shortfall)

    def run_on(self, node: str, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return run_on(node, function, *arguments)

    def visible_gpus(self, node: str) -> Future[list[str]]:
        hello = self._hosts.of_node(node).hello
        return in_thread(lambda: hello.result().gpus)

    def process(self, node: str, gpu: str, function: Callable[..., Any]) -> Process:
        hosts, environment = self._hosts, {"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": "1"}
        return RemoteProcess(hosts, hosts.of_node(node), function, environment)

    def ping(self, node: str) -> None:
        self._all_hosts[-1].ping(node)

    def silent_nodes(self) -> set[str]:
        return self._all_hosts[-1].silent_nodes()

    def keep(self, nodes: Collection[str]) -> None:
        self._all_hosts[-1].keep({*nodes, *(host.node for host in self._workers if not host.loss)})

    def pack(self, workload: object) -> Any:
        return require_picklable(workload)

    def warm_up(self, training: bool) -> None:
        import_module("orchestra.cluster.train" if training else "orchestra.cluster.data")

    def map(self, function: Callable[[Any], T], items: list[Any]) -> Iterator[T]:
        from orchestra.cluster.data import ordered_map

        return ordered_map(function, items, self.task_nodes)

    def reserve(self, placement: Placement, timeout_s: float) -> bool:
        self.require_alive()
        group = self._group
        if group is None or not group.suits(placement):
            group = self._replace_group(placement, placement.workers)
        try:
            members = group.idle_hosts(timeout_s)
        except StartError:
            self._end_group()
            raise
        if members is None:
            return False
        good = [
            host
            for host in members
            if not any((host.node, gpu) in placement.bad_gpus for gpu in host.hello.result().gpus)
        ]
        if len(good) < placement.workers:
            # Ray cannot be told to avoid a GPU. The host that gets a bad one stays idle.
            self._replace_group(placement, placement.workers + group.size - len(good))
            return False
        self._workers = good[: placement.workers]
        return True

    def await_idle(self) -> None:
        hosts = self._all_hosts[-1]
        with hosts.changed:
            hosts.changed.wait_for(
                lambda: all(host.loss or hosts.is_idle(host) for host in self._workers), EXIT_S
            )

    def release(self) -> None:
        if not self.fixed:
            self._end_group()

    def launch(self, placement: Placement) -> Group:
        return RemoteGroup(self._all_hosts[-1], self._workers, placement.device, placement.threads)

    def processes(self, placement: Placement, function: Callable[..., Any]) -> list[Process]:
        hosts, environment = self._all_hosts[-1], {"OMP_NUM_THREADS": str(placement.threads)}
        return [RemoteProcess(hosts, host, function, environment) for host in self._workers]

    def close(self) -> None:
        has_died = self.has_died()
        with ExitStack() as closing:
            for group in self._all_groups:
                closing.callback(group.join)
            for hosts in self._all_hosts:
                closing.callback(hosts.close, has_died)
            self.ask_for(None)
            if self._group and not has_died:
                self._group.finish()

    def _replace_group(self, placement: Placement, size: int) -> "TrainGroup":
        from orchestra.cluster.train import TrainGroup

        self._end_group()
        self._group = TrainGroup(self._hosts, placement, size, self.fixed)
        self._all_groups.append(self._group)
        return self._group

    def _end_group(self) -> None:
        if self._group:
            self._group.end()
        self._group, self._workers = None, []
