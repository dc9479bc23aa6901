"""A task's work: spans dealt into pieces, and a piece turned into rows."""

import zlib
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestra import Rows, Skipped, Source, Totals
from orchestra.workloads.genome import markov
from orchestra.workloads.genome.bed import Interval
from orchestra.workloads.genome.fasta import Index
from orchestra.workloads.genome.indexed import changed, open_contigs
from orchestra.workloads.genome.settings import GenomeData
from orchestra.workloads.genome.splits import Account
from orchestra.workloads.genome.tokens import LETTERS, PAD, A

PIECE_BASES = 1 << 25
PIECE_ROWS = 1 << 17
READ_BASES = 1 << 22
OWN_PIECE_BASES = 1 << 20

_TO_TOKENS = bytes(LETTERS.get(byte, 0) if byte else PAD for byte in range(256))
_COMPLEMENT = str.maketrans("ACGTUacgtu", "TGCAAtgcaa")


@dataclass(frozen=True)
class Piece:
    parts: list[tuple[Index, np.ndarray]]
    """Some contigs of a file, and the spans to read from them."""
    sample_every: int
    """The Markov chains count one row in this many."""
    account: Account
    """In the last piece. Of several that has no parts, so the others stay as files are added."""
    intervals: dict[tuple[str, bool], list[tuple[int, str]]] | None = None
    """For a contig and a strand: each start, and which interval begun by then reaches furthest."""


def reverse_complement(letters: str) -> str:
    """Other codes than the four bases are unknown on either strand."""
    return letters.translate(_COMPLEMENT)[::-1]


def encoded(letters: bytes, length: int) -> np.ndarray:
    """Rows of tokens. A zero byte is padding, and what is no base becomes 0."""
    return np.frombuffer(letters.translate(_TO_TOKENS), np.uint8).reshape(-1, length)


