"""Reading regions: BED3 to BED12, narrowPeak, Picard's lists, and tables with a header."""

import re
from collections.abc import Collection
from operator import itemgetter
from typing import NamedTuple

from orchestra import InputError, InputFile, Table
from orchestra.workloads.genome.settings import GenomeData

MAX_LINE_BYTES = 100_000
CONTIG = (
    r"chr(om(osome)?)?(_scaffold)?(_?name)?|contig|seq(uence)?_?(names?|id)|scaffold",
    "region",
)
_PLACE = r"(chrom_?)?({})(_?(pos|position|bp))?"
_COLUMNS = {
    "contig": CONTIG,
    "start": (_PLACE.format("start|begin"), r"(?!thick|cds)\w*start(_bp)?"),
    "end": (_PLACE.format("end|stop"), r"(?!thick|cds)\w*end(_bp)?"),
    "strand": ("strand", r"\w+strand|orientation"),
    "name": ("name", "id", r"(gene|peak|region|interval|transcript)(_?(name|id))?"),
    "split": (r"split|fold|(sub)?set|partition",),
    "size": ("width", "length"),
}
_STRANDS = dict.fromkeys(("+", "1", "+1", "1.0", "plus", "forward", "f", "fwd"), "+")
_STRANDS |= dict.fromkeys(("-", "−", "-1", "-1.0", "minus", "reverse", "r", "rev"), "-")
_STRANDS |= dict.fromkeys(("", ".", "*", "?", "0", "na"), "")
_FROM_ONE = (
    {"GeneID", "Chr", "Start", "End", "Strand"},
    {"chromosome_name", "start_position"},
    {"Chromosome/scaffold name"},
    {"seqnames"},
)
_TRAINED = {"train", "training"}
_FORM = "Each line needs a contig, a start and an end, in that order or under a header."
_GROUPED = re.compile(r"\d{1,3}([,' \xa0\u202f]\d{3})+")
# R writes 1e+05, and pandas 100.0. But 1.000 may be a thousand, so it is refused.
_NUMBER = re.compile(r"\d{1,15}(\.00?)?|\d(\.\d{1,15})?[eE]\+?(0?\d|1[0-4])")


class Interval(NamedTuple):
    contig: str
    start: int
    end: int
    label: str
    """Its split, in lower case."""
    line: int
    name: str
    strand: str


def read_intervals(file: InputFile, settings: GenomeData) -> dict[str, list[Interval]]:
    """The intervals under "train", "valid" and "test"."""
    valid = {label.lower() for label in settings.valid_labels}
    test = {label.lower() for label in settings.test_labels}
    intervals = listed_intervals(file, valid | test)
    labels = {interval.label for interval in intervals}
    others = labels - valid - test - _TRAINED
    # Folds train unless they are named. Beside "train", an unknown label is more likely a slip.
    if valid and labels != {""} and others and (labels & _TRAINED or not labels & valid):
        first = next(interval for interval in intervals if interval.label in others)
        raise InputError(
            f"{file}, line {first.line}: {first.label!r} is not a known split; its column "
            f"holds {_some(labels)}. Correct it, or name the held-out ones in data.valid_labels "
            "and those to leave out in data.test_labels. With data.valid_labels=[], "
            "data.split_by decides."
        )
    for key, named in ("valid", set() if valid & labels else valid), ("test", test):
        if absent := named - labels - set(getattr(GenomeData(), f"{key}_labels")):
            raise InputError(f"{file} has no label {min(absent)!r}. Correct data.{key}_labels.")
    splits: dict[str, list[Interval]] = {"train": [], "valid": [], "test": []}
    for interval in intervals:
        label = interval.label
        splits["valid" if label in valid else "test" if label in test else "train"].append(interval)
    return splits


def listed_intervals(file: InputFile, splits: Collection[str] = ()) -> list[Interval]:
    """`splits` are the labels, beside the usual ones, by which to know a column of splits."""
    aside = r"##|@[A-Z]{2}\b|(track|browser)\s"
    table = Table(file, _COLUMNS, is_row=_is_interval, ignore=aside, max_bytes=MAX_LINE_BYTES)
    # In a file that was edited by hand, a line may have spaces for its tabs.
    rows = [(n, cells if any(cells[2:]) else " ".join(cells).split()) for n, cells in table]
    if not rows:
        raise InputError(f"{file} holds no interval. {_FORM}")
    width = max(3, len(table.header), *(len(cells) for _, cells in rows))
    for _, cells in rows:
        cells += [""] * (width - len(cells))
    at = _places(table, [cells for _, cells in rows], {*splits, *_TRAINED, "valid", "test"})
    shift = _counts_from_one(table, rows[0][1])
    table.report(at, f"starts counted from {shift:d}")
    intervals, pick = [], itemgetter(*(at.get(name, -1) for name in list(_COLUMNS)[:-1]))
    for number, cells in rows:
        cells.append("")
        contig, first, last, strand, name, label = pick(cells)
        start, end = position(first), position(last)
        if start is None or end is None or not contig or start < shift:
            line = table.separator.join(cells).rstrip(table.separator)
            raise InputError(f"{file}, line {number}: cannot read {line[:80]!r}. {_FORM}")
        if end < start - shift:
            raise InputError(f"{file}, line {number}: {end} is before {start}. Swap the two.")
        if (sign := _STRANDS.get(strand.lower())) is None:
            raise InputError(f"{file}, line {number}: {strand[:40]!r} is no strand. Write + or -.")
        name = "" if name == "." else name
        intervals.append(Interval(contig, start - shift, end, label.lower(), number, name, sign))
    return intervals


