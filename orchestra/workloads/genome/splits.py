"""Deciding which stretches of each contig are trained on, held out or left out.

All contigs of all files are laid end to end on one axis, so that a set of stretches is one array
of (start, end) pairs, however many contigs there are.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from orchestra import InputError, InputFile, Skipped, held_out, least_fraction
from orchestra.workloads.genome.bed import Interval, read_intervals
from orchestra.workloads.genome.fasta import Index
from orchestra.workloads.genome.settings import GenomeData

SPAN = np.dtype(
    [("contig", "i8"), ("start", "i8"), ("end", "i8"), ("valid", "?"), ("reverse", "?")]
)
LONG_CONTIG = 100_000
"""A shorter contig is held out whole or not at all."""
WINDOW = 1 << 25
"""A long contig has one held-out stretch for about this many bases."""

_TRAIN, _VALID, _TEST, _OUTSIDE = range(4)


@dataclass
class Account:
    """What became of the input before any row was read."""

    skipped: list[Skipped] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)
    intervals: list[Interval] = field(default_factory=list)
    """If they have names or strands, which the rows keep."""
    set_aside: list[tuple[int, int, int]] = field(default_factory=list)
    """The contig, start and end of each stretch that is kept for testing."""

    def skip(self, reason: str, count: int, names: Sequence[str] = ()) -> None:
        if count:
            self.skipped.append(Skipped(reason, int(count), names[:1000]))


class _Axis:
    def __init__(self, indexes: Sequence[Index]) -> None:
        self.names = [name for index in indexes for name in index.names]
        self.lengths = np.concatenate([index.contigs["length"] for index in indexes])
        self.digests = np.concatenate([index.contigs["digest"] for index in indexes])
        self.files = np.repeat(np.arange(len(indexes)), [len(index.names) for index in indexes])
        ends = self.lengths.cumsum()
        self.starts = ends - self.lengths
        self.whole = np.stack([self.starts, ends], axis=1)

    @cached_property
    def numbers(self) -> dict[str, list[int]]:
        numbers = defaultdict(list)
        for number, name in enumerate(self.names):
            numbers[name].append(number)
        return dict(numbers)

    @cached_property
    def copies(self) -> list[np.ndarray]:
        """The numbers of each set of contigs that have the same bases."""
        _, sets, sizes = np.unique(self.digests, return_inverse=True, return_counts=True)
        repeated = np.flatnonzero(sizes[sets] > 1)
        ordered = repeated[np.argsort(sets[repeated], kind="stable")]
        return np.split(ordered, sizes[sizes > 1].cumsum())[:-1]

    def with_copies(self, stretches: np.ndarray) -> np.ndarray:
        """These, and the same places in every copy of their contigs."""
        if not self.copies:
            return stretches
        sets = {number: own for own in self.copies for number in own.tolist()}
        parts = _common(stretches, self.whole[list(sets)])
        contigs = np.searchsorted(self.starts, parts[:, 0], side="right") - 1
        places = np.unique(
            np.column_stack([[sets[n][0] for n in contigs], parts - self.starts[contigs, None]]),
            axis=0,
        ).astype(np.int64)
        copied = (self.starts[sets[place[0]], None] + place[1:] for place in places)
        return np.concatenate([stretches, *copied])

    def stretches(self, spans: np.ndarray) -> np.ndarray:
        starts: np.ndarray = self.starts[spans["contig"], None]
        return np.asarray(np.stack([spans["start"], spans["end"]], 1) + starts)

    def named(self, names: Iterable[str], key: str) -> np.ndarray:
        for name in names:
            if name not in self.numbers:
                raise InputError(f"data.{key} names {self.explain([name])} Correct data.{key}.")
        return self.whole[[number for name in names for number in self.numbers[name]]]

    def respelt(self, names: Iterable[str]) -> tuple[str, str] | None:
        """One of these names, with the FASTA's other spelling of it."""
        spellings = {_bare(name): name for name in self.numbers}
        return next(((n, spellings[_bare(n)]) for n in names if _bare(n) in spellings), None)

    def explain(self, missing: Sequence[str]) -> str:
        if pair := self.respelt(missing):
            return (
                f"the contig '{pair[0]}', which the FASTA calls '{pair[1]}'. "
                "Names must match exactly; UCSC writes 'chr1' where Ensembl writes '1'."
            )
        some = difflib.get_close_matches(missing[0], self.names[:10_000]) or self.names[:3]
        return f"the contig '{missing[0]}', which the FASTA lacks. It has {', '.join(some)}."


