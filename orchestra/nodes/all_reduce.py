"""The collective check: an all-reduce over every device, and a search for whoever spoils it."""

import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from orchestra.cluster.in_process import in_thread
from orchestra.nodes.collective import Meeting
from orchestra.nodes.facts import CPU, Needs, Outcome
from orchestra.nodes.findings import Finding, Status
from orchestra.nodes.visit import (
    SLACK_S,
    Visit,
    answers,
    outcome_of,
    unfinished,
    wait_for_any,
)
from orchestra.runs.progress import size

T = TypeVar("T")
Rank = tuple[Visit, str]
"""A node and one of its devices."""
_NAME = "all-reduce"


class AllReduceCheck:
    """Its findings go into the visits' reports."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._backend = "gloo" if needs.device == CPU else "nccl"
        self._rates: dict[Visit, tuple[int, float]] = {}
        self._network = (
            f"Let the nodes reach each other on any port, and set "
            f"{self._backend.upper()}_SOCKET_IFNAME to the interface of the cluster's network."
        )

    def check(self, visits: Sequence[Visit], partner: Visit | None = None) -> None:
        """`partner` is a node that is in use already, which newcomers must be able to reach."""
        if _ranks(visits) and (error := self._trial(_ranks(visits))):
            self._find_fault([visit for visit in visits if visit.devices], error)
        if partner and (sound := [visit for visit in visits if visit.devices]):
            self._join(sound, partner)
        for visit in visits:
            if visit.devices and visit in self._rates:
                ranks, rate = self._rates[visit]
                over = f" over {ranks} devices, at {size(rate)}/s" if ranks > 1 else ""
                finding = Finding(_NAME, Status.PASS, f"the sum is right{over}", figure=rate)
                visit.report.findings.append(finding)

    def _find_fault(self, visits: list[Visit], error: str) -> None:
        for visit, failure in zip(visits, _at_once(self._alone, visits), strict=True):
            if failure:
                self._fail(visit, f"fails on this node alone: {failure}")
        rest = [visit for visit in visits if visit.devices]
        if len(rest) < 2 or not (error := self._trial(_ranks(rest))):
            return
        found = locate(rest, error, lambda groups: _at_once(self._trial, list(map(_ranks, groups))))
        for visit, failure in found.faulty.items():
            self._fail(visit, f"fails with nodes that work with each other: {failure}")
        between = " and ".join(str(visit.node) for visit in rest)
        for visit, failure in found.unlinked.items():
            what = f"the link between {between} fails" if len(rest) == 2 else "no two nodes connect"
            self._fail(visit, f"{what}: {failure}")

    def _alone(self, visit: Visit) -> str:
        """The node's own devices together. A GPU that spoils that is left out."""
        ranks = _ranks([visit])
        error = self._trial(ranks)
        if not error or len(ranks) < 2:
            return error
        singly = dict(zip(ranks, _at_once(self._trial, [[rank] for rank in ranks]), strict=True))
        faulty = {rank: failure for rank, failure in singly.items() if failure}
        if len(rest := [rank for rank in ranks if rank not in faulty]) > 1:
            found = locate(rest, error, lambda groups: _at_once(self._trial, groups))
            faulty |= found.faulty | found.unlinked
        remedy = (
            "Run with NCCL_DEBUG=INFO to see why. Try NCCL_P2P_DISABLE=1, or a larger /dev/shm."
        )
        for (_, gpu), failure in faulty.items():
            detail = f"fails within the node: {failure}"
            visit.report.findings.append(Finding(_NAME, Status.FAIL, detail, remedy, gpu))
        return ""

    def _join(self, visits: list[Visit], partner: Visit) -> None:
        """Through Gloo in any case: the partner's GPUs are busy training."""
        for group in [visits, *([visit] for visit in visits)]:
            error = self._trial([(partner, CPU), *((visit, CPU) for visit in group)], "gloo")
            if (group is visits and not error) or self._ready([(partner, CPU)]):
                return
            if error and group is not visits:
                self._fail(group[0], f"fails with {partner.node}, which is in use: {error}")

    def _fail(self, visit: Visit, detail: str) -> None:
        visit.report.findings.append(Finding(_NAME, Status.FAIL, detail, self._network))

    def _trial(self, ranks: list[Rank], backend: str | None = None) -> str:
        """One all-reduce, on a new port. Gives the first error; its processes are then replaced."""
        limit_s, (leader, device) = self._needs.limit_s, ranks[0]
        if error := self._ready(ranks):
            return error
        address = leader.node.address
        listening = answers({0: leader.station.call("listen", device, address)}, limit_s + SLACK_S)
        if (port := listening[0].value or listening[0]).error:
            return str(port.error)
        meeting = Meeting(address, port.value, len(ranks), backend or self._backend, limit_s)
        own_backend = meeting.backend == self._backend
        calls = {
            visit: visit.station.call(
                "all_reduce", meeting, mine, None if own_backend else visit.node.address
            )
            for visit, mine in _by_node(ranks).items()
        }
        if error := self._first_error(list(calls.values())):
            ends = {v: v.station.call("end", list(mine)) for v, mine in _by_node(ranks).items()}
            answers(dict(enumerate([*ends.values(), *calls.values()])), limit_s + SLACK_S)
        elif own_backend:
            for visit, call in calls.items():
                self._rates[visit] = len(ranks), min(o.value for o in call.result().values())
        return error

    def _ready(self, ranks: list[Rank]) -> str:
        calls = {v: v.station.call("ready", list(mine)) for v, mine in _by_node(ranks).items()}
        outcomes = answers(calls, 2 * self._needs.start_limit_s + SLACK_S).values()
        return next(filter(None, map(_error, outcomes)), "")

    def _first_error(self, calls: list[Future[Any]]) -> str:
        limit_s = self._needs.limit_s + SLACK_S
        deadline = time.monotonic() + limit_s
        while True:
            over = not unfinished(calls) or time.monotonic() > deadline
            outcomes = [outcome_of(call, limit_s) for call in calls if over or call.done()]
            if (error := next(filter(None, map(_error, outcomes)), "")) or over:
                return error
            wait_for_any(calls)


