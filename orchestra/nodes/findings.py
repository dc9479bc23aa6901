"""Verdicts, and how those of many nodes fold into a few lines."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from orchestra.nodes.facts import Gpu

_NODES_NAMED = 8


class Status(StrEnum):
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    remedy: str = ""
    gpu: str | None = None
    """The GPU that it is about. With None it is about the whole node."""
    figure: float | None = None
    """The measurement in `detail`, if any. Findings that differ only by it are alike."""

    def fields(self) -> dict[str, str]:
        detail = self.detail if self.gpu is None else f"GPU {self.gpu}: {self.detail}"
        return {
            "name": self.name,
            "status": self.status.value,
            "detail": detail,
            "remedy": self.remedy,
        }


@dataclass
class NodeReport:
    node: str
    host: str
    findings: list[Finding] = field(default_factory=list)
    gpus: Mapping[str, Gpu | None] = field(default_factory=dict)
    """The GPUs that were checked, by the names that the cluster gives them."""

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status is Status.FAIL]

    @property
    def bad_gpus(self) -> set[str]:
        return {failure.gpu for failure in self.failures if failure.gpu is not None}

    @property
    def good_gpus(self) -> dict[str, Gpu]:
        bad = self.bad_gpus
        return {name: gpu for name, gpu in self.gpus.items() if gpu and name not in bad}

    @property
    def usable(self) -> bool:
        """A bad GPU does not cost the node its others."""
        whole_node = any(failure.gpu is None for failure in self.failures)
        return not whole_node and (bool(self.good_gpus) or not self.gpus)

    def fields(self) -> dict[str, Any]:
        checks = [finding.fields() for finding in self.findings]
        return {"node": self.node, "host": self.host, "ok": not self.failures, "checks": checks}

    def __str__(self) -> str:
        return f"{self.host} ({self.node[:8]})"


def fold(reports: Sequence[NodeReport]) -> list[tuple[str, Finding]]:
    """Each distinct finding, with the nodes that have it. Of alike measurements, the lowest."""
    alike: dict[object, list[tuple[NodeReport, Finding]]] = defaultdict(list)
    order: dict[str, int] = {}
    for report in sorted(reports, key=lambda report: -len(report.findings)):
        for one in report.findings:
            order.setdefault(one.name, len(order))
            text = one.detail if one.figure is None else None
            alike[one.name, one.status, text, one.remedy].append((report, one))
    rows = []
    for group in alike.values():
        lowest = min((one for _, one in group), key=lambda one: one.figure or 0)
        if any(one.detail != lowest.detail for _, one in group):
            lowest = replace(lowest, detail=f"lowest: {lowest.detail}")
        rows.append((_subjects(group, len(reports)), lowest))
    return sorted(rows, key=lambda row: (order[row[1].name], list(Status).index(row[1].status)))


def explain(reports: Sequence[NodeReport], status: Status = Status.FAIL) -> list[str]:
    """A sentence or two for each distinct finding of that status: where, what, and the remedy."""
    return [
        f"{who}: {one.name}: {one.detail.rstrip('.')}. {one.remedy}".rstrip()
        for who, one in fold(reports)
        if one.status is status
    ]


def _subjects(group: Iterable[tuple[NodeReport, Finding]], total: int) -> str:
    gpus: dict[str, set[str]] = defaultdict(set)
    reports, passed = {}, True
    for report, one in group:
        reports[report.node], passed = report, one.status is Status.PASS
        gpus[report.node].update([] if one.gpu is None else [one.gpu])
    whole = all(len(gpus[node]) in (0, len(report.gpus)) for node, report in reports.items())
    if passed and whole and len(reports) == total > 1:
        return f"all {total}"
    names = [f"{report}{_which(gpus[node])}" for node, report in reports.items()]
    more = f" and {len(names) - _NODES_NAMED} more" if len(names) > _NODES_NAMED else ""
    return ", ".join(names[:_NODES_NAMED]) + more


def _which(gpus: Collection[str]) -> str:
    return f" GPU {','.join(sorted(gpus, key=lambda name: (len(name), name)))}" if gpus else ""
