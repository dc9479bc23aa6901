"""The collective check: an all-reduce over every device, and a search for whoever spoils it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from orchestra.cluster.job import Outcome
from orchestra.nodes.facts import CPU, Needs
from orchestra.nodes.findings import Finding, Status
from orchestra.nodes.node_check import NodeCheck, at_once, on_node
from orchestra.runs.progress import size

Rank = tuple[NodeCheck, str]
"""A node and one of its devices."""
_NAME = "all-reduce"


class AllReduceCheck:
    """Its findings go into the checks' reports."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        backend = "GLOO" if needs.device == CPU else "NCCL"
        self._rates: dict[NodeCheck, tuple[int, float]] = {}
        self._network = (
            f"Let the nodes reach each other on any port, and set "
            f"{backend}_SOCKET_IFNAME to the interface of the cluster's network."
        )

    def check(self, checks: Sequence[NodeCheck], partner: NodeCheck | None = None) -> None:
        """`partner` is a node that is in use already, which newcomers must be able to reach."""
        if _ranks(checks) and (error := self._trial(_ranks(checks))):
            self._find_fault([check for check in checks if check.devices], error)
        if partner and (sound := [check for check in checks if check.devices]):
            self._join(sound, partner)
        for check in checks:
            if check.devices and check in self._rates:
                ranks, rate = self._rates[check]
                over = f" over {ranks} devices, at {size(rate)}/s" if ranks > 1 else ""
                finding = Finding(_NAME, Status.PASS, f"the sum is right{over}", figure=rate)
                check.report.findings.append(finding)

    def _find_fault(self, checks: list[NodeCheck], error: str) -> None:
        for check, failure in zip(checks, _at_once(self._alone, checks), strict=True):
            if failure:
                self._fail(check, f"fails on this node alone: {failure}")
        rest = [check for check in checks if check.devices]
        if len(rest) < 2 or not (error := self._trial(_ranks(rest))):
            return
        found = locate(rest, error, lambda groups: _at_once(self._trial, list(map(_ranks, groups))))
        for check, failure in found.faulty.items():
            self._fail(check, f"fails with nodes that work with each other: {failure}")
        between = " and ".join(str(check.node) for check in rest)
        for check, failure in found.unlinked.items():
            what = f"the link between {between} fails" if len(rest) == 2 else "no two nodes connect"
            self._fail(check, f"{what}: {failure}")

    def _alone(self, check: NodeCheck) -> str:
        """The node's own devices together. A GPU that spoils that is left out."""
        ranks = _ranks([check])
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
            check.report.findings.append(Finding(_NAME, Status.FAIL, detail, remedy, gpu))
        return ""

    def _join(self, checks: list[NodeCheck], partner: NodeCheck) -> None:
        """Through Gloo in any case: the partner's GPUs are busy training."""
        for group in [checks, *([check] for check in checks)]:
            error = self._trial([(partner, CPU), *((check, CPU) for check in group)], True)
            if (group is checks and not error) or _ready([(partner, CPU)]):
                return
            if error and group is not checks:
                self._fail(group[0], f"fails with {partner.node}, which is in use: {error}")

    def _fail(self, check: NodeCheck, detail: str) -> None:
        check.report.findings.append(Finding(_NAME, Status.FAIL, detail, self._network))

    def _trial(self, ranks: list[Rank], joining: bool = False) -> str:
        """One all-reduce, on a new port. Gives the first error; its jobs are then replaced."""
        limit_s, (leader, device) = self._needs.limit_s, ranks[0]
        if error := _ready(ranks):
            return error
        meeting = leader.ask(device, limit_s, on_node, "probe", "listen", leader.node.address)
        errors: list[str] = []

        def take_part(rank: int) -> Outcome:
            check, device = ranks[rank]
            through = check.node.address if joining and self._needs.device != CPU else None
            call = "probe", "all_reduce", meeting.value, rank, len(ranks), device, limit_s, through
            if (outcome := check.ask(device, limit_s, on_node, *call)).error:
                errors.append(outcome.error)  # The first is the cause, and the rest are its echo.
                for other, its_device in ranks:
                    other.end(its_device)
            return outcome

        outcomes = {} if meeting.error else at_once(take_part, range(len(ranks)))
        if meeting.error or errors:
            return meeting.error or errors[0]
        if not joining or self._needs.device == CPU:
            for check in {check for check, _ in ranks}:
                rates = (one.value for rank, one in outcomes.items() if ranks[rank][0] is check)
                self._rates[check] = len(ranks), min(rates)
        return ""


def _ready(ranks: list[Rank]) -> str:
    outcomes = at_once(lambda rank: rank[0].ready(rank[1]), ranks)
    return next((one.error for one in outcomes.values() if one.error), "")


def _ranks(checks: Sequence[NodeCheck]) -> list[Rank]:
    return [(check, device) for check in checks for device in check.devices]


def _at_once(work: Callable[[Any], str], items: Sequence[Any]) -> list[str]:
    return list(at_once(lambda index: work(items[index]), range(len(items))).values())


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
