"""An input's items with their targets and their split: all that a fine-tuning knows of them."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestra.blocks.fingerprint import digest
from orchestra.config.schema import AUTO, Config
from orchestra.contract.inputs import InputFile
from orchestra.errors import InputError
from orchestra.inference import pooling
from orchestra.inference.labelling import SPLITS, Labelling, given_splits
from orchestra.inference.labels import class_of
from orchestra.inference.listing import CONTENT, REASON, file_names, file_paths, placed
from orchestra.inference.tuning import split as sets
from orchestra.inference.tuning import text
from orchestra.inference.tuning.split import TEST, TRAIN, UNUSED, VALID, Numbers, numbered
from orchestra.inference.tuning.stretches import PositionTargets, lie_within, read_stretches
from orchestra.inference.tuning.targets import Targets, read_targets
from orchestra.inference.tuning.task import CLASS, LABELS, NUMBER, POSITIONS, TEXT, Task

log = logging.getLogger(__name__)
_FEWEST_ITEMS_TO_SPLIT_BY, _STRETCHES_TO_SPLIT_BY = 20, 40
_WINDOWS_AT_ONCE = 1024
_TASK_WORDS = {
    CLASS: "a class for each item",
    LABELS: "several labels for each item",
    NUMBER: "a number for each item",
    POSITIONS: "a label for each position",
    TEXT: "a transcript for each item",
}


@dataclass(frozen=True)
class Examples:
    """In a task of positions, each window is an item."""

    task: Task
    items: pa.Table
    targets: Any
    """An array, with a number in the task's units; or `PositionTargets`."""
    splits: NDArray[np.int8]
    units: Numbers
    """Items that are not independent of each other have one number."""
    content: NDArray[np.uint64]
    item_of: Numbers
    """For each entry of the list of rows."""
    weights: NDArray[np.float32]
    """Each entry's share of its item."""
    skipped: dict[str, int]
    grouped_by: str | None

    def digest(self) -> str:
        values = self.targets.stretches if self.task.kind == POSITIONS else self.targets
        values = list(values) if self.task.kind == TEXT else values
        return digest(self.splits, self.content, values, self.task.classes)

    def targets_of(self, items: Numbers) -> NDArray[Any]:
        return spelt_out(self.targets[items], self.task)


def spelt_out(targets: Any, task: Task) -> NDArray[Any]:
    if task.kind == TEXT:
        return text.code_points(targets, task.letters)
    return targets.spelt_out(task.longest) if task.kind == POSITIONS else np.asarray(targets)


def find_examples(
    entries: pa.Table,
    files: Sequence[InputFile],
    labelling: Labelling,
    config: Config,
    trained: Task | None = None,
) -> Examples:
    """For a model that is `trained` already, every item is in the split of training."""
    settings, paths = config.finetune, file_paths(files)
    kind, items = trained.kind if trained else settings.task, _items(entries, files, False)
    stretches = []
    if kind in (AUTO, POSITIONS) and len(labelling.files) == 1 and settings.labels:
        stretches = read_stretches(labelling.files[0], settings.column)
        kind = POSITIONS if stretches and lie_within(stretches, items) else kind
    item_of, weights, sizes, content = _windows(entries, kind == POSITIONS)
    if kind == POSITIONS:
        items = _items(entries, files, True)
        if not (stretches and sizes.any()):
            raise InputError(
                "A label for each position needs sequences or recordings, and as --labels one BED "
                "file, or one table of names, starts, ends and labels."
            )
        origin, known_classes = str(labelling.files[0]), trained.classes if trained else ()
        own = PositionTargets.of(labelling.files[0], stretches, items, sizes, known_classes)
        values: Any = own
        targets = Targets(kind, own.classes, values, own.known)
        (groups, by), splits = labelling.groups(items), given_splits(items, paths)
    else:
        found = labelling.of(items, paths)
        is_sound = pa.types.is_floating(items["start"].type)
        targets = read_targets(found, items["name"].to_pylist(), kind, settings.missing, is_sound)
        origin, groups, by, splits = found.origin, found.groups, found.grouped_by, found.splits
    groups = groups and [class_of(group).casefold() for group in groups]
    reasons = _reasons(items, targets.known, groups, None if trained else splits)
    if targets.kind == TEXT:
        reasons = _unaligned(reasons, targets.values, item_of, sizes)
    if not len(used := np.flatnonzero([not reason for reason in reasons])):
        counts = "; ".join(f"{count:,}: {why}" for why, count in Counter(reasons).items())
        raise InputError(f"No item with a label in {origin} can be used ({counts}).")
    parts, units = np.full(len(items), UNUSED, np.int8), np.zeros(len(items), np.int64)
    parts[used] = [SPLITS.index(splits[at]) for at in used] if splits and not trained else TRAIN
    lengths = sizes[parts[item_of] != UNUSED]
    if trained:
        task = replace(trained, longest=int(lengths.max()))
        values = _as_trained(targets, used, trained, origin)
    else:
        _require_variety(targets, used, origin)
        own_groups = numbered([groups[at] for at in used]) if groups else None
        together = _ways_to_split(items.take(used), content[used], own_groups, targets.kind)
        strata, units[used] = _strata(targets, used), together[0]
        parts[used] = sets.split(parts[used], strata, together, settings, config.run.seed)
        one_length = len(lengths) == len(used) and lengths.min() == lengths.max()
        task = Task(targets.kind, longest=int(lengths.max()), one_length=bool(one_length))
        task, values = _fitted(task, targets, parts, origin)
    if task.kind == TEXT:
        values = np.where(parts == UNUSED, "", values)
        task = replace(task, letters=max(map(len, values)))
    if task.kind == NUMBER:
        values = ((values - task.mean) / task.deviation).astype(np.float32)
    skipped = dict(Counter(filter(None, reasons)))
    return Examples(task, items, values, parts, units, content, item_of, weights, skipped, by)


