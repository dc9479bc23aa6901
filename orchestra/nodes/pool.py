"""Which nodes may be used, and how many workers go on them."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Self

from orchestra.cluster.base import Cluster, Node, Placement, Shortfall, StartError
from orchestra.contract.registry import is_users
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, NodeCheckError, TrainingError
from orchestra.nodes.checker import PAUSE_S, Event, NodeChecker, unrecorded
from orchestra.nodes.devices import common_precision
from orchestra.nodes.facts import CPU, Footprint, Gpu
from orchestra.nodes.findings import explain
from orchestra.nodes.gather import installed_versions
from orchestra.runs.stopping import StopRequest
from orchestra.storage import Location
from orchestra.training.failures import Kind

log = logging.getLogger(__name__)

_DEFAULT_CPU_WORKERS_PER_NODE = 4
_MOST_CPUS_PER_WORKER = 4
_STRIKES, _STRIKE_MEMORY_S = 3, 3600.0
_SLOW_START_S = 45.0
_NEWCOMERS_S = 20.0
"""How long a group that could start waits for nodes whose checks would make it larger."""


class NodePool:
    def __init__(
        self,
        cluster: Cluster,
        workload: Workload,
        event: Event = unrecorded,
        collectives: bool = True,
    ) -> None:
        """Without `collectives`, the workers will never talk to each other."""
        self._cluster, self._workload, self._event = cluster, workload, event
        self._settings = workload.config.cluster
        self._fewest = self._settings.fewest_workers if cluster.isolated else 1
        self._checker = NodeChecker(cluster, workload, event, collectives)
        self._excluded: set[str] = set()
        self._strikes: dict[str, list[float]] = defaultdict(list)
        self._accused: dict[str, tuple[str, set[str]]] = {}
        """Nodes that are being checked again: why, and the GPUs that were bad before."""
        self._doubted: set[str] = set()
        self._placed: frozenset[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._checker.close()

    @property
    def device(self) -> str:
        return self._checker.device

    def admit(self, resumed: bool = False, stop: StopRequest | None = None) -> None:
        """Before any data is read: check each node, and refuse a cluster that cannot do the job."""
        waits = self._checker.expects_nodes
        if not waits:
            self._require_room()
        self._checker.check_all(True, not resumed, stop, meanwhile=self._start_early)
        if not waits:
            self._require_room()  # `auto` may have fallen back to the CPUs.
        # Data can be prepared while nodes are still to come, but not in the face of failed ones.
        if not self._wait(
            lambda: self._is_enough() or (self._checker.can_prepare and not self._checker.failed),
            self._settings.patience_s * self._may_yet_suffice(),
            stop,
        ):
            raise KeyboardInterrupt
        self._cluster.ask_for(None)  # Preparing needs the CPUs that the request would hold.

    def rehearse(self, blocks: Location) -> None:
        """Try one step of the model on each device, now that there are blocks."""
        self._checker.rehearse(blocks)
        if self._checker.failed and not self._may_yet_suffice():
            self._wait(self._is_enough, 0.0, None)

    def place(self, stop: StopRequest) -> Placement | None:
        """Wait until enough workers are ready. None if told to stop meanwhile."""
        started = reminded = time.monotonic()
        failures = 0

        def settled() -> bool:
            if self._doubted or not self._is_enough():
                return False
            grows = self._workers(self._usable(coming=True)) > self._workers(self._usable())
            return not grows or time.monotonic() - started > _NEWCOMERS_S

        while self._wait(settled, self._settings.patience_s, stop):
            placement = self._placement(self._usable())
            try:
                if self._cluster.reserve(placement, PAUSE_S):
                    self._placed = placement.nodes
                    self._keep()
                    return placement
            except StartError as error:
                failures += not error.is_busy
                self._allow_another_start(error, placement, failures, time.monotonic() - started)
            if time.monotonic() - reminded > _SLOW_START_S:
                reminded = time.monotonic()
                log.warning(
                    "Still waiting for Ray to start %d workers; another job may hold their "
                    "resources.",
                    placement.workers,
                )
        return None

    def precision(self, setting: str) -> str:
        """What `train.precision` comes to on the usable devices."""
        return common_precision(setting, self.gpus())

    def hardware(self) -> str:
        """Names the kind of device. An `auto` setting is chosen again when this changes."""
        return ", ".join(sorted({gpu.name for gpu in self.gpus()})) or self.device

    def gpus(self) -> list[Gpu]:
        reports, nodes = self._checker.reports, self._placed or self._checker.usable
        return [
            gpu for node in nodes if node in reports for gpu in reports[node].good_gpus.values()
        ]

    def cpus_have_bf16(self) -> bool:
        hosts = map(self._checker.host, self._placed or self._checker.usable)
        return all(host and host.bf16 for host in hosts)

    def torch_version(self) -> str:
        return {**installed_versions(["torch"]), **self._checker.versions}.get("torch", "")

    def tightest_memory(self, placement: Placement) -> tuple[int, Footprint] | None:
        """The rows that fit at once on every device, and what the rehearsal measured there."""
        slots = {node.id: self._slots(node) for node in self._checker.nodes}
        found = []
        for (node, device), rehearsed in self._checker.rehearsals.items():
            used = node in placement.nodes and (node, device) not in placement.bad_gpus
            if used and (footprint := rehearsed.footprint):
                sharers = min(placement.workers, slots[node]) if device == CPU else 1
                found.append((footprint.rows_that_fit(sharers), footprint))
        return min(found, key=lambda one: one[0], default=None)

    def can_grow(self, placement: Placement) -> bool:
        """Asked every second or so during training, so it must not block."""
        self._refresh()
        if not (grows := self._workers(self._usable()) > placement.workers):
            self._keep()
        return grows

    def preempted(self, in_use: Collection[str]) -> list[str]:
        """The driver's own node counts too: its SIGTERM never reaches the driver."""
        needed = {*in_use, self._cluster.driver_node()}
        return [node.id for node in self._cluster.nodes() if node.draining and node.id in needed]

    def blame(self, node: str, reason: str, certain: bool = False) -> None:
        """Leave out a node that is faulty or keeps failing, if the others can do without it.

        After a `certain` fault the node is checked again first, which may show one GPU to blame.
        """
        self._cluster.ping(node)
        now = time.monotonic()
        strikes = [when for when in self._strikes[node] if now - when < _STRIKE_MEMORY_S] + [now]
        self._strikes[node] = strikes
        if certain and (report := self._checker.reports.get(node)):
            self._accused[node] = reason, report.bad_gpus
            self.check_again([node])
        elif len(strikes) >= _STRIKES:
            self._exclude(node, f"{len(strikes)} faults within an hour; last: {reason}")

    def check_again(self, nodes: Collection[str]) -> None:
        """Together, and before the next attempt. Only what then fails is left out."""
        self._cluster.await_idle()  # Or their memory would seem taken.
        self._doubted.update(nodes)
        for node in nodes:
            self._checker.forget(node)

    def _keep(self, *nodes: str) -> None:
        silent = self._cluster.silent_nodes() & self._checker.usable  # So that they can answer.
        self._cluster.keep({*nodes, *silent, *self._checker.in_use})

    def _start_early(self) -> None:
        """Nobody else wants a private Ray's devices, but a user's Ray Dataset may."""
        nodes, is_ours = (
            self._checker.nodes,
            self.device == CPU or not is_users(self._workload),
        )
        if self._cluster.fixed and is_ours and self._capacity(nodes) >= self._fewest:
            self._cluster.reserve(self._placement(nodes), 0.0)

    def _allow_another_start(
        self, error: StartError, placement: Placement, failures: int, waited_s: float
    ) -> None:
        if not error.is_busy:
            detail = f"Ray could not run the workers: {error}"
            self._event("fault", kind=Kind.START, detail=detail)
            if failures > (limit := self._settings.max_restarts):
                raise TrainingError(f"{detail} cluster.max_restarts={limit} allows no more tries.")
            log.warning("%s", detail)
        elif waited_s > self._settings.patience_s:
            raise TrainingError(
                f"Ray found no room for {placement.workers} workers in {waited_s:.0f} s. End "
                "the jobs that hold the cluster, or raise cluster.wait_s; the same command resumes."
            )

    def _exclude(self, node: str, reason: str) -> None:
        if self._capacity([other for other in self._usable() if other.id != node]) >= self._fewest:
            self._excluded.add(node)
            self._event("node_excluded", node=node, reason=reason)
            log.warning("Leaving out node %s: %s", node[:8], reason)

    def _refresh(self) -> None:
        self._checker.refresh(self._excluded)
        self._cluster.ask_for(self._shortfall())
        self._doubted &= self._checker.pending
        for node in self._accused.keys() - self._checker.pending:
            reason, bad_before = self._accused.pop(node)
            report = self._checker.reports.get(node)
            if report and report.usable and report.bad_gpus <= bad_before:
                self._exclude(node, reason)

    def _shortfall(self) -> Shortfall | None:
        """What failed its checks is asked for again, but once: the fault may be in every node."""
        nodes, wanted = self._checker.nodes, self._settings.workers or self._fewest
        offered = sum(map(self._offered, nodes))
        judged = [n for n in nodes if n.id in self._checker.reports or n.id in self._excluded]
        failed = sum(map(self._offered, judged)) - self._capacity(self._usable())
        missing = wanted - offered + min(failed, wanted)
        if missing <= 0 or self._cluster.fixed:
            return None
        return Shortfall(missing, self.device, frozenset(node.id for node in nodes))

    def _may_yet_suffice(self) -> bool:
        """At the start. If every node fails, so will the next: it has the same image and mounts."""
        checker = self._checker
        hopeful = not checker.failed or (checker.usable and self._shortfall())
        return checker.expects_nodes and bool(self._settings.wait_s or hopeful)

    def _wait(self, done: Callable[[], bool], patience_s: float, stop: StopRequest | None) -> bool:
        deadline, told = time.monotonic() + patience_s, None
        while not (stop and (stop.reason or self.preempted(()))):
            self._refresh()
            # An autoscaler takes back a node on which nothing runs.
            self._keep(*(node.id for node in self._usable()))
            if done():
                return True
            if not self._checker.pending:
                told = self._report_shortage(deadline - time.monotonic(), told)
                self._checker.forget_old_failures()
            self._checker.pause()
        return False

    def _report_shortage(self, left_s: float, told: int | None) -> int:
        capacity = self._capacity(self._usable())
        shortage = f"The usable nodes can hold {capacity} of the {self._fewest} workers needed"
        if self._cluster.fixed or left_s <= 0:
            raise NodeCheckError(self._refusal(shortage))
        if told != capacity:
            log.warning("%s. Waiting %.0f s for more.", shortage, left_s)
        return capacity

    def _refusal(self, shortage: str) -> str:
        if failures := explain(self._checker.failed):
            return f"{shortage}. Failed checks:" + "".join(f"\n  {line}" for line in failures)
        return f"{shortage}. Add nodes or lower cluster.min_workers, then run it again."

    def _require_room(self) -> None:
        """Refuse what no check could change."""
        capacity = sum(map(self._offered, self._cluster.nodes()))
        if capacity >= self._fewest:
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

    def _is_enough(self) -> bool:
        return self._capacity(self._usable()) >= self._fewest

    def _usable(self, coming: bool = False) -> list[Node]:
        """Checked nodes that can hold a worker; with `coming`, also those being checked."""
        ids = self._checker.usable - self._excluded | (self._checker.pending if coming else set())
        nodes = [node for node in self._checker.nodes if node.id in ids and self._slots(node)]
        silent = self._cluster.silent_nodes()
        answering = [node for node in nodes if node.id not in silent]
        return answering if self._capacity(answering) >= self._fewest else nodes

    def _offered(self, node: Node) -> int:
        return node.offers(self.device)

    def _slots(self, node: Node) -> int:
        report = self._checker.reports.get(node.id)
        return self._offered(node) - (len(report.bad_gpus) if report else 0)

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
        # Ray sets it to 1 for a job's driver, which says nothing of what the user wants.
        if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and not _set_by_ray():
            threads = int(chosen)
        ids = frozenset(node.id for node in nodes)
        reports = [report for node, report in self._checker.reports.items() if node in ids]
        bad = frozenset((report.node, gpu) for report in reports for gpu in report.bad_gpus)
        return Placement(workers, ids, self.device, cpus, max(1, threads), bad)


def _set_by_ray() -> bool:
    """Whether `OMP_NUM_THREADS` is Ray's: in a submitted job, a task or an actor."""
    if job := os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR"):
        return "OMP_NUM_THREADS" not in job
    return "RAY_JOB_ID" in os.environ
