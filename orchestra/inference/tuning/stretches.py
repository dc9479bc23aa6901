"""A label for each position, from a table of the stretches that have one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestra.contract.inputs import InputFile, find_files
from orchestra.contract.tables import Table, plain_heading
from orchestra.errors import InputError
from orchestra.inference.labelling import Labels
from orchestra.inference.labels import LABEL_COLUMNS, class_of
from orchestra.inference.names import Names
from orchestra.inference.tuning.targets import in_order
from orchestra.inference.tuning.task import IGNORED, POSITIONS, TEXT

BACKGROUND, UNNAMED = "none", "inside"
_COLUMNS = {
    "names": (r"chr(om(osome)?)?|contig|seqnames|file(_?name)?|path", *LABEL_COLUMNS["names"]),
    "start": (*LABEL_COLUMNS["start"], "offset|onset"),
    "end": LABEL_COLUMNS["end"],
    "duration": ("duration",),
    "labels": LABEL_COLUMNS["labels"],
}
_FROM_ONE = {"seqnames", "chromosome_name", "geneid"}
_NUMBER = re.compile(r"\d+([.,]\d*)?([eE][-+]?\d+)?")
_NEGATIVE = re.compile(r"(?i)neg(ative)?s?$|background|control|random|non[-_ ]")


class Stretch(NamedTuple):
    name: str
    start: float
    end: float
    label: str
    line: int


def read_stretches(file: InputFile, column: str | None = None) -> list[Stretch]:
    """Empty for a table that has no starts and ends."""
    asked = {"labels": [re.escape(plain_heading(column))]} if column else {}
    table = Table(file, _COLUMNS | asked, is_row=_is_stretch, ignore=r"##|(track|browser)\s")
    at, rows = dict(table.columns), list(table)
    if not table.header and rows and _is_stretch(rows[0][1]):
        at = {"names": 0, "start": 1, "end": 2}
    if not (at.keys() >= {"names", "start"} and at.keys() & {"end", "duration"}):
        return []
    if column and "labels" not in at:
        raise InputError(f"{file} has no column '{column}' of labels. Give it a header with one.")
    if "labels" not in at:
        free = set(range(table.index and bool(table.header), len(rows[0][1]))) - set(at.values())
        place = min(free, default=len(rows[0][1]))
        names = {"".join(cells[place : place + 1]) for _, cells in rows} - {"", "."}
        are_numbers = all(_NUMBER.fullmatch(name.lstrip("+-")) for name in names)
        # Names that never repeat are no classes.
        if names and (are_numbers or len(names) < max(2, len(rows))):
            at["labels"] = place
    found = []
    for line, cells in rows:
        own = {key: "".join(cells[place : place + 1]) for key, place in at.items()}
        places = own["start"], own.get("end") or own.get("duration", "")
        if not all(map(_NUMBER.fullmatch, places)):
            return []
        start, end = (float(one.replace(",", ".")) for one in places)
        end += 0 if own.get("end") else start
        label = class_of(own.get("labels", UNNAMED), ())
        found.append(Stretch(own["names"], start, end, label or BACKGROUND, line))
    if _FROM_ONE & set(map(plain_heading, table.header)):
        found = [one._replace(start=one.start - 1) for one in found]
    return found


def _is_stretch(cells: list[str]) -> bool:
    return len(cells) > 2 and all(map(_NUMBER.fullmatch, cells[1:3]))


def _are_items(stretches: Sequence[Stretch]) -> bool:
    """Whether these are examples of classes or numbers, rather than features of a genome."""
    labels = {one.label for one in stretches}
    are_numbers = all(_NUMBER.fullmatch(label.lstrip("+-")) for label in labels)
    has_negatives = any(_NEGATIVE.match(label) for label in labels)
    one_length = len({one.end - one.start for one in stretches}) == 1
    return len(labels) > 1 and (are_numbers or has_negatives or one_length)


def lists_items(labels: Labels, task: str | None, settings: dict[str, Any]) -> bool:
    """Whether the labels are regions of the input's FASTA that are each to be an item."""
    if settings.get("data.intervals", True) or not labels.is_file or task in (POSITIONS, TEXT):
        return False
    files = find_files(labels.where, key="--labels")
    is_fasta = not re.search(r"\.([ct]sv|parquet|bed)\b", str(settings["data.path"]), re.I)
    stretches = read_stretches(files[0], labels.column) if is_fasta and not files[1:] else []
    return bool(stretches) and (task is not None or _are_items(stretches))


