"""What the driver asks of a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from orchestra.training.messages import Command, Report

T = TypeVar("T")
NO_RANK = -1
"""The sender of a report about a whole group."""


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    cpus: int
    """CPUs that may be reserved. On a private cluster they may outnumber the cores."""
    gpus: int
    cores: int
    draining: bool = False
    """It has had a pre-emption notice."""
    address: str = "127.0.0.1"

    def offers(self, device: str) -> int:
        """How many workers it could hold."""
        return self.gpus if device == "cuda" else self.cpus

    def __str__(self) -> str:
        return f"{self.host} ({self.id[:8]})"


@dataclass(frozen=True)
class Shortfall:
    """Room for this many workers is wanted, on other nodes than those that are `present`."""

    workers: int
    device: str
    present: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Placement:
    workers: int
    nodes: frozenset[str]
    """The nodes that may be used."""
    device: str
    cpus_per_worker: int
    threads: int
    bad_gpus: frozenset[tuple[str, str]] = frozenset()
    """GPUs on those nodes that may not be used: each a node, and the GPU's name there."""


class Station(ABC):
    """An object that stays on one node, and reserves nothing."""

    @abstractmethod
    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls may overlap."""

    @abstractmethod
    def close(self) -> None: ...


class Group(ABC):
    """Workers that train together, from their start to their end."""

    @abstractmethod
    def attend(self, watch: Callable[[], T]) -> T:
        """Call `watch` while the workers run. It ends them with `Quit`, or sees them finish."""

    @abstractmethod
    def receive(self, timeout_s: float) -> list[tuple[int, Report]]:
        """The reports since the last call, each with its rank."""

    @abstractmethod
    def send(self, command: Command) -> None: ...


class Cluster(ABC):
    isolated = True
    """False when the worker is the caller's own process, which nothing may kill or time out."""
    fixed = False
    """True when no node can ever join."""
    task_nodes: frozenset[str] | None = None
    """If set, `map` keeps to these nodes."""

    @abstractmethod
    def nodes(self) -> list[Node]:
        """The live nodes."""

    def driver_node(self) -> str | None:
        return None

    def autoscales(self) -> bool:
        """Whether something starts and replaces its nodes."""
        return False

    def can_add_gpus(self) -> bool:
        """May take seconds, and may leave a GPU asked for."""
        return False

    def ask_for(self, shortfall: Shortfall | None) -> None:  # noqa: B027
        """Replaces the last request. What is granted stays reserved until the next."""

    @abstractmethod
    def run_on(self, node: str, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Call a function on a node, in the job's environment, reserving nothing."""

    @abstractmethod
    def station(self, node: str, make: Callable[..., object], *arguments: Any) -> Station:
        """Make an object on a node, in the job's environment."""

    def pack(self, workload: object) -> Any:
        """The workload as it travels to a node: pickled, unless it stays in this process."""
        return workload

    def warm_up(self, training: bool) -> None:  # noqa: B027
        """Import what `map` will need, and `launch` too, while the nodes are busy."""

    @abstractmethod
    def map(self, function: Callable[[Any], T], items: list[Any]) -> Iterator[T]:
        """The function's results, in the items' order."""

    @abstractmethod
    def launch(self, placement: Placement) -> Group:
        """Start workers. The previous group must have been told to quit."""

    def disband(self) -> None:  # noqa: B027
        """Give back what the last group reserved, which is otherwise kept for the next."""
