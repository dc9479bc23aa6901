"""One round of checks on some nodes, all at once."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orchestra.cluster.base import Cluster, Node
from orchestra.nodes.all_reduce import AllReduceCheck
from orchestra.nodes.child import attempt
from orchestra.nodes.devices import common_precision, remedy_for
from orchestra.nodes.facts import CPU, KILLED, Needs, NodeFacts, Outcome, Rehearsed
from orchestra.nodes.findings import Finding, NodeReport, Status
from orchestra.nodes.gather import core_versions, installed_versions
from orchestra.nodes.mounts import Token
from orchestra.nodes.node_check import Agent
from orchestra.nodes.verdicts import judge, standard_versions
from orchestra.nodes.visit import SLACK_S, Visit, answers
from orchestra.storage import Location
from orchestra.training.failures import Kind, classify
from orchestra.training.memory import may_have_run_out
from orchestra.training.messages import Failed, Stage

# Ray may have to install the job's runtime environment first.
_ENVIRONMENT_S = 600.0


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
    """Its processes stay on the nodes until it is closed, so that torch is imported only once."""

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
        self.needs = replace(needs, many_hosts=len({node.address for node in cluster.nodes()}) > 1)
        self.versions: Mapping[str, str] = {}
        self.step_works = self._precedent.step_works
        self.rehearsed = False
        self.rehearsals: dict[tuple[str, str], Rehearsed] = {}
        """By node and device."""
        self.visits: list[Visit] = []
        self._partner: Visit | None = None
        self._token = Token.new(needs.storage)
        self._closed, self._opening = False, threading.Lock()

    @property
    def reports(self) -> list[NodeReport]:
        return [visit.report for visit in self.visits]

    @property
    def has_partner(self) -> bool:
        return self._partner is not None

    def run(self, packed: Any) -> None:
        """`packed` is the workload, as `Cluster.pack` gives it."""
        self._survey(packed)
        builds = [device.build for visit in self.visits for device in visit.facts.devices.values()]
        cpu_builds = any(builds) and not any(build and build.has_gpu_code for build in builds)
        first = not self._precedent.facts
        if first and self.needs.device_is_auto and self.needs.device != CPU and cpu_builds:
            self.needs = replace(self.needs, device=CPU)
            self._survey(packed)
        self._judge()
        if self._cluster.isolated:
            AllReduceCheck(self.needs).check(self.visits, self._partner)

    def rehearse(self, rehearsal: Rehearsal) -> None:
        """A failed step counts against a device only if the device is to blame."""
        self.rehearsed = True
        visits = [v for v in self.visits if v.facts.workload and v.facts.workload.value]
        outcomes = self._steps(rehearsal, {visit: self.devices_of(visit) for visit in visits})
        self.step_works |= any(not outcome.error for outcome in outcomes.values())
        if outcomes and not self.step_works and self._partner and self.needs.device == CPU:
            (control,) = self._steps(rehearsal, {self._partner: [CPU]}).values()
            self.step_works = not control.error
        for (visit, device), outcome in outcomes.items():
            if outcome.value:
                self.rehearsals[visit.node.id, device] = outcome.value
            if finding := judge_step(outcome, self.step_works):
                visit.report.findings.append(
                    replace(finding, gpu=None if device == CPU else device)
                )

    def devices_of(self, visit: Visit) -> list[str]:
        """Those that rehearse. In the caller's own process, a CPU may have had no other check."""
        unchecked = not (self._cluster.isolated or self._devices) and visit.report.usable
        return [CPU] if unchecked else visit.devices

    def close(self) -> None:
        with self._opening:
            self._closed = True
        for visit in filter(None, [*self.visits, self._partner]):
            visit.station.close()
        self._token.withdraw()

    def _open(self) -> None:
        def visit(node: Node, devices: int) -> Visit:
            arguments = self.needs, devices, self._cluster.isolated
            return Visit(node, self._cluster.station(node.id, Agent, *arguments))

        with self._opening:
            if self._closed:
                raise InterruptedError
            for earlier in self.visits:
                earlier.station.close()
            self.visits = [
                visit(node, self._devices * (1 if self.needs.device == CPU else node.gpus))
                for node in self.nodes
            ]
            if self._precedent.partner and self._devices:
                self._partner = visit(self._precedent.partner, 0)
                self._partner.station.call("ready", [CPU])

    def _survey(self, packed: Any) -> None:
        needs, token = self.needs, self._token
        self._open()
        offered = attempt(token.offer)
        try:
            arguments = None if offered.error else token, packed
            calls = {v: v.station.call("survey", v.node.id, *arguments) for v in self.visits}
            greetings = answers({v: v.station.call("greet") for v in self.visits}, _ENVIRONMENT_S)
            steps = len(needs.packages) + len(needs.operators) + len(needs.checks) + 10
            live = {visit: call for visit, call in calls.items() if not greetings[visit].error}
            for visit, answer in (greetings | answers(live, steps * needs.start_limit_s)).items():
                facts = visit.facts = answer.value or NodeFacts(unreachable=answer.error)
                facts.idle_gpus = visit.node.gpus if needs.device == CPU else 0
                if offered.error:
                    facts.storage = offered
                elif facts.storage and not facts.storage.error:
                    confirmed = attempt(token.confirm, visit.node.id)
                    facts.storage = confirmed if confirmed.error else facts.storage
        finally:
            token.withdraw()

    def _judge(self) -> None:
        needs, precedent = self.needs, self._precedent
        facts = {visit.node.id: visit.facts for visit in self.visits}
        ours = core_versions() | installed_versions(["torch", *needs.packages])
        self.versions = {**standard_versions(facts.values(), ours), **precedent.versions}
        findings = judge(facts, needs, self.versions, precedent.facts)
        for visit in self.visits:
            visit.report.findings = findings[visit.node.id]
            devices = visit.facts.devices
            visit.report.gpus = {name: one.gpu for name, one in devices.items() if name != CPU}

    def _steps(
        self, rehearsal: Rehearsal, devices: Mapping[Visit, list[str]]
    ) -> dict[tuple[Visit, str], Outcome]:
        gpus = [gpu for report in self.reports for gpu in report.good_gpus.values()]
        precision = common_precision(self.needs.precision, gpus)
        step = rehearsal.limit_s, rehearsal.packed, rehearsal.blocks, precision
        calls = {v: v.station.call("model_step", own, *step) for v, own in devices.items() if own}
        # A node that went away meanwhile has not failed the step.
        gone = Outcome(error="the checks' process is gone", kinds=(KILLED,))
        return {
            (visit, device): gone if answer.error else answer.value[device]
            for visit, answer in answers(calls, rehearsal.limit_s + SLACK_S).items()
            for device in devices[visit]
        }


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
