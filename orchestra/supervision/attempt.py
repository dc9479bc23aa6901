"""One group of jobs, watched from its start to its end.

Every early end is the same: halt all, have the furthest whole state saved, and quit.
"""

import logging
import sys
import time
from collections.abc import Callable
from enum import Enum, auto

from orchestra.cluster.base import Cluster, Placement
from orchestra.nodes.pool import NodePool
from orchestra.runs.claim import ClaimLost
from orchestra.runs.stopping import StopRequest
from orchestra.supervision.faults import Evidence, Fault, diagnose
from orchestra.supervision.run_progress import RunProgress
from orchestra.supervision.watchdog import Watchdog
from orchestra.training.messages import (
    Beat,
    Begin,
    CopyFailed,
    Evaluated,
    Failed,
    Halt,
    Halted,
    Lost,
    Measured,
    Plan,
    Quit,
    Rescue,
    SaveFailed,
    Started,
)
from orchestra.training.step_file import read_step_file

log = logging.getLogger(__name__)

_LISTEN_S = 0.4
_SURVEY_S = 1.0
_DUMP_S = 1.0
_HALT_S = 45.0  # Longer than a rank waits for its own update to end.
# How long a halted rank may be silent before it counts as gone: less once another can save.
_SILENCE_S, _SILENCE_WITH_RESCUER_S = 6.0, 2.0


class Ending(Enum):
    FINISHED = auto()
    STOPPED = auto()
    GROWING = auto()
    UNSAVED = auto()
    FAULT = auto()


