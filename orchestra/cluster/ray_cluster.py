"""A Ray cluster: its nodes, tasks on them, and Ray Data for the pieces of an input."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray._private import ray_constants
from ray._private.state import state as ray_state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestra.cluster.autoscaler import Autoscaler
from orchestra.cluster.base import Cluster, Group, Node, Placement, Shortfall, Station
from orchestra.cluster.fence import Fence
from orchestra.cluster.private import PrivateRay, usable_cores
from orchestra.cluster.shipping import require_picklable
from orchestra.cluster.station import RayStation
from orchestra.errors import ConfigError

if TYPE_CHECKING:
    from orchestra.cluster.train import Launcher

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
    def __init__(self, private: PrivateRay | None) -> None:
        self.fixed = private is not None
        self._private = private
        self._launcher: Launcher | None = None
        self._fence, self._autoscaler = Fence(), Autoscaler()
        self._placement: Placement | None = None

    def nodes(self) -> list[Node]:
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
        task = _call.options(
            num_cpus=0,
            max_retries=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        future: Future[T] = task.remote(function, *arguments).future()
        return future

    def station(self, node: str, make: Callable[..., object], *arguments: Any) -> Station:
        return RayStation(node, make, arguments)

    def pack(self, workload: object) -> Any:
        return require_picklable(workload)

    def warm_up(self, training: bool) -> None:
        import_module("orchestra.cluster.train" if training else "orchestra.cluster.data")
        if training and not self._private:
            import_module("ray.train.torch")

    def map(self, function: Callable[[Any], T], items: list[Any]) -> Iterator[T]:
        from orchestra.cluster.data import ordered_map

        return ordered_map(function, items, self.task_nodes)

    def launch(self, placement: Placement) -> Group:
        if placement != self._placement and self._fence.lacks(placement.bad_gpus):
            self.disband()
            self._fence.hold(placement.bad_gpus, {node.id: node.gpus for node in self.nodes()})
        self._placement = placement
        if self._launcher is None:
            from orchestra.cluster.train import Launcher

            self._launcher = Launcher(self._private.directory if self._private else None)
        return self._launcher.launch(placement)

    def disband(self) -> None:
        if self._launcher:
            self._launcher.close()
            self._launcher = None

    def close(self) -> None:
        self.ask_for(None)
        self._fence.close()
        self.disband()


@ray.remote
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def among(nodes: frozenset[str]) -> dict[str, str]:
    """A label selector."""
    return {"ray.io/node-id": f"in({','.join(sorted(nodes))})"}
