"""The checks' representative on a node. It keeps a child process for each device."""

import importlib
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from orchestra.nodes import collective, gather, mounts
from orchestra.nodes.child import Child, Inline, attempt
from orchestra.nodes.facts import CPU, Build, DeviceFacts, Needs, NodeFacts, Outcome
from orchestra.storage import Location

T = TypeVar("T")


class Agent:
    """`devices` is how many to check: none on a node that only prepares data."""

    def __init__(self, needs: Needs, devices: int, isolated: bool) -> None:
        self._needs = needs
        visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
        gpus = visible or [str(index) for index in range(devices)]
        self._devices = ([CPU] if needs.device == CPU else gpus)[:devices]

        def runner(device: str) -> Inline:
            environment = {"CUDA_VISIBLE_DEVICES": "" if device == CPU else device}
            return Child(environment, needs.start_limit_s) if isolated else Inline()

        self._children = {device: runner(device) for device in {*self._devices, CPU}}

    def greet(self) -> None:
        """Answers once the job's environment is set up on the node."""

    def survey(self, node: str, token: mounts.Token | None, packed: Any) -> NodeFacts:
        needs, facts = self._needs, NodeFacts(versions=gather.core_versions())
        child = self._children[self._devices[0] if self._devices else CPU]
        if (host := child.ask(needs.limit_s, gather.host, needs)).error:
            return NodeFacts(unreachable=host.error)
        facts.host = host.value
        if token:
            facts.storage = child.ask(needs.limit_s, token.reply, node)
        if needs.inputs:
            facts.input = child.ask(needs.limit_s, mounts.compare_input, needs.inputs)
        for name in needs.packages:
            self._import(child, name, facts)
        if packed is not None and not facts.import_errors:
            facts.workload = child.ask(needs.start_limit_s, gather.loads, packed)
            # One that holds Ray's objects loads here, as in a worker, but not in a child.
            if "Exception" in facts.workload.kinds and attempt(gather.loads, packed).value:
                facts.workload = Outcome(False)
        loaded = packed if facts.workload and facts.workload.value else None
        facts.devices = _each(self._devices, lambda device: self._device(device, facts, loaded))
        return facts

    def ready(self, devices: Iterable[str]) -> dict[str, Outcome]:
        """Start any process that is not running, so that a trial's clock does not count that."""
        limit_s = self._needs.start_limit_s
        return _each(devices, lambda device: self._children[device].ask(limit_s, _probe_ready))

    def listen(self, device: str, address: str) -> Outcome:
        return self._children[device].ask(self._needs.limit_s, collective.listen, address)

    def all_reduce(
        self, meeting: collective.Meeting, ranks: Mapping[str, int], through: str | None
    ) -> dict[str, Outcome]:
        failures: dict[str, Outcome] = {}

        def take_part(device: str) -> Outcome:
            outcome = self._children[device].ask(
                meeting.limit_s, collective.all_reduce, meeting, ranks[device], device, through
            )
            if outcome.error:
                failures[device] = outcome
                self.end(ranks)
            return outcome

        outcomes = _each(ranks, take_part)
        # The first error is the cause, and the rest are its echo.
        return dict(list(failures.items())[:1]) or outcomes

    def model_step(
        self,
        devices: Iterable[str],
        limit_s: float,
        packed: Any,
        blocks: Location,
        precision: str,
    ) -> dict[str, Outcome]:
        call = _rehearse, packed, blocks, precision
        return _each(devices, lambda device: self._children[device].ask(limit_s, *call, device))

    def end(self, devices: Iterable[str] | None = None) -> None:
        for device in self._children if devices is None else devices:
            self._children[device].end()

    def _import(self, child: Inline, name: str, facts: NodeFacts) -> bool:
        outcome = child.ask(self._needs.start_limit_s, gather.imported_version, name)
        if outcome.error:
            facts.import_errors[name] = outcome.error
        else:
            facts.versions[name] = outcome.value
        return not outcome.error

    def _device(self, device: str, node: NodeFacts, packed: Any) -> DeviceFacts:
        needs, child, facts = self._needs, self._children[device], DeviceFacts()
        if not self._import(child, "torch", node):
            return facts
        if (build := child.ask(needs.start_limit_s, _probe_ready)).error:
            node.import_errors["torch"] = build.error
            return facts
        facts.build = build.value
        if device != CPU:
            self._find_gpu(device, facts)
            if facts.start_error:
                return facts
        for name in needs.operators:
            facts.operators[name] = child.ask(needs.limit_s, _probe, "operator", name, device)
            if facts.operators[name].error:
                return facts
        if timing := child.ask(needs.limit_s, _probe, "speed", device).value:
            facts.kind, facts.flops = timing
        for index, check in enumerate(needs.checks if packed is not None else ()):
            facts.checks.append(child.ask(needs.limit_s, gather.own_check, packed, index, device))
            if facts.checks[-1].error and check.required:
                break
            if facts.checks[-1].error and device != CPU:
                child.end()  # It may have spoiled the CUDA context.
            self.ready([device])
        return facts

    def _find_gpu(self, device: str, facts: DeviceFacts) -> None:
        child = self._children[device]
        started = child.ask(self._needs.start_limit_s, gather.gpu)
        facts.start_error = started.error
        # NVML numbers GPUs in its own way, so the index serves only when CUDA gives no UUID.
        facts.gpu, name = started.value or (None, device)
        if seen := child.ask(self._needs.limit_s, gather.nvml, name, facts.gpu).value:
            facts.driver, facts.gpu = seen


def _probe_ready() -> Build:
    importlib.import_module("orchestra.nodes.probe")
    return gather.build()


def _probe(function: str, *arguments: Any) -> Any:
    """By name, so that only the child imports torch."""
    return getattr(importlib.import_module("orchestra.nodes.probe"), function)(*arguments)


def _rehearse(*arguments: Any) -> Any:
    return importlib.import_module("orchestra.nodes.rehearsal").rehearse(*arguments)


def _each(devices: Iterable[str], work: Callable[[str], T]) -> dict[str, T]:
    names = list(devices)
    if len(names) <= 1:
        return {name: work(name) for name in names}
    with ThreadPoolExecutor(len(names)) as threads:
        return dict(zip(names, threads.map(work, names), strict=True))
