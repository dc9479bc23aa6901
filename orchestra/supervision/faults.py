"""Sorting a fault by what the workers said, and by who said nothing."""

import re
import time
from dataclasses import dataclass, field
from typing import Any

from orchestra.training.failures import Kind, classify
from orchestra.training.messages import Beat, Failed, Halted, Lost, Stage

_DUMP = re.compile(r"^(Current thread|Thread) 0x.*", re.DOTALL | re.MULTILINE)


@dataclass
class Evidence:
    """All that is known of one group's end."""

    failures: dict[int, Failed] = field(default_factory=dict)
    lost: dict[int, Lost] = field(default_factory=dict)
    halts: dict[int, Halted] = field(default_factory=dict)
    beats: dict[int, Beat] = field(default_factory=dict)
    nodes: dict[int, str] = field(default_factory=dict)
    step: int = 0
    """The last that any rank completed."""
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
    ranks: list[int] | None = None
    """All that died."""
    crashed: bool = False

    def fields(self) -> dict[str, Any]:
        """For the journal."""
        names = "kind", "step", "detail", "since", "rank", "ranks", "node", "stack"
        known = {name: value for name in names if (value := getattr(self, name)) is not None}
        if self.failure:
            known |= {"rows": self.failure.rows, "traceback": self.failure.traceback}
        return known


def diagnose(evidence: Evidence) -> Fault:
    """Peers report only the echo of a fault, so their network errors are believed last."""
    step, lost = evidence.step + 1, evidence.lost
    stuck, silent = evidence.stuck or [], evidence.nodes.keys() - evidence.halts.keys()
    dead = [rank for rank in dict.fromkeys([*lost, *sorted(silent)]) if rank not in stuck]

    def of_rank(kind: Kind, rank: int, detail: str) -> Fault:
        failure = None if kind in (Kind.HANG, Kind.WORKER_DIED) else evidence.failures.get(rank)
        last = failure or evidence.beats.get(rank)
        return Fault(
            kind,
            f"Rank {rank} {detail}",
            failure.step if failure else step,
            evidence.since,
            rank,
            evidence.nodes.get(rank),
            last.stage if last else None,
            failure,
            _stack(evidence, rank) if kind is Kind.HANG else None,
            sorted(dead) or None,
            rank in lost and lost[rank].crashed,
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
    if stuck:
        rank = stuck[0]
        how = f"hung while {evidence.beats[rank].stage}" if rank in evidence.halts else "froze"
        return of_rank(Kind.HANG, rank, how)
    for rank in (rank for rank in lost if lost[rank].out_of_memory):
        return of_rank(Kind.OUT_OF_MEMORY, rank, f"was killed for memory ({lost[rank].how})")
    if dead:
        first, *others = dead
        also = f", and so did rank {', '.join(map(str, others))}" if others else ""
        return of_rank(Kind.WORKER_DIED, first, f"died{_how(lost.get(first))}{also}")
    if evidence.failures:
        return of_failure(next(iter(evidence.failures)))
    if {beat.stage for beat in evidence.beats.values()} == {Stage.CONNECT}:
        detail = "The ranks could not connect. Check NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"
        return Fault(Kind.NETWORK, detail, step, evidence.since, stage=Stage.CONNECT)
    return Fault(Kind.NETWORK, "Every rank was waiting for another", step, evidence.since)


def _how(lost: Lost | None) -> str:
    said = lost.output.strip().splitlines()[-1:] if lost and lost.crashed else []
    return f" ({': '.join([lost.how, *said])[:300]})" if lost else ""


def _stack(evidence: Evidence, rank: int) -> str | None:
    if halt := evidence.halts.get(rank):
        return halt.stack
    dump = rank in evidence.lost and _DUMP.search(evidence.lost[rank].output)
    return dump[0] if dump else None
