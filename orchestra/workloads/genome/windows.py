"""The windows that a model reads to score a change. A score is the sum of its rows' terms."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from orchestra.workloads.genome.alleles import Change
from orchestra.workloads.genome.reference import Reference, reverse_complement

NEIGHBOURS = 3
"""On each side of an allele, the bases that a pseudo-likelihood takes in."""


class Pair(NamedTuple):
    """For a causal model: ln P(alt) - ln P(ref)."""

    ref: str
    alt: str


class Masked(NamedTuple):
    """For a masked model: ln P(alt) - ln P(ref) at one place. Either base may be left out."""

    before: str
    ref: str
    alt: str
    after: str


@dataclass(frozen=True)
class Windows:
    reference: Reference
    length: int
    is_causal: bool
    both_strands: bool

    def fits(self, change: Change) -> bool:
        return change.size <= self.length // 2

    def count(self, change: Change) -> int:
        """Of the rows, for each strand."""
        if self.is_causal or _is_substitution(change):
            return 1
        neighbours = sum(min(NEIGHBOURS, flank) for flank in self._flanks(change))
        return len(change.ref) + len(change.alt) + 2 * neighbours

    @property
    def strands(self) -> int:
        """A masked row covers both by itself."""
        return 1 + (self.is_causal and self.both_strands)

    def rows(self, change: Change) -> Iterator[Pair | Masked]:
        (contig, start, ref, alt), (left, right) = change, self._flanks(change)
        letters = self.reference.letters(contig, start - left, start + len(ref) + right)
        before, after = letters[:left], letters[left + len(ref) :]
        changed = before + alt + after
        if self.is_causal:
            yield Pair(letters, changed)
            if self.both_strands:
                yield Pair(reverse_complement(letters), reverse_complement(changed))
        elif _is_substitution(change):
            yield Masked(before, ref, alt, after)
        else:
            first, spare = max(0, left - NEIGHBOURS), max(0, right - NEIGHBOURS)
            for at in range(first, len(letters) - spare):
                yield Masked(letters[:at], letters[at], "", letters[at + 1 :])
            for at in range(first, len(changed) - spare):
                yield Masked(changed[:at], "", changed[at], changed[at + 1 :])

    def _flanks(self, change: Change) -> tuple[int, int]:
        """With the longer allele they fill the window. Near an end, one gives way to the other."""
        room = self.length - change.size
        following = self.reference.lengths[change.contig] - change.start - len(change.ref)
        left = min(change.start, max((room + 1) // 2, room - following))
        return left, min(following, room - left)


def _is_substitution(change: Change) -> bool:
    return len(change.ref) == len(change.alt) == 1
