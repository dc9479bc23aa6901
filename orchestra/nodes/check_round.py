"""One round of checks on some nodes, all at once."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from orchestra.cluster.base import Cluster, Node
from orchestra.cluster.job import KILLED, Outcome, attempt
from orchestra.nodes.all_reduce import AllReduceCheck
from orchestra.nodes.devices import common_precision, remedy_for
from orchestra.nodes.facts import CPU, Needs, NodeFacts, Rehearsed
from orchestra.nodes.findings import Finding, NodeReport, Status
from orchestra.nodes.gather import core_versions, installed_versions
from orchestra.nodes.mounts import Token
from orchestra.nodes.node_check import NodeCheck, at_once, on_node
from orchestra.nodes.verdicts import judge, standard_versions
from orchestra.storage import Location
from orchestra.training.failures import Kind, classify
from orchestra.training.memory import may_have_run_out
from orchestra.training.messages import Failed, Stage


@dataclass(frozen=True)
class Rehearsal:
    """One step of the workload's model."""

    packed: Any
    blocks: Location
    limit_s: float


@dataclass(frozen=True)
class Precedent:
    """What nodes that come later are held to."""

    versions: Mapping[str, str] = field(default_factory=dict)
    facts: Sequence[NodeFacts] = ()
    partner: Node | None = None
    step_works: bool = False


class CheckRound:
    """Its jobs stay on the nodes until it is closed, so that CUDA is started only once."""

    def __init__(
        self,
        cluster: Cluster,
        needs: Needs,
        nodes: Sequence[Node],
        precedent: Precedent | None = None,
        devices: bool = True,
    ) -> None:
        self._cluster, self.nodes, self._devices = cluster, nodes, devices
        self._precedent = precedent or Precedent()
        self.partner_node = self._precedent.partner
        self.needs = replace(needs, many_hosts=len({node.address for node in cluster.nodes()}) > 1)
        self.versions: Mapping[str, str] = {}
        self.step_works = self._precedent.step_works
        self.rehearsed = False
        self.rehearsals: dict[tuple[str, str], Rehearsed] = {}
        """By node and device."""
        self.node_checks: list[NodeCheck] = []
        self.partner: NodeCheck | None = None
        self._token = Token.new(needs.storage)
        self._closed, self._opening = False, threading.Lock()

    @property
    def reports(self) -> list[NodeReport]:
        return [check.report for check in self.node_checks]

    def run(self, packed: Any) -> None:
        """`packed` is the workload, as `Cluster.pack` gives it."""
        self._survey(packed)
        builds = [
            device.build for check in self.node_checks for device in check.facts.devices.values()
        ]
        cpu_builds = any(builds) and not any(build and build.has_gpu_code for build in builds)
        first = not self._precedent.facts
        if first and self.needs.device_is_auto and self.needs.device != CPU and cpu_builds:
            self.needs = replace(self.needs, device=CPU)
            self._survey(packed)
        self._judge()
        if self._cluster.isolated and self.needs.collectives:
            AllReduceCheck(self.needs).check(self.node_checks, self.partner)

    def rehearse(self, rehearsal: Rehearsal) -> None:
        """A failed step counts against a device only if the device is to blame."""
        self.rehearsed = True
        node_checks = [v for v in self.node_checks if v.facts.workload and v.facts.workload.value]
        outcomes = self._steps(rehearsal, {check: self.devices_of(check) for check in node_checks})
        self.step_works |= any(not outcome.error for outcome in outcomes.values())
        if outcomes and not self.step_works and self.partner and self.needs.device == CPU:
            (control,) = self._steps(rehearsal, {self.partner: [CPU]}).values()
            self.step_works = not control.error
        for (check, device), outcome in outcomes.items():
            if outcome.value:
                self.rehearsals[check.node.id, device] = outcome.value
            if finding := judge_step(outcome, self.step_works):
                check.report.findings.append(
                    replace(finding, gpu=None if device == CPU else device)
                )

    def devices_of(self, check: NodeCheck) -> list[str]:
        """Those that rehearse. In the caller's own process, a CPU may have had no other check."""
        unchecked = not (self._cluster.isolated or self._devices) and check.report.usable
        return [CPU] if unchecked else check.devices

    def close(self) -> None:
        with self._opening:
            self._closed = True
        for check in filter(None, [*self.node_checks, self.partner]):
            check.close()
        self._token.withdraw()

    def _open(self) -> None:
        with self._opening:
            if self._closed:
                raise InterruptedError
            for earlier in self.node_checks:
                earlier.close()
            check = partial(NodeCheck, self._cluster, needs=self.needs, devices=self._devices)
            self.node_checks = [check(node) for node in self.nodes]
            if self._precedent.partner and self._devices:
                self.partner = check(self._precedent.partner)

    def _survey(self, packed: Any) -> None:
        needs, token = self.needs, self._token
        self._open()
        offered = attempt(token.offer)
        try:
            arguments = None if offered.error else token, packed
            for check, facts in at_once(
                lambda one: one.survey(*arguments), self.node_checks
            ).items():
                check.facts = facts
                facts.idle_gpus = check.node.gpus if needs.device == CPU else 0
                if offered.error:
                    facts.storage = offered
                elif facts.storage and not facts.storage.error:
                    confirmed = attempt(token.confirm, check.node.id)
                    facts.storage = confirmed if confirmed.error else facts.storage
        finally:
            token.withdraw()

    def _judge(self) -> None:
        needs, precedent = self.needs, self._precedent
        facts = {check.node.id: check.facts for check in self.node_checks}
        ours = core_versions() | installed_versions(["torch", *needs.packages])
        self.versions = {**standard_versions(facts.values(), ours), **precedent.versions}
        findings = judge(facts, needs, self.versions, precedent.facts)
        for check in self.node_checks:
            check.report.findings = findings[check.node.id]
            devices = check.facts.devices
            check.report.gpus = {name: one.gpu for name, one in devices.items() if name != CPU}

    def _steps(
        self, rehearsal: Rehearsal, devices: Mapping[NodeCheck, list[str]]
    ) -> dict[tuple[NodeCheck, str], Outcome]:
        gpus = [gpu for report in self.reports for gpu in report.good_gpus.values()]
        precision = common_precision(self.needs.precision, gpus)
        step = on_node, "rehearsal", "rehearse", rehearsal.packed, rehearsal.blocks, precision
        places = [(check, device) for check, own in devices.items() for device in own]
        return at_once(lambda at: at[0].ask(at[1], rehearsal.limit_s, *step, at[1]), places)


def judge_step(outcome: Outcome, works_elsewhere: bool) -> Finding | None:
    """With None the node is not to blame, and the workers will meet and report the error."""
    if not outcome.error:
        return Finding("model step", Status.PASS, "forward and backward ran")
    kind = classify(Failed(outcome.kinds, outcome.error, "", 0, Stage.COMPUTE))
    if KILLED in outcome.kinds or kind in (Kind.OUT_OF_MEMORY, Kind.DAMAGED_BLOCK):
        return None
    if may_have_run_out(outcome.kinds, outcome.error):
        return None
    if kind is not Kind.DEVICE and not works_elsewhere:
        return None
    otherwise = "The same step runs on other devices. Compare this node's libraries with theirs."
    return Finding("model step", Status.FAIL, outcome.error, remedy_for(outcome.error, otherwise))