def describe(task: Task, sizes: Sequence[int]) -> str:
    some = ", ".join(map(repr, task.classes[:6])) + " and more" * (len(task.classes) > 6)
    among = f", among {len(task.classes):,}: {some}" if task.shares else ""
    unit = "windows" if task.kind == POSITIONS else "items"
    return (
        f"The task is {_TASK_WORDS[task.kind]}{among}. --task chooses another.\n"
        f"{sizes[TRAIN]:,} {unit} train, {sizes[VALID]:,} choose the checkpoint, and "
        f"{sizes[TEST]:,} are tested."
    )


def _items(entries: pa.Table, files: Sequence[InputFile], windows: bool) -> pa.Table:
    tables = pooling.pooled([entries.drop_columns(CONTENT)], (), windows)
    return placed(pa.concat_tables(items.table for items in tables), file_names(files))


def _windows(
    entries: pa.Table, apart: bool
) -> tuple[Numbers, NDArray[np.float32], Numbers, NDArray[np.uint64]]:
    """Each entry's item, its share of that and its size, if known; and a hash of each item."""
    count, has_row = len(entries), entries[REASON].is_null().to_numpy()
    are_joined = pooling.NUMBER in entries.column_names and not apart
    firsts = pooling.first_windows(entries) if are_joined else np.arange(count)
    item_of = np.searchsorted(firsts, np.arange(count), side="right") - 1
    weights, sizes = has_row.astype(np.float64), np.zeros(count, np.int64)
    if pooling.WEIGHT in entries.column_names:
        weights *= entries[pooling.WEIGHT].fill_null(0).to_numpy()
        sizes = weights.astype(np.int64)
    totals = np.add.reduceat(weights, firsts)[item_of]
    odd = (2 * (np.arange(count) - firsts[item_of]) + 1).astype(np.uint64)
    content = np.add.reduceat(entries[CONTENT].fill_null(0).to_numpy() * odd, firsts)
    return item_of, (weights / np.where(totals, totals, 1)).astype(np.float32), sizes, content


def _reasons(
    items: pa.Table, known: Any, groups: Sequence[str] | None, splits: Sequence[str] | None
) -> list[str | None]:
    def why(at: int) -> str | None:
        lacks = {"label": known, "group": None if splits else groups, "split": splits}
        return next(
            (f"no {what}" for what, has in lacks.items() if has is not None and not has[at]), None
        )

    return [reason or why(at) for at, reason in enumerate(items[REASON].to_pylist())]


def _unaligned(
    reasons: Sequence[str | None], texts: Any, item_of: Numbers, sizes: Numbers
) -> list[str | None]:
    """With the reasons for which CTC cannot take an item."""
    windows, positions = np.bincount(item_of), np.bincount(item_of, sizes)

    def why(at: int) -> str | None:
        if windows[at] > 1:
            return "longer than a row: raise data.item_seconds or, for mel frames, data.length"
        too_many = 0 < positions[at] < text.positions_needed(texts[at])
        return "more letters than the model has positions for them" if too_many else None

    return [reason or why(at) for at, reason in enumerate(reasons)]


