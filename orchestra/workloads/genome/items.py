"""Sequences to embed, or the intervals of a BED file: each one once, in the order of the input."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from orchestra import Dataset, InputError, InputFile, Rows, Skipped
from orchestra.workloads.genome import rows as cutting
from orchestra.workloads.genome.bed import Interval, listed_intervals
from orchestra.workloads.genome.fasta import Index
from orchestra.workloads.genome.indexed import index_files, open_contigs
from orchestra.workloads.genome.settings import GenomeData
from orchestra.workloads.genome.source import GenomeSource
from orchestra.workloads.genome.splits import SPAN
from orchestra.workloads.genome.tokens import A

EMPTY = "the sequence has no bases"
ABSENT = "the FASTA has no such contig"
PAST_END = "the interval passes the end of its contig"
UNKNOWN = "too much of it is N or other unknown bases (data.max_n_fraction)"

_LONGEST_SEQUENCE = 1 << 20
_DESCRIBED = ("interval", "strand", "split")
_BED = re.compile(r"\.(bed|narrowpeak)(\.gz)?$", re.IGNORECASE)
# A long item is dealt to several pieces, so each span knows where its item starts and ends.
_ITEM = np.dtype(
    [*SPAN.descr, ("first", "i8"), ("last", "i8"), *((name, "O") for name in _DESCRIBED)]
)


@dataclass(frozen=True)
class _Stretches:
    index: Index
    spans: np.ndarray
    described: tuple[str, ...] = ()
    """Which of `_DESCRIBED` the BED file gives."""


_Part = _Stretches | Skipped


class GenomeItems(GenomeSource):
    def __init__(self, settings: GenomeData, columns: Sequence[str] = ()) -> None:
        paths = settings.path if isinstance(settings.path, list) else [settings.path]
        beds = [path for path in paths if path and _BED.search(path)]
        if beds and (len(beds) > 1 or settings.intervals or beds == paths):
            raise InputError(
                f"{beds[-1]} has places but no bases. Give one BED file with its genome, as "
                "[regions.bed,genome.fa]."
            )
        if beds:
            settings = replace(
                settings, path=[p for p in paths if p not in beds], intervals=beds[0]
            )
        super().__init__(settings)
        self._with_bases = "bases" in columns

    def pieces(self) -> list[list[_Part]]:
        length, bed = self.settings.length, self._inputs.bed
        indexes = index_files(self, self._inputs.fasta)
        most = max(1, min(cutting.PIECE_ROWS, cutting.PIECE_BASES // length))
        pieces: list[list[_Part]] = [[]]
        filled = total = 0
        for part in _intervals(indexes, bed, length) if bed else _sequences(indexes):
            for share, rows in _shares(part, length, most):
                if filled + rows > most:
                    pieces.append([])
                    filled = 0
                pieces[-1].append(share)
                filled, total = filled + rows, total + rows
        self.workspace.require_space(total * length)
        return pieces

    def read(self, piece: Sequence[_Part], metadata: Mapping[str, Any]) -> Iterator[Rows | Skipped]:
        length = self.settings.length
        for part in piece:
            if isinstance(part, Skipped):
                yield part
                continue
            with open_contigs(self, part.index) as read:
                for spans in cutting.deal(part.spans, length, cutting.READ_BASES // length):
                    yield from self._windows(read, replace(part, spans=spans))

    def review(self, dataset: Dataset) -> None:
        pass

    def _windows(self, read: Any, part: _Stretches) -> Iterator[Rows | Skipped]:
        index, spans = part.index, part.spans
        length, everything = self.settings.length, replace(self.settings, max_n_fraction=1)
        rows, _ = cutting.read_rows(read, index, spans[list(SPAN.names or ())], everything)
        tokens, starts, ends = rows.columns["tokens"], rows.origin["start"], rows.origin["end"]
        items, sizes = np.repeat(spans, cutting.row_counts(spans, length)), ends - starts
        numbers = (
            np.where(items["reverse"], items["last"] - ends, starts - items["first"]) // length
        )
        origin = {"name": rows.origin["name"], "start": starts, "end": ends}
        origin |= {name: items[name].tolist() for name in part.described}
        origin |= {"window_number": numbers, "window_weight": sizes}
        if self._with_bases:
            origin["bases"] = [
                "" if number else _bases(read, item)
                for number, item in zip(numbers, items, strict=True)
            ]
        unknown = sizes - (tokens - np.uint8(A) < 4).sum(1)
        usable = unknown <= self.settings.max_n_fraction * sizes
        for run in runs_of(usable):
            own = {"file": index.file.uri} | {name: v[run] for name, v in origin.items()}
            if usable[run.start]:
                yield Rows({"tokens": tokens[run]}, origin=own)
            else:
                yield Skipped(UNKNOWN, run.stop - run.start, origin=own)


def _bases(read: Any, item: Any) -> str:
    if item["last"] - item["first"] > _LONGEST_SEQUENCE:
        return ""
    bases: str = read(int(item["contig"]), int(item["first"]), int(item["last"]))
    return cutting.reverse_complement(bases) if item["reverse"] else bases


def _sequences(indexes: Sequence[Index]) -> Iterator[_Part]:
    for index in indexes:
        spans = np.zeros(len(index.names), _ITEM)
        spans["contig"], spans["end"] = np.arange(len(spans)), index.contigs["length"]
        spans["last"] = spans["end"]
        for run in runs_of(spans["end"] > 0):
            if spans["end"][run.start]:
                yield _Stretches(index, spans[run])
            else:
                yield from (_left_out(EMPTY, index, name, 0, 0) for name in index.names[run])


def _intervals(indexes: Sequence[Index], bed: InputFile, length: int) -> list[_Part]:
    """An interval on a contig that several files have is an item in each."""
    places = defaultdict(list)
    for index in indexes:
        for number, name in enumerate(index.names):
            places[name].append((index, number))
    parts: list[tuple[Index, list[Any]] | Skipped] = []
    listed = listed_intervals(bed)
    described = tuple(key for key in _DESCRIBED if any(_about(one)[key] for one in listed))
    for interval in listed:
        name, start, end = interval[:3]
        about = {key: _about(interval)[key] for key in described}
        if name not in places:
            parts.append(_left_out(ABSENT, None, name, start, end, **about))
        for index, number in places.get(name, ()):
            if start == end or end > index.contigs["length"][number]:
                reason = EMPTY if start == end else PAST_END
                parts.append(_left_out(reason, index, name, start, end, **about))
                continue
            if not (parts and isinstance(last := parts[-1], tuple) and last[0] is index):
                parts.append(last := (index, []))
            last[1].extend(_spans(number, interval, length))
    if all(isinstance(part, Skipped) and part.reason == ABSENT for part in parts):
        raise InputError(
            f"{bed} holds no interval on a contig of the FASTA, which has names such as "
            f"'{indexes[0].names[0]}'. Rename the contigs in one of them."
        )
    return [
        _Stretches(part[0], np.array(part[1], _ITEM), described)
        if isinstance(part, tuple)
        else part
        for part in parts
    ]


def _about(interval: Interval) -> dict[str, str]:
    return dict(zip(_DESCRIBED, (interval.name, interval.strand, interval.label), strict=True))


def _spans(contig: int, interval: Interval, length: int) -> list[tuple[Any, ...]]:
    """The - strand's windows begin at the interval's end, as its reverse complement's would."""
    start, end, reverse = interval.start, interval.end, interval.strand == "-"
    item = (False, reverse, start, end, *_about(interval).values())
    if not reverse:
        return [(contig, start, end, *item)]
    return [(contig, max(start, stop - length), stop, *item) for stop in range(end, start, -length)]


def _shares(part: _Part, length: int, most: int) -> Iterator[tuple[_Part, int]]:
    """The part in shares of at most `most` rows, each with only the contigs that it reads."""
    if isinstance(part, Skipped):
        yield part, 1
        return
    for spans in cutting.deal(part.spans, length, most):
        share = _Stretches(*cutting.narrowed(part.index, spans), part.described)
        yield share, int(cutting.row_counts(spans, length).sum())


def _left_out(
    reason: str, index: Index | None, name: str, start: int, end: int, **about: str
) -> Skipped:
    place = {"name": name, "start": start, "end": end, **about, "window_number": 0}
    return Skipped(reason, origin={"file": [index.file.uri if index else None], **place})


def runs_of(flags: np.ndarray) -> Iterator[slice]:
    edges = [0, *(np.flatnonzero(np.diff(flags)) + 1).tolist(), len(flags)]
    return (slice(*pair) for pair in pairwise(edges))
