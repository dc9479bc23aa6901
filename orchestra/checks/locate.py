"""Finding who spoils a collective, by trying smaller groups."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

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