def owners(stretches: Sequence[Stretch], items: pa.Table) -> tuple[list[str], dict[str, str]]:
    """Each item's name or its file's, whichever the table uses; and what its names stand for."""
    fields = ([str(one) for one in items[name].to_pylist()] for name in ("name", "file"))
    matches = [(own, Names(own).match(one.name for one in stretches)) for own in fields]
    return max(matches, key=lambda match: len(match[1]))


def lie_within(stretches: Sequence[Stretch], items: pa.Table) -> bool:
    """Whether most are parts of items, and not whole items or places elsewhere."""
    keys, matched = owners(stretches, items)
    spans: dict[str, list[Any]] = defaultdict(list)
    for key, *span in zip(keys, items["start"].to_pylist(), items["end"].to_pylist(), strict=True):
        spans[key] += [] if None in span else [span]
    arrays = {key: np.array(own).reshape(-1, 2).T for key, own in spans.items()}
    some = [one for one in stretches if one.name in matched]
    votes = 0.0
    for one in some[:: 1 + len(some) // 1000]:
        starts, ends = arrays[matched[one.name]]
        shared = np.minimum(ends, one.end) - np.maximum(starts, one.start)
        is_item = (shared > 0.9 * np.maximum(ends - starts, one.end - one.start)).any()
        votes += -1 if is_item else 1 if (shared > 0).any() else 0
    return votes > 0


@dataclass(frozen=True)
class PositionTargets:
    """Those of some windows. They are spelt out only when asked for, as they may be billions."""

    classes: list[str]
    stretches: dict[str, NDArray[np.float64]]
    """For each name: the starts, ends and classes of stretches that do not overlap."""
    keys: NDArray[Any]
    spans: NDArray[np.float64]
    """Where each window's first position begins, and where its last ends."""
    sizes: NDArray[np.int64]

    @classmethod
    def of(
        cls,
        file: InputFile,
        stretches: Sequence[Stretch],
        windows: pa.Table,
        sizes: NDArray[np.int64],
        classes: Sequence[str] = (),
    ) -> Self:
        keys, matched = owners(stretches, windows)
        if not matched:
            raise InputError(
                f"No line of {file} has a start, an end and the name of an item of the input, "
                f"such as {windows['name'][0].as_py()!r}. Give it those three, and a label."
            )
        own = [one for one in stretches if one.name in matched]
        named = in_order({one.label for one in own} - {BACKGROUND, *classes})
        classes = [*(classes or [BACKGROUND]), *named]
        by_name: dict[str, list[Stretch]] = defaultdict(list)
        for one in sorted(own, key=lambda one: one.start):
            if one.end < one.start:
                raise InputError(f"{file}, line {one.line}: it ends before it starts. Swap them.")
            joined = by_name[matched[one.name]]
            if not (joined and one.start < (last := joined[-1]).end - 1e-6):
                joined.append(one)
            elif last.label != one.label:
                raise InputError(
                    f"{file}, lines {last.line} and {one.line}: {last.label!r} and {one.label!r} "
                    "overlap, and a position has one label. Shorten one of them."
                )
            elif one.end > last.end:
                joined[-1] = one._replace(start=last.start)
        places = {name: place for place, name in enumerate(classes)}
        arrays = {
            name: np.array([(one.start, one.end, places[one.label]) for one in joined]).T
            for name, joined in by_name.items()
        }
        return cls(classes, arrays, np.array(keys, object), spans_of(windows), sizes)

    @property
    def known(self) -> NDArray[np.bool_]:
        return np.array([key in self.stretches for key in self.keys], bool)

    def __getitem__(self, windows: Any) -> Self:
        keys = self.keys[windows]
        own = {key: self.stretches[key] for key in set(keys) & self.stretches.keys()}
        return replace(
            self, stretches=own, keys=keys, spans=self.spans[windows], sizes=self.sizes[windows]
        )

    def spelt_out(self, length: int) -> NDArray[np.int16]:
        """Each position takes the label at its middle."""
        labels = np.full((len(self.keys), length), IGNORED, np.int16)
        for row, key, (first, last), size in zip(
            labels, self.keys, self.spans, self.sizes, strict=True
        ):
            starts, ends, classes = self.stretches[key]
            middles = first + (np.arange(size) + 0.5) * (last - first) / size
            at = np.searchsorted(starts, middles, side="right") - 1
            row[:size] = np.where((at >= 0) & (middles < ends[at]), classes[at], 0)
        return labels


def spans_of(windows: pa.Table) -> NDArray[np.float64]:
    """Those of the - strand run backwards."""
    spans = np.array([windows[name].cast(pa.float64()).to_numpy() for name in ("start", "end")]).T
    if "strand" in windows.column_names:
        reverse = np.array([strand == "-" for strand in windows["strand"].to_pylist()], bool)
        spans[reverse] = spans[reverse, ::-1]
    return spans