def split(
    indexes: Sequence[Index], valid_files: int, bed: InputFile | None, settings: GenomeData
) -> tuple[np.ndarray, Account]:
    """The spans to cut into rows. The last `valid_files` indexes are `data.valid_path`'s."""
    axis = _Axis(indexes)
    account = Account()
    held_files = axis.whole[axis.files >= len(indexes) - valid_files]
    valid = np.concatenate([held_files, axis.named(settings.valid_contigs, "valid_contigs")])
    test = axis.named(settings.test_contigs, "test_contigs")
    train = axis.whole
    overlap, named = 0, len(valid)
    if bed:
        intervals = read_intervals(bed, settings)
        named += len(intervals["valid"])
        placed = _place(intervals, axis, bed, account)
        listed = [interval for group in intervals.values() for interval in group]
        account.intervals = listed if any(one.name or one.strand for one in listed) else []
        train = placed["train"]
        valid = np.concatenate([held_files, placed["valid"], _common(valid, train)])
        if intervals["valid"] and not _size(valid):
            first = intervals["valid"][0]
            raise InputError(
                f"{bed}, line {first.line}: no held-out interval, such as this one on "
                f"'{first.contig}', covers a base of the FASTA. Add their contigs to data.path, "
                "set data.valid_contigs, or remove those lines so that data.split_by decides."
            )
        test = np.concatenate([test, placed["test"]])
        overlap = _size(_common(train, np.concatenate([placed["valid"], placed["test"]])))
    spans, kinds = _paint(axis, train, valid, test)
    if not named and settings.valid_fraction:
        usable = spans[kinds == _TRAIN]
        regions = axis.stretches(usable)
        valid, fallback = _by_fraction(axis, np.unique(usable["contig"]), indexes, settings)
        valid = _common(axis.with_copies(valid), regions)
        if _size(valid) in (0, _size(regions)):  # Such as a few intervals that miss the stretches.
            valid, fallback = _middles(regions, settings.valid_fraction), True
        spans, kinds = _paint(axis, train, valid, test)
        account.totals["split_fallback"] = fallback
    copied, account.set_aside = 0, spans[kinds == _TEST][["contig", "start", "end"]].tolist()
    if axis.copies:
        held = axis.with_copies(axis.stretches(spans[(kinds == _VALID) | (kinds == _TEST)]))
        leaking = _common(held, axis.stretches(spans[kinds == _TRAIN]))
        spans, kinds = _paint(axis, train, valid, np.concatenate([test, leaking]))
        copied = _size(leaking)
    sizes = spans["end"] - spans["start"]
    empty = [axis.names[number] for number in np.flatnonzero(axis.lengths == 0)]
    account.skip("contigs with no bases", len(empty), empty)
    account.skip("bases set aside for testing", sizes[kinds == _TEST].sum() - copied)
    account.skip("bases in copies of held-out contigs", copied)
    account.skip("bases outside the intervals", sizes[kinds == _OUTSIDE].sum())
    spans = spans[kinds <= _VALID]
    twice = -_size(axis.stretches(spans))
    if any(interval.strand == "-" for interval in account.intervals):
        spans = _by_strand(axis, spans, np.concatenate([placed["+"], held_files]), placed["-"])
    twice += _size(axis.stretches(spans))
    account.totals |= {
        "bases_read": int(axis.lengths.sum()) + twice,
        "bases_in_overlapping_intervals": overlap,
        "bases_in_copied_contigs": copied,
        "repeated_names": sum(len(index.names) - len(set(index.names)) for index in indexes),
    }
    return spans, account


def _place(
    splits: dict[str, list[Interval]], axis: _Axis, bed: InputFile, account: Account
) -> dict[str, np.ndarray]:
    """Each split's intervals on the axis, clipped to their contigs; and each strand's."""
    intervals = [interval for group in splits.values() for interval in group]
    absent = [interval.contig for interval in intervals if interval.contig not in axis.numbers]
    missing = list(dict.fromkeys(absent))
    if missing and (len(absent) == len(intervals) or axis.respelt(missing)):
        raise InputError(f"{bed} names {axis.explain(missing)} Rename the contigs in one file.")
    account.skip("intervals on contigs that the FASTA lacks", len(absent), missing)
    placed = {}
    past_end: set[Interval] = set()
    if minus := [interval for interval in intervals if interval.strand == "-"]:
        splits = splits | {"-": minus, "+": [one for one in intervals if one.strand != "-"]}
    for name, group in splits.items():
        pairs = []
        for interval in group:
            for number in axis.numbers.get(interval.contig, ()):
                start, length = axis.starts[number], axis.lengths[number]
                pairs.append([start + min(at, length) for at in (interval.start, interval.end)])
                if interval.end > length:
                    past_end.add(interval)
        placed[name] = np.array(pairs, np.int64).reshape(-1, 2)
    clipped = [f"{one.contig}:{one.start}-{one.end}" for one in sorted(past_end)]
    account.skip("ends of intervals that pass their contig's end", len(clipped), clipped)
    return placed


