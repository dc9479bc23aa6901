"""The driver's end of the checks on one node, and waiting for many nodes at once."""

import time
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from orchestra.cluster.base import Node, Station
from orchestra.nodes.facts import CPU, HUNG, NodeFacts, Outcome
from orchestra.nodes.findings import Finding, NodeReport

K = TypeVar("K")
SLACK_S = 30.0
"""Added to a time limit that the node itself keeps, before the node counts as silent."""
_INTERRUPTIBLE_S = 0.2


@dataclass(eq=False)
class Visit:
    node: Node
    station: Station
    """Keeps a `checks.agent.Agent`."""
    facts: NodeFacts = field(default_factory=NodeFacts)
    report: NodeReport = field(init=False)
    _told: int = 0

    def __post_init__(self) -> None:
        self.report = NodeReport(self.node.id, self.node.host)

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


def answers(calls: Mapping[K, Future[Any]], limit_s: float) -> dict[K, Outcome]:
    """A node that fails or stays silent gives an outcome like any other."""
    deadline = time.monotonic() + limit_s
    while (waiting := unfinished(calls.values())) and time.monotonic() < deadline:
        wait(waiting, _INTERRUPTIBLE_S)
    return {key: outcome_of(call, limit_s) for key, call in calls.items()}


def outcome_of(call: Future[Any], limit_s: float) -> Outcome:
    if not call.done():
        return Outcome(error=f"the node gave no answer in {limit_s:.0f} s", kinds=(HUNG,))
    error = call.exception()
    return Outcome.of_error(error) if error else Outcome(call.result())


def unfinished(calls: Iterable[Future[Any]]) -> list[Future[Any]]:
    return [call for call in calls if not call.done()]


def wait_for_any(calls: Iterable[Future[Any]]) -> None:
    """Returns soon in any case, so that a signal is noticed whichever thread it reached."""
    if waiting := unfinished(calls):
        wait(waiting, _INTERRUPTIBLE_S, FIRST_COMPLETED)
    else:
        time.sleep(_INTERRUPTIBLE_S)
