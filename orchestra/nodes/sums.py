"""Whether each `Mean` of a step is a sum and a count, so that the parts of a batch add up."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from orchestra.contract.metrics import Mean
from orchestra.training.forward import Metrics

Step = Callable[[torch.Tensor], Metrics]
"""Takes the places of a batch's rows."""

_REPEATS = 8
_PROOFS, _TRIES = 5, 20
_REMEDIES = {
    "total": "It looks like a mean already. Give the sum over the targets: use "
    "reduction='sum', or write Mean(mean * count, count).",
    "count": "Give the number of targets that the total was summed over.",
}


class _Parts(NamedTuple):
    total: float
    targets: float

    @property
    def tells(self) -> bool:
        return all(part and math.isfinite(part) for part in self)


def misreported_sums(step: Step, rows: int, method: str) -> str:
    """The refusal, if repeating the rows makes just one part of a `Mean` grow.

    Both grow with batch normalisation too, and where rows are contrasted.
    """
    once, twice = (_means(step, torch.arange(rows).repeat(times)) for times in (1, 2))
    for name, (total, targets) in once.items():
        if once[name].tells and _near(twice[name], (2 * total, targets)):
            # A count that is drawn at random may stay the same by chance.
            if _holds_for_any_rows(step, rows, name, lambda one, many: one.targets == many.targets):
                return _refusal(method, name, "count")
        elif name == "loss":
            adds_up = once[name].tells and _near(twice[name], (2 * total, 2 * targets))
            is_plain = once[name].tells and _near(twice[name], (total, 2 * targets), 1e-5)
            if is_plain or (not adds_up and _holds_for_any_rows(step, rows, name, _is_diluted)):
                return _refusal(method, name, "total")
        # Hits among the rows of a batch, as in retrieval, are whole and need not grow with it.
        elif once[name].tells and not total.is_integer():
            stays = _near(twice[name], (total, 2 * targets))
            if stays and _is_weighted_mean(step, rows, name):
                return _refusal(method, name, "total")
    return ""


def _holds_for_any_rows(
    step: Step, rows: int, name: str, holds: Callable[[_Parts, _Parts], bool]
) -> bool:
    """A step that draws at random may seem wrong once, but not in every try."""
    proofs = 0
    for start in range(0, _TRIES * rows, rows):
        places = torch.arange(start, start + rows)
        if (one := _means(step, places)[name]).tells:
            if not holds(one, _means(step, places.repeat(_REPEATS))[name]):
                return False
            if (proofs := proofs + 1) == _PROOFS:
                return True
    return False


def _is_diluted(one: _Parts, many: _Parts) -> bool:
    """The figure for a target should stay; that of a mean falls as many times as the rows grow."""
    if not many.tells:
        return False
    # What falls far further, such as the distance to the nearest row, is no mean.
    return _REPEATS**-2 < many.total / many.targets / (one.total / one.targets) < _REPEATS**-0.5


def _is_weighted_mean(step: Step, rows: int, name: str) -> bool:
    whole = torch.arange(2 * rows)
    both, *halves = (_means(step, places)[name] for places in (whole, *whole.split(rows)))
    return _near((math.prod(both),), (sum(math.prod(half) for half in halves if half.targets),))


def _means(step: Step, places: torch.Tensor) -> dict[str, _Parts]:
    return {
        name: _Parts(float(state.arrays["total"]), float(state.arrays["count"]))
        for name, state in step(places).items()
        if isinstance(state, Mean)
    }


def _near(found: tuple[float, ...], expected: tuple[float, ...], within: float = 0.02) -> bool:
    return all(math.isclose(*pair, rel_tol=within) for pair in zip(found, expected, strict=True))


def _refusal(method: str, name: str, part: str) -> str:
    return (
        f"{method} returned a Mean for '{name}' whose {part} stays the same when the batch is "
        f"doubled, so the parts of a batch would not add up. {_REMEDIES[part]}"
    )
