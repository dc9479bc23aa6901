"""The overlapping windows of a track. They are laid from a contig's start, whatever the region."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from orchestra.workloads.genome.reference import Reference, reverse_complement
from orchestra.workloads.genome.regions import Region


class Reading(NamedTuple):
    """One pass of the model, and the places in it that are predicted."""

    letters: str
    places: range


@dataclass(frozen=True)
class Tiles:
    """A tile is the stretch that one window predicts."""

    reference: Reference
    window: int
    is_causal: bool
    strands: int
    mask_every: int | None

    @property
    def size(self) -> int:
        return self.window // 2 if self.is_causal or self.mask_every else 1

    @property
    def most_places(self) -> int:
        return -(-self.size // self._phases)

    def of(self, region: Region) -> range:
        """Their starts."""
        return range(region.start - region.start % self.size, region.end, self.size)

    def count(self, region: Region) -> int:
        return len(self.of(region)) * self.strands * self._phases

    def readings(self, region: Region) -> Iterator[Reading]:
        length, spare = self.reference.lengths[region.contig], self.window - self.size
        for start in self.of(region):
            end = min(start + self.size, length)
            for strand in range(self.strands):
                if self.is_causal:
                    first, last = (start, end + spare) if strand else (start - spare, end)
                else:
                    first = max(0, min(start - (spare + 1) // 2, length - self.window))
                    last = first + self.window
                first, last = max(0, first), min(last, length)
                letters = self.reference.letters(region.contig, first, last)
                places = range(start - first, end - first)
                if strand:
                    letters = reverse_complement(letters)
                    places = range(last - 1 - start, last - 1 - end, -1)
                for phase in range(self._phases):
                    yield Reading(letters, places[phase :: self._phases])

    def values(self, starts: range, results: Iterator[np.ndarray]) -> np.ndarray:
        """(bases, 2) for those tiles, from their readings' results: the mean of the strands."""
        shape = len(starts), self.strands, self._phases, self.most_places, 2
        found = np.stack(list(islice(results, int(np.prod(shape[:3]))))).reshape(shape)
        found = found.swapaxes(2, 3).reshape(*shape[:2], -1, 2)[:, :, : self.size]
        with np.errstate(invalid="ignore"):
            means: np.ndarray = np.nansum(found, 1) / (~np.isnan(found)).sum(1, np.float32)
        return means.reshape(-1, 2)

    @property
    def _phases(self) -> int:
        return min(self.mask_every or 1, self.size)
