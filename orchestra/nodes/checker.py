"""Seeing that every node is checked once, whenever it joins, and keeping the results."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestra.cluster.base import Cluster, Node, in_place, in_thread
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, NodeCheckError
from orchestra.nodes.arrivals import await_first_node, expects_nodes, working_nodes
from orchestra.nodes.check_round import CheckRound, Precedent, Rehearsal
from orchestra.nodes.facts import CPU, Host, NodeFacts, Rehearsed
from orchestra.nodes.findings import NodeReport, Status, explain
from orchestra.nodes.needs import needs_of
from orchestra.runs.stopping import StopRequest
from orchestra.storage import Location

log = logging.getLogger(__name__)
_SECOND_CHANCE_S = 60.0
PAUSE_S = 0.2

Event = Callable[..., None]
"""Takes an event's name and fields, as `Journal.event` does."""


def unrecorded(name: str, **fields: Any) -> None:
    """For the verbs that have no run to write to."""


class NodeChecker:
    """Checks run on threads of their own, and their results are taken in by `refresh`."""

    def __init__(
        self,
        cluster: Cluster,
        workload: Workload,
        event: Event = unrecorded,
        collectives: bool = True,
    ) -> None:
        self._cluster, self._workload, self._event = cluster, workload, event
        self.nodes = working_nodes(cluster)
        """As of the last refresh."""
        self.expects_nodes = expects_nodes(cluster, workload.config.cluster)
        self.reports: dict[str, NodeReport] = {}
        self.rehearsals: dict[tuple[str, str], Rehearsed] = {}
        """By node and device."""
        self.can_prepare = False
        self._collectives = collectives
        self._needs = needs_of(workload, self.nodes)
        self._packed: Any = None
        self._training = False
        self._facts: dict[str, NodeFacts] = {}
        self._checked_at: dict[str, float] = {}
        self._precedent = Precedent()
        self._rehearsal: Rehearsal | None = None
        self._running: dict[CheckRound, Future[None]] = {}
        self._unrehearsed: list[CheckRound] = []

    @property
    def device(self) -> str:
        return self._needs.device

    @property
    def versions(self) -> Mapping[str, str]:
        """Those that every usable node has."""
        return self._precedent.versions

    @property
    def pending(self) -> set[str]:
        return {node.id for checks in self._running for node in checks.nodes}

    @property
    def in_use(self) -> set[str]:
        """The nodes that have jobs of the checks."""
        rounds = [*self._running, *self._unrehearsed]
        return {node.id for one in rounds for node in (*one.nodes, one.partner_node) if node}

    @property
    def usable(self) -> set[str]:
        return {report.node for report in self._live_reports() if report.usable}

    @property
    def failed(self) -> list[NodeReport]:
        return [report for report in self._live_reports() if report.failures]

    def host(self, node: str) -> Host | None:
        return facts.host if (facts := self._facts.get(node)) else None

    def check_all(
        self,
        training: bool,
        input_required: bool = True,
        stop: StopRequest | None = None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        """The first round. Without `training`, only what preparing data needs is checked."""
        if self.expects_nodes:
            await_first_node(self._cluster, self._workload.config.cluster, training, stop)
            self.nodes = working_nodes(self._cluster)
            self._needs = needs_of(self._workload, self.nodes)
        self._training = training
        collectives = self._collectives and self._needs.collectives
        self._needs = needs = replace(
            self._needs, input_required=input_required, collectives=collectives
        )
        if training:
            self._packed = self._cluster.pack(self._workload)
        else:
            with suppress(ConfigError):  # Only its source has to travel.
                self._packed = self._cluster.pack(self._workload)
        # In the caller's own process, a CPU is not worth the seconds that importing torch takes.
        worth_it = needs.device != CPU or any(check.required for check in needs.checks)
        started = time.monotonic()
        self._start(self.nodes, devices=training and (self._cluster.isolated or worth_it))
        self._cluster.warm_up(training)
        meanwhile()
        while self._running:
            self.pause()
            self._collect()
        self._cluster.ask_for(None)
        self._direct_tasks(())
        if self._cluster.isolated:
            seconds = time.monotonic() - started
            log.info(
                "Node checks: %d of %d usable (%.1f s)", len(self.usable), len(self.nodes), seconds
            )
        if not training and self.failed and not self.can_prepare:
            lines = "".join(f"\n  {line}" for line in explain(self.failed))
            raise NodeCheckError(f"No node can prepare the data. Failed checks:{lines}")

    def rehearse(self, blocks: Location) -> None:
        """From now on, a step of the model is among the checks, and the input is not."""
        self._needs = replace(self._needs, inputs={})
        config = self._workload.config
        self._packed = self._cluster.pack(self._workload)  # It now knows its dataset.
        limit_s = max(config.cluster.stall_timeout_s, self._needs.start_limit_s)
        self._rehearsal = Rehearsal(self._packed, blocks, limit_s)
        self._collect()
        while self._running:
            self.pause()
            self._collect()
        for refusal in filter(None, (one.refusal for one in self.rehearsals.values())):
            raise ConfigError(refusal)

    def refresh(self, excluded: Collection[str]) -> None:
        """Take in finished checks, and start those of new nodes. It does not wait."""
        self._collect()
        self.nodes, known = working_nodes(self._cluster), {*self.reports, *self.pending, *excluded}
        if new := [node for node in self.nodes if node.id not in known]:
            self._start(new, excluded=excluded)
        self._direct_tasks(excluded)

    def pause(self) -> None:
        """Returns soon in any case, so that a signal is noticed whichever thread it reached."""
        wait([*self._running.values(), Future()], PAUSE_S, FIRST_COMPLETED)

    def forget(self, node: str) -> None:
        """It is checked again at the next refresh."""
        self.reports.pop(node, None)
        self._facts.pop(node, None)

    def forget_old_failures(self) -> None:
        """While no worker runs: a node may have been repaired, or a busy GPU freed."""
        for report in self.failed:
            if time.monotonic() - self._checked_at[report.node] > _SECOND_CHANCE_S:
                self.forget(report.node)

    def close(self) -> None:
        self._cluster.ask_for(None)
        for checks in [*self._running, *self._unrehearsed]:
            checks.close()
        self._running, self._unrehearsed = {}, []
        self._cluster.keep(())

    def _live_reports(self) -> list[NodeReport]:
        return [self.reports[node.id] for node in self.nodes if node.id in self.reports]

    def _start(
        self, nodes: list[Node], devices: bool = True, excluded: Collection[str] = ()
    ) -> None:
        sound = self.usable.difference(excluded)
        partner = next((n for n in self.nodes if n.id in sound and self._facts[n.id].devices), None)
        precedent = replace(self._precedent, facts=list(self._facts.values()), partner=partner)
        if not sound:  # Nobody is left to agree with.
            precedent = replace(precedent, versions={})
        checks = CheckRound(self._cluster, self._needs, nodes, precedent, devices)
        packed = self._packed
        self._running[checks] = in_thread(lambda: checks.run(packed))

    def _collect(self) -> None:
        for checks in [one for one, running in self._running.items() if running.done()]:
            self._running[checks].result()
            del self._running[checks]
            self._unrehearsed.append(checks)
            if not self._rehearsal or not self._rehearses(checks):
                self._record(checks)
        for checks in list(self._unrehearsed):
            if not self._rehearses(checks):
                self._unrehearsed.remove(checks)
                checks.close()
            elif self._rehearsal:
                self._unrehearsed.remove(checks)
                self._rehearse(checks, self._rehearsal)

    def _rehearses(self, checks: CheckRound) -> bool:
        has_devices = any(map(checks.devices_of, checks.node_checks))
        return self._training and has_devices and not checks.rehearsed

    def _rehearse(self, checks: CheckRound, rehearsal: Rehearsal) -> None:
        start = in_thread if self._cluster.isolated else in_place
        self._running[checks] = start(lambda: checks.rehearse(rehearsal))

    def _record(self, checks: CheckRound) -> None:
        self._needs = replace(self._needs, device=checks.needs.device)
        works = checks.step_works or self._precedent.step_works
        self._precedent = Precedent(checks.versions, step_works=works)
        self.rehearsals |= checks.rehearsals
        alive, news = {node.id for node in self._cluster.nodes()}, []
        for check in (check for check in checks.node_checks if check.node.id in alive):
            report, node = check.report, check.node.id
            self.reports[node], self._facts[node] = report, check.facts
            self._checked_at[node] = time.monotonic()
            if fresh := check.take_news():
                news.append(replace(report, findings=fresh))
                self._journal(report, news[-1])
        for line in explain(news, Status.WARN):
            log.warning("%s", line)
        if self.usable or checks.partner:  # Otherwise the error says it.
            for line in explain(news):
                log.warning("Leaving out %s", line)

    def _journal(self, report: NodeReport, news: NodeReport) -> None:
        if not news.failures and len(news.findings) < len(report.findings):
            return  # It has passed its model step too.
        self._event("node_checked", **report.fields())
        if news.failures and not report.usable:
            self._event("node_excluded", node=report.node, reason=" ".join(explain([report])))
        elif news.failures:
            for gpu in sorted(news.bad_gpus):
                own = replace(news, findings=[one for one in news.failures if one.gpu == gpu])
                self._event("gpu_excluded", node=report.node, gpu=gpu, reason=explain([own])[0])

    def _direct_tasks(self, excluded: Collection[str]) -> None:
        offered = {node.id for node in self.nodes if node.cpus}
        sound = offered & self.usable.difference(excluded)
        seeing = {node for node in sound if not ((seen := self._facts[node].input) and seen.error)}
        self.can_prepare = bool(sound)
        # A list of nodes would stop an autoscaler from adding or replacing any.
        self._cluster.task_nodes = None if seeing == offered else frozenset(seeing or sound)
