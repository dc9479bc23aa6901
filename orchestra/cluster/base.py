"""What the driver asks of a cluster."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from orchestra.cluster.job import HUNG, Outcome, attempt
from orchestra.errors import ConfigError, InputError, OrchestraError
from orchestra.training.messages import Command, Report

T = TypeVar("T")
RAY_DIED = "The private Ray died; ray.log may say why. Run the same command again."
_NOTICE_S = 0.6


class StartError(Exception):
    """Ray could not start the workers."""

    def __str__(self) -> str:
        return " ".join(super().__str__().split())[:500]

    @property
    def is_busy(self) -> bool:
        return "startup timed out" in str(self)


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


class Process:
    """Calls one function, one call at a time. This one does so in the calling thread.

    On Ray it is a job, so a crash or a hang costs nothing else: the next call forks another.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @property
    def is_lost(self) -> bool:
        """Its host is gone, so no call can succeed."""
        return False

    def call(self, *arguments: Any) -> Future[Outcome]:
        return in_place(lambda: attempt(self._function, *arguments))

    def ask(self, limit_s: float, *arguments: Any) -> Outcome:
        if wait([answer := self.call(*arguments)], limit_s).done:
            return answer.result()
        self.end()
        return Outcome(error=f"it hung: no answer in {limit_s:.0f} s", kinds=(HUNG,))

    def end(self) -> None:
        """Interrupt any call."""


class Group(ABC):
    """Jobs that train together, from their start to their end."""

    nodes: Sequence[str]
    """Of each rank."""

    @abstractmethod
    def attend(self, watch: Callable[[], T]) -> T:
        """Call `watch` while the workers run. It ends them with `Quit`, or sees them finish."""

    @abstractmethod
    def receive(self, timeout_s: float) -> list[tuple[int, Report]]:
        """The reports since the last call, each with its rank."""

    @abstractmethod
    def send(self, command: Command) -> None: ...

    def dump_and_kill(self, rank: int) -> None:  # noqa: B027
        """The `Lost` that follows has its stacks, if it could still print them."""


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

    def has_died(self, within_s: float = 0.0) -> bool:
        """Whether a private Ray is gone. Another could be started."""
        return False

    def require_alive(self) -> None:
        if self.has_died():
            raise OrchestraError(RAY_DIED)

    def explains(self, error: Exception) -> bool:
        """Whether the error is only the echo of Ray's death, which takes a moment to notice."""
        return not isinstance(error, ConfigError | InputError) and self.has_died(_NOTICE_S)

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

    def visible_gpus(self, node: str) -> Future[list[str]]:
        """Their names, if the node sees only some. It answers once the node can run jobs."""
        return in_place(list)

    def process(self, node: str, gpu: str, function: Callable[..., Any]) -> Process:
        """On a node, reserving nothing. It sees only that GPU, or with "" none."""
        return Process(function)

    def ping(self, node: str) -> None:  # noqa: B027
        """If it does not answer soon, it is among the `silent_nodes` until it does."""

    def silent_nodes(self) -> set[str]:
        """Ray takes from seconds to minutes longer to give such a node up."""
        return set()

    def keep(self, nodes: Collection[str]) -> None:  # noqa: B027
        """Keep these nodes warm and in the cluster, and those that have workers, and no others."""

    def pack(self, workload: object) -> Any:
        """The workload as it travels to a node: pickled, unless it stays in this process."""
        return workload

    def warm_up(self, training: bool) -> None:  # noqa: B027
        """Import what `map` will need, and `launch` too, while the nodes are busy."""

    @abstractmethod
    def map(self, function: Callable[[Any], T], items: list[Any]) -> Iterator[T]:
        """The function's results, in the items' order."""

    def reserve(self, placement: Placement, timeout_s: float) -> bool:
        """Have workers started, or keep those that there are. True once they are ready."""
        return True

    def await_idle(self) -> None:  # noqa: B027
        """Until the workers' killed jobs have let go of their devices, or for half a minute."""

    def release(self) -> None:  # noqa: B027
        """Give back the CPUs that the workers have reserved."""

    @abstractmethod
    def launch(self, placement: Placement) -> Group:
        """Start a training job on each worker that `reserve` has made ready."""

    def processes(self, placement: Placement, function: Callable[..., Any]) -> list[Process]:
        """One on each worker that `reserve` has made ready."""
        return [Process(function)]


def among(nodes: frozenset[str]) -> dict[str, str]:
    """A label selector."""
    return {"ray.io/node-id": f"in({','.join(sorted(nodes))})"}


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread does not keep the interpreter from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_place(function: Callable[[], T]) -> Future[T]:
    """In the calling thread, where a debugger and Ctrl-C reach it."""
    future: Future[T] = Future()
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
    return future


def drain(items: queue.SimpleQueue[T], timeout_s: float) -> list[T]:
    """All that there is, after waiting for the first."""
    with suppress(queue.Empty):
        return [items.get(timeout=timeout_s), *(items.get() for _ in range(items.qsize()))]
    return []