def row_counts(spans: np.ndarray, length: int) -> np.ndarray:
    counts: np.ndarray = -((spans["start"] - spans["end"]) // length)
    return counts


def make_pieces(
    indexes: Sequence[Index], spans: np.ndarray, account: Account, length: int
) -> list[Piece]:
    firsts = np.cumsum([0, *(len(index.names) for index in indexes)])
    trained = int(row_counts(spans[~spans["valid"]], length).sum()) * length
    sample_every = max(1, trained // markov.SAMPLE_BASES)
    pieces: list[Piece] = []
    named, most = _by_start(account.intervals), min(PIECE_ROWS, PIECE_BASES // length)
    apart = np.searchsorted(spans["contig"], firsts[_files_apart(indexes)])
    for group in (g for own in np.split(spans, apart) if len(own) for g in deal(own, length, most)):
        files = np.searchsorted(firsts, group["contig"], side="right") - 1
        numbers, cuts = np.unique(files, return_index=True)
        parts = []
        for file, own in zip(numbers, np.split(group, cuts[1:]), strict=True):
            own["contig"] -= firsts[file]
            parts.append(narrowed(indexes[file], own))
        keys = (
            (name, sign) for index, _ in parts for name in index.names for sign in (False, True)
        )
        listed = {key: named[key] for key in keys if key in named} if named else None
        pieces.append(Piece(parts, sample_every, Account(), listed))
    last = pieces.pop() if len(pieces) == 1 else Piece([], 1, Account())
    return [*pieces, replace(last, account=Account(account.skipped, account.totals))]


def _files_apart(indexes: Sequence[Index]) -> list[int]:
    """Those that begin a piece. Their neighbours decide, so that a new file changes few pieces."""

    def ends_piece(index: Index) -> bool:
        draw = zlib.crc32(index.file.name.encode(errors="replace")) % (8 * OWN_PIECE_BASES)
        return index.bases >= OWN_PIECE_BASES or (is_large and draw < index.bases)

    is_large = sum(index.bases for index in indexes) > PIECE_BASES
    return [
        number
        for number in range(1, len(indexes))
        if indexes[number].bases >= OWN_PIECE_BASES or ends_piece(indexes[number - 1])
    ]


def _by_start(intervals: list[Interval]) -> dict[tuple[str, bool], list[tuple[int, str]]]:
    groups = defaultdict(list)
    for interval in sorted(intervals):
        groups[interval.contig, interval.strand == "-"].append(interval)
    found: dict[tuple[str, bool], list[tuple[int, str]]] = {}
    for key, group in groups.items():
        best, found[key] = group[0], []
        for one in group:
            best = one if one.end >= best.end else best
            found[key].append((one.start, best.name))
    return found


def narrowed(index: Index, spans: np.ndarray) -> tuple[Index, np.ndarray]:
    """The index of only these spans' contigs, to send to a task. The spans are renumbered."""
    used, spans["contig"] = np.unique(spans["contig"], return_inverse=True)
    names = [index.names[number] for number in used.tolist()]
    return replace(index, names=names, contigs=index.contigs[used]), spans


def read_piece(
    source: Source, piece: Piece, settings: GenomeData
) -> Iterator[Rows | Skipped | Totals]:
    yield from piece.account.skipped
    counts = markov.no_counts()
    bases = seen = 0
    for index, spans in piece.parts:
        with open_contigs(source, index) as read:
            for group in deal(spans, settings.length, READ_BASES // settings.length):
                rows, dropped = read_rows(read, index, group, settings, piece.intervals)
                if dropped:
                    yield Skipped("bases in rows that are mostly N", dropped)
                if len(rows.split):
                    yield rows
                bases += int((rows.origin["end"] - rows.origin["start"]).sum())
                trained = np.flatnonzero(~rows.split)
                sample = trained[-seen % piece.sample_every :: piece.sample_every]
                seen += len(trained)
                if len(sample):
                    counts += markov.count(rows.columns["tokens"][sample])
    yield Totals(
        {**piece.account.totals, "bases_kept": bases, "markov_counts": counts * piece.sample_every}
    )


def deal(spans: np.ndarray, length: int, rows: int) -> Iterator[np.ndarray]:
    """Groups of spans that give `rows` rows each. A span is cut only between two rows."""
    counts = row_counts(spans, length)
    ends = counts.cumsum()
    rows = max(1, rows)
    for first in range(0, int(ends[-1]), rows):
        stop = min(first + rows, ends[-1])
        low, high = np.searchsorted(ends, [first, stop - 1], side="right")
        group = spans[low : high + 1].copy()
        if stop < ends[high]:
            group["end"][-1] = group["start"][-1] + (stop - ends[high] + counts[high]) * length
        group["start"][0] += (first - ends[low] + counts[low]) * length
        yield group


def read_rows(
    read: Callable[[int, int, int], str],
    index: Index,
    spans: np.ndarray,
    settings: GenomeData,
    intervals: dict[tuple[str, bool], list[tuple[int, str]]] | None = None,
) -> tuple[Rows, int]:
    """The spans' rows, and the number of bases in those that were dropped."""
    length = settings.length
    counts = row_counts(spans, length)

    def text(contig: int, start: int, end: int, _: bool, reverse: bool) -> str:
        bases = read(contig, start, end)
        if reverse:
            starts = range(0, len(bases), length)
            bases = "".join(reverse_complement(bases[at : at + length]) for at in starts)
        return bases + "\0" * (-len(bases) % length)

    letters = "".join(text(*span) for span in spans.tolist()).encode("ascii", errors="replace")
    if not (tokens := encoded(letters, length)).all():
        raise changed(index.file)
    lower = np.frombuffer(letters, np.uint8).reshape(-1, length) >= ord("a")
    soft_mask = np.packbits(lower, axis=1, bitorder="little")

    rows = np.repeat(spans, counts)
    rows["start"] += (np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)) * length
    rows["end"] = np.minimum(rows["end"], rows["start"] + length)
    sizes = rows["end"] - rows["start"]
    known = np.bitwise_count(np.packbits(tokens - np.uint8(A) < 4, axis=1)).sum(1, dtype=np.int64)
    keep = sizes - known <= settings.max_n_fraction * sizes
    if not keep.all():
        rows, tokens, soft_mask = rows[keep], tokens[keep], soft_mask[keep]
    origin: dict[str, Any] = {
        "file": index.file.name,
        "name": [index.names[number] for number in rows["contig"].tolist()],
        "start": rows["start"].copy(),
        "end": rows["end"].copy(),
    }
    if intervals is not None:
        origin["strand"], origin["interval"] = ["+-"[sign] for sign in rows["reverse"].tolist()], []
        for name, (_, start, _, _, sign) in zip(origin["name"], rows.tolist(), strict=True):
            own = intervals.get((name, sign), [])
            before = bisect(own, start, key=lambda entry: entry[0])
            origin["interval"].append(own[before - 1][1] if before else "")
    columns = {"tokens": tokens, "soft_mask": soft_mask}
    return Rows(columns, rows["valid"].copy(), origin), int(sizes[~keep].sum())
