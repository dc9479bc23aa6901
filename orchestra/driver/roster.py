"""Which nodes may be used, and how many workers go on them."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Collection

from orchestra.cluster.base import Cluster, Node, Placement
from orchestra.config.schema import AUTO
from orchestra.contract.workload import Workload
from orchestra.driver.stopping import StopRequest
from orchestra.errors import ConfigError, NodeCheckError
from orchestra.runs.journal import Journal

log = logging.getLogger(__name__)

_DEFAULT_CPU_WORKERS_PER_NODE = 4
_MOST_CPUS_PER_WORKER = 4
_STRIKES, _STRIKE_MEMORY_S = 3, 3600.0


class Roster:
    def __init__(self, cluster: Cluster, workload: Workload, journal: Journal) -> None:
        self._cluster, self._workload, self._journal = cluster, workload, journal
        self._settings = workload.config.cluster
        self._fewest = self._settings.fewest_workers if cluster.isolated else 1
        self._excluded: set[str] = set()
        self._strikes: dict[str, list[float]] = defaultdict(list)
        self.device = self._settings.device
        if self.device == AUTO:
            self.device = "cuda" if any(node.gpus for node in cluster.nodes()) else "cpu"

    def admit(self) -> None:
        """Before any data is read: refuse a cluster that cannot do the job."""
        nodes = self._cluster.nodes()
        capacity = self._capacity(nodes)
        if capacity >= self._fewest or (self._settings.wait_s and not self._cluster.fixed):
            return
        if self.device == "cuda" and not capacity:
            raise NodeCheckError(
                "cluster.device=cuda, but no node has a GPU. "
                "Run where there is one, or set cluster.device=cpu."
            )
        unit = "GPU" if self.device == "cuda" else "CPU"
        raise ConfigError(
            f"The run needs {self._fewest} workers, but the cluster can hold {capacity}, at one a "
            f"{unit}. Lower cluster.workers or cluster.min_workers"
            + ("." if self._cluster.fixed else ", or set cluster.wait_s if more nodes will join.")
        )

    def place(self, stop: StopRequest) -> Placement | None:
        """Wait until there is room for enough workers. None if told to stop meanwhile."""
        deadline, told = time.monotonic() + self._settings.patience_s, None
        while not stop.reason:
            nodes = self._usable()
            if (capacity := self._capacity(nodes)) >= self._fewest:
                return self._placement(nodes)
            shortage = f"The usable nodes can hold {capacity} of the {self._fewest} workers needed"
            if self._cluster.fixed or time.monotonic() >= deadline:
                raise NodeCheckError(
                    f"{shortage}. Add nodes or lower cluster.min_workers, then run it again."
                )
            if told != capacity:
                told = capacity
                log.warning("%s. Waiting %.0f s for more.", shortage, deadline - time.monotonic())
            time.sleep(0.5)
        return None

    def precision(self) -> str:
        """What `train.precision` comes to on the usable devices."""
        asked = self._workload.config.train.precision
        return "fp32" if asked == AUTO else asked

    def hardware(self) -> str:
        """Names the kind of device. An `auto` setting is chosen again when this changes."""
        return self.device

    def can_grow(self, placement: Placement) -> bool:
        """Asked every second or so during training, so it must not block."""
        return self._workers(self._usable()) > placement.workers

    def preempted(self, in_use: Collection[str]) -> list[str]:
        return [node.id for node in self._cluster.nodes() if node.draining and node.id in in_use]

    def blame(self, node: str, reason: str, certain: bool = False) -> None:
        """Leave out a node that is faulty or keeps failing, if the others can do without it."""
        now = time.monotonic()
        strikes = [when for when in self._strikes[node] if now - when < _STRIKE_MEMORY_S] + [now]
        self._strikes[node] = strikes
        others = [other for other in self._usable() if other.id != node]
        if (certain or len(strikes) >= _STRIKES) and self._capacity(others) >= self._fewest:
            reason = reason if certain else f"{len(strikes)} faults within an hour; last: {reason}"
            self._excluded.add(node)
            self._journal.event("node_excluded", node=node, reason=reason)
            log.warning("Leaving out node %s: %s", node[:8], reason)

    def _usable(self) -> list[Node]:
        return [
            node
            for node in self._cluster.nodes()
            if self._slots(node) and not node.draining and node.id not in self._excluded
        ]

    def _slots(self, node: Node) -> int:
        return node.gpus if self.device == "cuda" else node.cpus

    def _capacity(self, nodes: list[Node]) -> int:
        return sum(map(self._slots, nodes))

    def _workers(self, nodes: list[Node]) -> int:
        fitting = self._capacity(nodes)
        if self.device == "cpu":
            fitting = sum(min(node.cores, _DEFAULT_CPU_WORKERS_PER_NODE) for node in nodes)
        wanted = self._settings.workers or max(fitting, self._fewest)
        return min(wanted, self._capacity(nodes), self._workload.config.train.batch_size)

    def _placement(self, nodes: list[Node]) -> Placement:
        workers = self._workers(nodes)
        cpus = max(
            (
                each
                for each in range(1, _MOST_CPUS_PER_WORKER + 1)
                if sum(min(self._slots(node), node.cpus // each) for node in nodes) >= workers
            ),
            default=0,
        )
        # A cluster of our own has no other user to leave cores for.
        threads = nodes[0].cores // workers if self._cluster.fixed else cpus
        if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
            threads = int(chosen)
        ids = frozenset(node.id for node in nodes)
        return Placement(workers, ids, self.device, cpus, max(1, threads))