def position(cell: str) -> int | None:
    if cell.isdecimal() and len(cell) < 16:
        return int(cell)
    if _GROUPED.fullmatch(cell):
        cell = re.sub(r"\D", "", cell)
    return int(float(cell)) if _NUMBER.fullmatch(cell) and float(cell).is_integer() else None


def _is_interval(cells: list[str]) -> bool:
    numbers = "".join("-" if position(cell) is None else "n" for cell in cells[1:12])
    return "nn" in numbers and cells[0][:1] != "#"


def _places(table: Table, rows: list[list[str]], splits: set[str]) -> dict[str, int]:
    """The header decides. What it does not name is found by BED's order, or by its values."""
    at = {name: place for name, place in table.columns.items() if name != "size"}
    if not at.keys() >= {"start", "end"}:

        def spans_from(n: int) -> bool:
            pairs = ([*map(position, cells[n : n + 2]), None][:2] for cells in rows)
            return all(a is not None and b is not None and a <= b for a, b in pairs)

        numbered = table.index and spans_from(2)
        if numbered and not table.header and spans_from(1) and len(rows) > 1:
            raise InputError(
                f"{table.file} begins with 1, 2, 3..., which may be contigs or row numbers. "
                "Give it a header that names chrom, start and end."
            )
        first = int(numbered and bool(table.header or not spans_from(1)))
        first = at.get("contig", first)
        at = {"contig": first, "start": first + 1, "end": at.get("start", first + 1) + 1} | at
    if (
        at.setdefault("contig", at["start"] - 1) < table.index
        and "contig" not in table.columns
        and table.header
    ):
        raise InputError(f"{table.file} has no column of contigs. Head that column 'chrom'.")
    for name in "start", "end":
        _require_one_column(table, name, at[name], len(rows[0]))
    rest = sorted(set(range(table.index and at["contig"] > 0, len(rows[0]))) - set(at.values()))
    for n in sorted({*rest, at.get("name", -1)} - {-1}):
        values = {cells[n].lower() for cells in rows}
        # Elsewhere, 1 and -1 may be scores.
        may_be_strand = n == at["end"] + 3 or re.match("(?i)dir", "".join(table.header[n : n + 1]))
        signed = values & {"+", "-", "minus"} or (may_be_strand and values == {"1", "-1"})
        if signed and 2 * len(values - _STRANDS.keys()) < len(values):
            at.setdefault("strand", n)
        elif values & splits or all(re.fullmatch(r"fold_?\d+", value) for value in values):
            if at.setdefault("split", n) != n and "split" not in table.columns:
                raise InputError(
                    f"{table.file}: columns {at['split'] + 1} and {n + 1} both hold splits. "
                    "Give it a header that calls one of them 'split'."
                )
        elif values - {"", "."} and n == at["end"] + 1 + (at.get("strand") == at["end"] + 1):
            at |= {} if table.columns else {"name": n}
    return at


def _require_one_column(table: Table, name: str, place: int, width: int) -> None:
    others = ["" if n == place else heading for n, heading in enumerate(table.header)]
    if name not in table.columns:
        if place >= width or place in table.columns.values():
            raise InputError(f"{table.file} has no column of {name}s. Add one headed '{name}'.")
    elif not Table.find({name: _COLUMNS[name][:1]}, table.header) and (
        rival := Table.find({name: _COLUMNS[name]}, others)
    ):
        raise InputError(
            f"{table.file} has both {table.header[place]!r} and {others[rival[name]]!r}. "
            "Head the columns that you mean 'start' and 'end'."
        )


def _counts_from_one(table: Table, first: list[str]) -> bool:
    """Picard's lists, SAF, BioMart, GRanges and HOMER do, and tables whose widths show it."""
    at = table.columns
    if at.keys() >= {"start", "end", "size"}:
        start, end, size = (position(first[at[name]]) or 0 for name in ("start", "end", "size"))
        return size == end - start + 1
    is_picard = re.match(r'"?@(HD|SQ)\b', next(filter(str.strip, table.file.lines())), re.I)
    is_headed_so = any(headings <= set(table.header) for headings in _FROM_ONE)
    is_headed_so |= bool(re.match(r"#?PeakID\b", "".join(table.header[:1])))
    return bool(is_picard or is_headed_so or ".interval_list" in table.file.name.lower())


def _some(labels: set[str]) -> str:
    return ", ".join(map(repr, sorted(labels)[:12])) + (" and more" if len(labels) > 12 else "")
