"""From the workers' shares of an evaluation to its figures."""

from typing import Any

from orchestra.contract.metrics import MetricState
from orchestra.training.messages import Measured

_States = dict[str, MetricState]


def merged(one: Measured, other: Measured) -> Measured:
    metrics, baselines = _added(one.metrics, other.metrics), _added(one.baselines, other.baselines)
    return Measured(one.step, one.rows + other.rows, metrics, baselines)


def computed(states: _States) -> dict[str, Any]:
    return {name: state.compute() for name, state in states.items()}


def _added(one: _States, other: _States) -> _States:
    """A share with no rows has no states."""
    return one | {name: one[name] + new if name in one else new for name, new in other.items()}