def _by_fraction(
    axis: _Axis, usable: np.ndarray, indexes: Sequence[Index], settings: GenomeData
) -> tuple[np.ndarray, bool]:
    """The held-out stretches, and whether the input was too small for the usual rule."""
    fraction = settings.valid_fraction
    if settings.split_by == "file":
        stems = [_stem(index.file) for index in indexes]
        keys = [stems[file] for file in axis.files.tolist()]
    else:
        keys = list(map(_bare, axis.names))
    for copies in map(np.ndarray.tolist, axis.copies):  # A copy's name is usually the longer.
        original = min((keys[number] for number in copies), key=lambda key: (len(key), key))
        for number in copies:
            keys[number] = original
    keys = [keys[number] for number in usable.tolist()]
    whole = axis.whole[usable]
    chosen = np.array([held_out(key, fraction) for key in keys], bool)
    long = axis.lengths[usable] >= LONG_CONTIG
    if settings.split_by == "stretch" and long.any():
        return np.concatenate([_middles(whole[long], fraction), whole[chosen & ~long]]), False
    if chosen.any() and not chosen.all():
        return whole[chosen], False
    if settings.split_by == "stretch" or len(set(keys)) < 2:
        return _middles(whole, fraction), True
    first = min(dict.fromkeys(keys), key=least_fraction)
    return whole[[key == first for key in keys]], True


def _middles(contigs: np.ndarray, fraction: float) -> np.ndarray:
    """The middle of each window. A larger fraction holds out all that a smaller one does."""
    middles = []
    for start, end in contigs.tolist():
        windows = max(1, (end - start) // WINDOW)
        width = (end - start) // windows
        size = round(width * fraction)
        first = start + (width - size) // 2
        middles += [(first + n * width, first + n * width + size) for n in range(windows)]
    return np.array(middles, np.int64).reshape(-1, 2)


def _bare(name: str) -> str:
    name = name.lower().removeprefix("chr")
    return "m" if name == "mt" else name


def _stem(file: InputFile) -> str:
    return re.sub(r"(?i)(\.f[a-z]+)?(\.(gz|bgz|bz2|xz))?$", "", file.name)


def _paint(
    axis: _Axis, train: np.ndarray, valid: np.ndarray, test: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Cut the contigs into spans of one kind each. Test wins over valid, and valid over train."""
    edges = np.unique(np.concatenate([axis.whole, train, valid, test]))
    starts = edges[:-1]
    kinds = np.full(len(starts), _OUTSIDE)
    for kind, stretches in ((_TRAIN, train), (_VALID, valid), (_TEST, test)):
        kinds[_inside(starts, stretches)] = kind
    contigs = np.searchsorted(axis.starts, starts, side="right") - 1
    first = (np.diff(kinds, prepend=-1) != 0) | (np.diff(contigs, prepend=-1) != 0)
    starts, kinds, contigs = starts[first], kinds[first], contigs[first]
    spans = np.zeros(len(starts), SPAN)
    spans["contig"] = contigs
    spans["start"] = starts - axis.starts[contigs]
    spans["end"] = np.append(starts[1:], edges[-1]) - axis.starts[contigs]
    spans["valid"] = kinds == _VALID
    return spans, kinds


def _inside(points: np.ndarray, stretches: np.ndarray) -> np.ndarray:
    opened, closed = (np.searchsorted(np.sort(side), points, side="right") for side in stretches.T)
    return np.greater(opened, closed)


def _common(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    edges = np.unique(np.concatenate([one, other]))
    parts = np.stack([edges[:-1], edges[1:]], axis=1)
    return parts[np.flatnonzero(_inside(edges[:-1], one) & _inside(edges[:-1], other))]


def _size(stretches: np.ndarray) -> int:
    return int(np.diff(stretches).sum())


def _by_strand(axis: _Axis, spans: np.ndarray, plus: np.ndarray, minus: np.ndarray) -> np.ndarray:
    """A base that is listed on both strands is read on both, in the same split."""
    valid, found = axis.stretches(spans[spans["valid"]]), []
    for reverse, listed in enumerate((plus, minus)):
        used = _common(listed, axis.stretches(spans))
        own, kinds = _paint(axis, used, _common(used, valid), used[:0])
        own["reverse"] = reverse
        found.append(own[kinds <= _VALID])
    return np.sort(np.concatenate(found), order=["contig", "start"])
