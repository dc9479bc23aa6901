"""Sorting a fault by what the workers said, and by who said nothing."""

import time
from dataclasses import dataclass, field
from typing import Any

from orchestra.cluster.base import NO_RANK
from orchestra.training.failures import Kind, classify
from orchestra.training.messages import Beat, Failed, Halted, Stage

_MEMORY_MONITOR = "running low on memory"


@dataclass
class Evidence:
    """All that is known of one group's end."""

    failures: dict[int, Failed] = field(default_factory=dict)
    lost: dict[int, str] = field(default_factory=dict)
    halts: dict[int, Halted] = field(default_factory=dict)
    beats: dict[int, Beat] = field(default_factory=dict)
    nodes: dict[int, str] = field(default_factory=dict)
    stuck: list[int] | None = None
    preempted: list[str] = field(default_factory=list)
    since: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Fault:
    kind: Kind
    detail: str
    step: int
    since: float
    rank: int | None = None
    node: str | None = None
    stage: Stage | None = None
    failure: Failed | None = None
    stack: str | None = None

    def fields(self) -> dict[str, Any]:
        """For the journal."""
        names = "kind", "step", "detail", "since", "rank", "node", "stack"
        known = {name: value for name in names if (value := getattr(self, name)) is not None}
        if self.failure:
            known |= {"rows": self.failure.rows, "traceback": self.failure.traceback}
        return known


def diagnose(evidence: Evidence) -> Fault:
    """Peers report only the echo of a fault, so their network errors are believed last."""
    step = max((beat.step for beat in evidence.beats.values()), default=0) + 1

    def of_rank(kind: Kind, rank: int, detail: str) -> Fault:
        failure = None if kind in (Kind.HANG, Kind.WORKER_DIED) else evidence.failures.get(rank)
        last = failure or evidence.beats.get(rank)
        halt = evidence.halts.get(rank) if kind is Kind.HANG else None
        return Fault(
            kind,
            f"Rank {rank} {detail}",
            failure.step if failure else step,
            evidence.since,
            rank,
            evidence.nodes.get(rank),
            last.stage if last else None,
            failure,
            halt.stack if halt else None,
        )

    def of_failure(rank: int) -> Fault:
        failure = evidence.failures[rank]
        headline = "".join(failure.message.strip().splitlines()[:1])
        return of_rank(classify(failure), rank, f"raised {failure.kinds[0]}: {headline}")

    for rank, failure in evidence.failures.items():
        if classify(failure) is not Kind.NETWORK:
            return of_failure(rank)
    if evidence.preempted:
        node = evidence.preempted[0]
        detail = f"Node {node[:8]} has had a pre-emption notice"
        return Fault(Kind.PREEMPTED, detail, step, evidence.since, node=node)
    if evidence.stuck:
        rank = evidence.stuck[0]
        how = f"hung while {evidence.beats[rank].stage}" if rank in evidence.halts else "froze"
        return of_rank(Kind.HANG, rank, how)
    for rank, text in evidence.lost.items():
        if _MEMORY_MONITOR in text and rank != NO_RANK:
            return of_rank(Kind.OUT_OF_MEMORY, rank, "was ended by Ray's memory monitor")
    silent = [rank for rank in evidence.nodes if rank not in evidence.halts]
    if gone := [rank for rank in (*evidence.lost, *silent) if rank != NO_RANK]:
        return of_rank(Kind.WORKER_DIED, gone[0], "died")
    if NO_RANK in evidence.lost:
        detail = " ".join(evidence.lost[NO_RANK].split())[:500]
        return Fault(Kind.START, f"Ray could not run the workers: {detail}", step, evidence.since)
    if evidence.failures:
        return of_failure(next(iter(evidence.failures)))
    return Fault(Kind.NETWORK, "Every rank was waiting for another", step, evidence.since)