class Attempt:
    def __init__(
        self,
        cluster: Cluster,
        placement: Placement,
        plan: Plan,
        pool: NodePool,
        ledger: RunProgress,
        stop: StopRequest,
        after_reports: Callable[[], None],
    ) -> None:
        self._after_reports = after_reports
        self._cluster, self._placement, self._plan = cluster, placement, plan
        self._pool, self._ledger, self._stop = pool, ledger, stop
        self._group = cluster.launch(placement)
        timeout_s = plan.workload.config.cluster.stall_timeout_s
        self._watchdog = Watchdog(timeout_s, plan.compile, placement.workers)
        self._evidence = Evidence(
            beats=self._watchdog.beats, nodes=dict(enumerate(self._group.nodes))
        )
        self._failed_copies: dict[int, CopyFailed] = {}
        self._failed_rescues: set[int] = set()
        self._failed_steps: set[int] = set()
        self._measured: dict[int, Measured] = {}
        self._listened = self._surveyed = time.monotonic()

    def run(self) -> Ending | Fault:
        return self._group.attend(self._watch)

    def _watch(self) -> Ending | Fault:
        ending = None
        try:
            while not (ending := self._ending()):
                self._listen()
        finally:
            if ending is not Ending.FINISHED:
                self._wind_down()
        return diagnose(self._evidence) if ending is Ending.FAULT else ending

    def _ending(self) -> Ending | None:
        evidence, ledger = self._evidence, self._ledger
        if len(self._measured) == self._placement.workers and (ending := self._evaluated()):
            return ending
        if self._stop.reason:
            return Ending.STOPPED
        if ledger.cannot_save:
            return Ending.UNSAVED
        evidence.since = time.time()
        if evidence.failures or evidence.lost:
            # A node that is cut off falls silent long before Ray gives it up.
            silence_s = max(map(self._watchdog.silence_s, evidence.beats), default=0.0)
            evidence.since -= silence_s * (silence_s > _SILENCE_WITH_RESCUER_S)
            return Ending.FAULT
        if not self._cluster.isolated:
            return None
        evidence.stuck = self._watchdog.stuck()
        if evidence.stuck is not None:
            evidence.since -= self._watchdog.still_s
            return Ending.FAULT
        return self._survey() if time.monotonic() - self._surveyed >= _SURVEY_S else None

    def _evaluated(self) -> Ending | None:
        parts = [self._measured.pop(rank) for rank in range(self._placement.workers)]
        step = parts[0].step
        self._ledger.reach(step)
        last = self._ledger.conclude_evaluation(parts) or step == self._plan.steps
        if last and self._ledger.saved_step < step:
            return Ending.UNSAVED
        self._group.send(Evaluated(step, last))
        return Ending.FINISHED if last else None

    def _survey(self) -> Ending | None:
        """Look for nodes that are leaving or have come."""
        self._surveyed = time.monotonic()
        self._evidence.preempted = self._pool.preempted(self._evidence.nodes.values())
        if self._evidence.preempted:
            return Ending.FAULT
        training = any(beat.warm for beat in self._evidence.beats.values())
        return Ending.GROWING if training and self._pool.can_grow(self._placement) else None

    def _listen(self) -> None:
        reports = self._group.receive(_LISTEN_S)
        self._listened, before = time.monotonic(), self._listened
        self._watchdog.pass_time(self._listened - before)
        for rank, report in reports:
            self._ledger.enter(rank, report)
            match report:
                case Beat(step):
                    self._watchdog.hear(rank, report)
                    self._ledger.reach(step)
                case Started(meeting=meeting) if rank == 0:
                    self._group.send(Begin(self._plan, meeting))
                case CopyFailed():
                    self._failed_copies[rank] = report
                case SaveFailed(rescue=True):
                    self._failed_rescues.add(rank)
                case SaveFailed(step):
                    self._failed_steps.add(step)
                case Measured():
                    self._measured[rank] = report
                case Failed():
                    self._evidence.failures[rank] = report
                case Halted(step):
                    self._evidence.halts[rank] = report
                    self._ledger.reach(step)
                case Lost():
                    self._evidence.lost[rank] = report
        self._after_reports()

    def _wind_down(self) -> None:
        evidence, halts = self._evidence, self._evidence.halts
        try:
            if isinstance(sys.exception(), ClaimLost):  # The checkpoints are another driver's now.
                return
            self._group.send(Halt())
            self._listen_until(
                lambda: all(r in halts or self._is_gone(r) for r in evidence.nodes), _HALT_S
            )
            frozen = [rank for rank in evidence.stuck or () if rank not in halts]
            for rank in frozen:
                self._group.dump_and_kill(rank)
            self._rescue()
            for rank in list(halts):
                self._await_last_save(rank)
            self._listen_until(lambda: {*frozen} <= {*evidence.lost}, _DUMP_S)
        finally:
            self._group.send(Quit())
        # The file is ahead of the beats.
        evidence.step = max(self._ledger.step, read_step_file(self._plan.run))
        self._ledger.why_lost = self._why_unsaved()

    def _rescue(self) -> None:
        """The furthest first. Behind one blocked copy, the others would be blocked too."""
        ledger, halts = self._ledger, self._evidence.halts
        for rank in sorted(halts, key=lambda rank: (-halts[rank].step, rank)):
            if halts[rank].can_save and halts[rank].step > ledger.saved_step:
                self._save_through(rank)
            if any(failure.blocked for failure in self._failed_copies.values()):
                break

    def _save_through(self, rank: int) -> None:
        ledger, step = self._ledger, self._evidence.halts[rank].step
        self._group.send(Rescue(rank))
        self._listen_until(
            lambda: (
                ledger.saved_step >= step
                or rank in self._failed_rescues
                or rank in self._failed_copies
                or self._is_gone(rank, self._watchdog.silence_limit_s)
            ),
            self._watchdog.long_s,
        )

    def _await_last_save(self, rank: int) -> None:
        """A save that is under way has its own copy, which is whole even if the state is not."""
        step = self._evidence.halts[rank].last_save
        self._listen_until(
            lambda: (
                self._ledger.saved_step >= step
                or step in self._failed_steps
                or self._is_gone(rank, self._watchdog.silence_limit_s)
            ),
            self._watchdog.long_s,
        )

    def _why_unsaved(self) -> str:
        halts = self._evidence.halts
        for rank, failure in self._failed_copies.items():
            return f"rank {rank} could not save: {failure.error}"
        if any(halt.can_save for halt in halts.values()):
            return "the survivors' save did not end"
        return "no survivor had a whole state" if halts else "no worker survived"

    def _is_gone(self, rank: int, silence_s: float | None = None) -> bool:
        if silence_s is None:
            rescuer = any(halt.can_save for halt in self._evidence.halts.values())
            silence_s = _SILENCE_WITH_RESCUER_S if rescuer else _SILENCE_S
        return rank in self._evidence.lost or self._watchdog.silence_s(rank) > silence_s

    def _listen_until(self, done: Callable[[], bool], limit_s: float) -> None:
        deadline = time.monotonic() + limit_s
        while not done() and time.monotonic() < deadline:
            self._listen()
