"""The checks on one node: a job for each device, asked one thing at a time."""

import importlib
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from orchestra.cluster.base import Cluster, Node, Process, in_thread
from orchestra.cluster.job import KILLED, Outcome
from orchestra.nodes import gather, mounts
from orchestra.nodes.facts import CPU, Build, DeviceFacts, Needs, NodeFacts
from orchestra.nodes.findings import Finding, NodeReport

K = TypeVar("K")
T = TypeVar("T")
# Ray may have to install the job's runtime environment first.
_ENVIRONMENT_S = 600.0


class NodeCheck:
    def __init__(self, cluster: Cluster, node: Node, needs: Needs, devices: bool) -> None:
        """Without `devices`, only what preparing data needs is looked at."""
        self.node, self.facts, self.report = node, NodeFacts(), NodeReport(node.id, node.host)
        self._cluster, self._needs, self._with_devices = cluster, needs, devices
        self._processes: dict[str, Process] = {}
        self._told, self._closed = 0, False

    @property
    def devices(self) -> list[str]:
        """Those that have passed so far."""
        if not self.report.usable:
            return []
        return [CPU] if CPU in self.facts.devices else list(self.report.good_gpus)

    def take_news(self) -> list[Finding]:
        """The findings since the last call."""
        news, self._told = self.report.findings[self._told :], len(self.report.findings)
        return news

    def ask(
        self, device: str, limit_s: float, function: Callable[..., Any], *arguments: Any
    ) -> Outcome:
        if self._closed:
            return Outcome(error="the checks were called off", kinds=(KILLED,))
        if device not in self._processes or self._processes[device].is_lost:
            gpu = "" if device == CPU else device
            self._processes[device] = self._cluster.process(self.node.id, gpu, operator.call)
        return self._processes[device].ask(limit_s, function, *arguments)

    def ready(self, device: str) -> Outcome:
        """Start its job if need be, so that no check's clock counts that. Gives torch's build."""
        return self.ask(device, self._needs.start_limit_s, _ready)

    def end(self, device: str) -> None:
        """Interrupt any check. The next gets a new job."""
        if process := self._processes.get(device):
            process.end()

    def close(self) -> None:
        self._closed = True
        for device in list(self._processes):
            self.end(device)

    def survey(self, token: mounts.Token | None, packed: Any) -> NodeFacts:
        needs = self._needs
        try:
            gpus = self._cluster.visible_gpus(self.node.id).result(_ENVIRONMENT_S)
        except (ConnectionError, TimeoutError) as error:
            return NodeFacts(unreachable=str(error)[:400] or "the node gave no answer")
        gpus = (gpus or list(map(str, range(self.node.gpus))))[: self.node.gpus]
        devices = ([CPU] if needs.device == CPU else gpus) * self._with_devices
        ask = partial(self.ask, devices[0] if devices else CPU)
        if (versions := ask(needs.start_limit_s, gather.core_versions)).error:
            return NodeFacts(unreachable=f"importing Orchestra and torch: {versions.error}")
        if (host := ask(needs.limit_s, gather.host, needs)).error:
            return NodeFacts(unreachable=host.error)
        facts = NodeFacts(versions=versions.value, host=host.value)
        if token:
            facts.storage = ask(needs.limit_s, token.reply, self.node.id)
        if needs.inputs:
            facts.input = ask(needs.limit_s, mounts.compare_input, needs.inputs)
        for name in needs.packages:
            self._import(devices[0] if devices else CPU, name, facts)
        if packed is not None and not facts.import_errors:
            facts.workload = ask(needs.start_limit_s, gather.loads, packed)
        loaded = packed if facts.workload and facts.workload.value else None
        facts.devices = at_once(lambda device: self._device(device, facts, loaded), devices)
        return facts

    def _import(self, device: str, name: str, facts: NodeFacts) -> bool:
        outcome = self.ask(device, self._needs.start_limit_s, gather.imported_version, name)
        if outcome.error:
            facts.import_errors[name] = outcome.error
        else:
            facts.versions[name] = outcome.value
        return not outcome.error

    def _device(self, device: str, node: NodeFacts, packed: Any) -> DeviceFacts:
        needs, facts = self._needs, DeviceFacts()
        ask = partial(self.ask, device, needs.limit_s)
        if not self._import(device, "torch", node):
            return facts
        if (build := self.ready(device)).error:
            node.import_errors["torch"] = build.error
            return facts
        facts.build = build.value
        if device != CPU:
            self._find_gpu(device, facts)
            if facts.start_error:
                return facts
        for name in needs.operators:
            facts.operators[name] = ask(on_node, "probe", "operator", name, device)
            if facts.operators[name].error:
                return facts
        if timing := ask(on_node, "probe", "speed", device).value:
            facts.kind, facts.flops = timing
        for index, check in enumerate(needs.checks if packed is not None else ()):
            facts.checks.append(ask(gather.own_check, packed, index, device))
            if facts.checks[-1].error and check.required:
                break
            if facts.checks[-1].error and device != CPU:
                self.end(device)  # It may have spoiled the CUDA context.
            self.ready(device)
        return facts

    def _find_gpu(self, device: str, facts: DeviceFacts) -> None:
        started = self.ask(device, self._needs.start_limit_s, gather.gpu)
        facts.start_error = started.error
        # NVML numbers GPUs in its own way, so the index serves only when CUDA gives no UUID.
        facts.gpu, name = started.value or (None, device)
        if seen := self.ask(device, self._needs.limit_s, gather.nvml, name, facts.gpu).value:
            facts.driver, facts.gpu = seen


def on_node(module: str, function: str, *arguments: Any) -> Any:
    """By name, so that the driver does not import torch."""
    return getattr(importlib.import_module(f"orchestra.nodes.{module}"), function)(*arguments)


def _ready() -> Build:
    importlib.import_module("orchestra.nodes.probe")
    return gather.build()


def at_once(work: Callable[[K], T], items: Iterable[K]) -> dict[K, T]:
    """A single item is done in the calling thread, where a debugger reaches it."""
    if len(keys := list(items)) == 1:
        return {keys[0]: work(keys[0])}
    running = {key: in_thread(partial(work, key)) for key in keys}
    return {key: one.result() for key, one in running.items()}
