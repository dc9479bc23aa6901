"""Sorting a fault by what the workers said, and by who said nothing."""

import time
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from orchestra.cluster.base import NO_RANK
from orchestra.training.memory import ran_out
from orchestra.training.messages import Beat, Failed, Halted, Stage


class Kind(StrEnum):
    WORKER_DIED = "worker_died"
    HANG = "hang"
    PREEMPTED = "preempted"
    OUT_OF_MEMORY = "out_of_memory"
    DEVICE = "device"
    NETWORK = "network"
    STORAGE = "storage"
    DAMAGED_BLOCK = "damaged_block"
    START = "start"
    ERROR = "error"


# In this order, and after memory: NCCL's errors may wrap the others.
_FRAGMENTS = {
    Kind.DEVICE: (
        "no kernel image is available",
        "ptx was compiled with an unsupported toolchain",
        "driver on your system is too old",
        "system not yet initialized",
        "failed to initialize nvml",
        "uncorrectable ecc error",
        "uncorrectable nvlink error",
        "error while creating shared memory segment",
        "insufficient shared memory",
        "unable to allocate shared memory",
    ),
    Kind.ERROR: (
        "device-side assert",
        "illegal memory access",
        "ncclinvalidusage",
        "multiple ranks are using the same gpu",
        "duplicate gpu detected",
    ),
    Kind.NETWORK: (
        "gloo",
        "nccl",
        "connection closed by peer",
        "timed out waiting",
        "collective operation timeout",
    ),
}
_CLASSES = {
    "DamagedBlockError": Kind.DAMAGED_BLOCK,
    "StorageError": Kind.STORAGE,
    "PeerLostError": Kind.NETWORK,
}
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


def classify(failure: Failed) -> Kind:
    if by_class := [_CLASSES[name] for name in failure.kinds if name in _CLASSES]:
        return by_class[0]
    if ran_out(failure.kinds, failure.message):
        return Kind.OUT_OF_MEMORY
    text = failure.message.lower()
    if "RuntimeError" in failure.kinds:
        for kind, fragments in _FRAGMENTS.items():
            if any(fragment in text for fragment in fragments):
                return kind
    return Kind.ERROR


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