def _ways_to_split(
    items: pa.Table, content: NDArray[np.uint64], groups: Numbers | None, kind: str
) -> list[Numbers]:
    """The strictest first. Equal items are together in all."""
    related = [numbered(content)]
    if kind == POSITIONS:  # Neighbouring windows are alike.
        names = numbered(
            [f"{one['file']} {one['name']}" for one in items.select([0, 1]).to_pylist()]
        )
        by_place = np.arange(len(items)) * _STRETCHES_TO_SPLIT_BY // len(items)
        related.append(names if names.max() >= _FEWEST_ITEMS_TO_SPLIT_BY else by_place)
    elif 2 * np.bincount(overlaps := sets.overlapping(items)).max() <= max(2, len(items)):
        related.append(overlaps)
    else:
        log.warning("Most items overlap in one chain, so tested ones overlap those that train.")
    own = sets.joined(*related)
    return [own] if groups is None else [sets.joined(own, groups), own]


def _strata(targets: Targets, used: Numbers) -> Numbers:
    if targets.kind == CLASS:
        return np.asarray(targets.values[used], np.int64)
    if targets.kind != LABELS:
        return np.zeros(len(used), np.int64)
    marks = targets.values[used]
    rarest = np.where(marks, marks.sum(0), len(used) + 1).argmin(1)
    return np.where(marks.any(1), rarest, -1)


def _counts(targets: Targets, items: Numbers) -> Numbers:
    """How often each class is a target of these items."""
    size, values = len(targets.classes), targets.values
    if targets.kind == LABELS:
        return np.asarray(values[items].sum(0), np.int64)
    if targets.kind == CLASS:
        return np.bincount(values[items], minlength=size)
    counts = np.zeros(size, np.int64)
    for first in range(0, len(items), _WINDOWS_AT_ONCE):
        own: Any = values[items[first : first + _WINDOWS_AT_ONCE]]
        labels = own.spelt_out(int(own.sizes.max()))
        counts += np.bincount(labels[labels >= 0], minlength=size)
    return counts


def _require_variety(targets: Targets, used: Numbers, origin: str) -> None:
    if targets.kind == POSITIONS:
        distinct = np.flatnonzero(_counts(targets, used))
    else:
        distinct = np.unique(targets.values[used], axis=0 if targets.kind == LABELS else None)
    if len(distinct) < 2:
        is_class = targets.kind in (CLASS, POSITIONS)
        which = f"a single class, {targets.classes[distinct[0]]!r}" if is_class else "one value"
        raise InputError(
            f"The labels in {origin} have {which}, so there is nothing to learn. Choose another "
            "column, or add items of another."
        )
    if targets.kind == CLASS and 2 * len(distinct) > len(used):
        raise InputError(
            f"The {len(used):,} items have {len(distinct):,} different labels in {origin}, which "
            "are more like names than classes. Choose another column, or add items."
        )


def _fitted(task: Task, targets: Targets, parts: NDArray[np.int8], origin: str) -> tuple[Task, Any]:
    """The task as the training items show it. Classes that no usable item has are dropped."""
    train, values = np.flatnonzero(parts == TRAIN), targets.values
    if task.kind == NUMBER:
        mean, deviation = float(values[train].mean()), float(values[train].std())
        return replace(task, mean=mean, deviation=deviation or 1.0), values
    if task.kind == TEXT:
        return replace(task, classes=[text.BLANK, *sorted(set("".join(values[train])))]), values
    counts = _counts(targets, train)
    for part, name in (TEST, "test"), (VALID, "validation"):
        for place in np.flatnonzero(
            _counts(targets, np.flatnonzero(parts == part)) * (counts == 0)
        ):
            raise InputError(
                f"The class {targets.classes[place]!r} in {origin} is in the {name} set, but no "
                "training item has it. Correct its spelling, add it to the training set, or leave "
                "it out with --missing."
            )
    kept = counts > 0 if task.kind == CLASS else np.ones(len(counts), bool)
    values = (kept.cumsum() - 1)[values].astype(np.int32) if task.kind == CLASS else values
    classes = [name for name, is_kept in zip(targets.classes, kept, strict=True) if is_kept]
    shares = counts[kept] / (len(train) if task.kind == LABELS else counts.sum())
    return replace(task, classes=classes, shares=shares.tolist()), values


def _as_trained(targets: Targets, used: Numbers, task: Task, origin: str) -> Any:
    """The targets, with the classes in the model's order."""
    if task.kind in (NUMBER, TEXT):
        return targets.values
    known = {class_of(name, ()): place for place, name in enumerate(task.classes)}
    places = np.array([known.get(class_of(name, ()), -1) for name in targets.classes])
    for place in np.flatnonzero(_counts(targets, used) * (places < 0)):
        raise InputError(
            f"The model was not tuned on the class {targets.classes[place]!r} of {origin}. "
            "Remove those items."
        )
    if task.kind == LABELS:
        return targets.values @ (places[:, None] == np.arange(task.outputs)).astype(np.uint8)
    return places[targets.values].astype(np.int32) if task.kind == CLASS else targets.values