def _ranks(visits: Sequence[Visit]) -> list[Rank]:
    return [(visit, device) for visit in visits for device in visit.devices]


def _by_node(ranks: list[Rank]) -> dict[Visit, dict[str, int]]:
    nodes: dict[Visit, dict[str, int]] = {}
    for rank, (visit, device) in enumerate(ranks):
        nodes.setdefault(visit, {})[device] = rank
    return nodes


def _error(answer: Outcome) -> str:
    """Of a node's answer, which holds an outcome for each device."""
    return answer.error or next((one.error for one in answer.value.values() if one.error), "")


def _at_once(work: Callable[[T], str], items: list[T]) -> list[str]:
    def start(item: T) -> Future[str]:
        return in_thread(lambda: work(item))

    return [result.result() for result in list(map(start, items))]


T = TypeVar("T", bound=Hashable)
Trial = Callable[[list[list[T]]], list[str]]
"""Tries disjoint groups at once. Gives each one's error, which is empty if it passed."""
_PAIRINGS = 3


@dataclass
class Located(Generic[T]):
    faulty: dict[T, str] = field(default_factory=dict)
    """Those that fail with partners that are known to be sound, with the error."""
    unlinked: dict[T, str] = field(default_factory=dict)
    """Those of which no two work together, so that none can be told from the others."""


def locate(members: Sequence[T], error: str, trial: Trial[T]) -> Located[T]:
    """Two or more members, each sound alone, failed together. Those not named do work together."""
    if len(members) == 2:
        error = trial([list(members)])[0]  # It may have been a passing fault.
        return Located(unlinked=dict.fromkeys(members, error) if error else {})
    sound = _sound_pairs(members, trial)
    if not sound:
        return Located(unlinked=dict.fromkeys(members, error))
    suspects = [member for member in members if member not in sound]
    faulty: dict[T, str] = {}
    while suspects:
        pairs = [list(pair) for pair in zip(suspects, sound, strict=False)]
        suspects = suspects[len(pairs) :]
        for (suspect, _), failure in zip(pairs, trial(pairs), strict=True):
            if failure:
                faulty[suspect] = failure
            else:
                sound.append(suspect)
    if len(sound) > 2 and trial([sound])[0]:
        # One link is down, or two halves cannot reach each other.
        group = sound[:2]
        for member in sound[2:]:
            if failure := trial([[*group, member]])[0]:
                faulty[member] = failure
            else:
                group.append(member)
    return Located(faulty)


def _sound_pairs(members: Sequence[T], trial: Trial[T]) -> list[T]:
    """Neighbours pair up, and change partners if no pair works. Three try all their pairs."""
    for shift in range(_PAIRINGS):
        ring = [*members[shift:], *members[:shift]]
        if shift == _PAIRINGS - 1 and len(members) > _PAIRINGS:
            ring = [*ring[::2], *ring[1::2]]
        pairs = [ring[i : i + 2] for i in range(0, len(ring) - 1, 2)]
        passed = [pair for pair, error in zip(pairs, trial(pairs), strict=True) if not error]
        if passed:
            return [member for pair in passed for member in pair]
    return []
