"""The verb `probe`: how well a linear classifier reads labels from a model's embeddings."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestra.config.recipes import Layer
from orchestra.contract.inputs import find_files
from orchestra.contract.registry import is_built_in
from orchestra.contract.tables import plain_heading
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, InputError
from orchestra.inference.items import ItemInput, Paths, Staged, open_for_input
from orchestra.inference.labels import PEOPLE, LabelTable, class_of
from orchestra.inference.linear import Sample, choose_sample, cross_validate, make_splits
from orchestra.inference.listing import REASON
from orchestra.inference.load import GivenWorkload
from orchestra.inference.predictor import open_predictor
from orchestra.inference.settings import as_layer
from orchestra.inference.tasks import PRETRAINED, SIMPLE, UNTRAINED
from orchestra.runs.progress import Progress, notices_shown
from orchestra.runs.settings import Overrides
from orchestra.storage import Location

log = logging.getLogger(__name__)
NO_GROUPS = "none"
_LIKE_A_FILE = re.compile(r"/|\.([ct]sv|txt|xlsx?|gz)$", re.IGNORECASE)


@dataclass(frozen=True)
class Labels:
    where: str
    """A table's path, or a column of the input."""
    column: str | None = None
    groups: str | None = None
    missing: Sequence[str] | None = None


def probe(
    path: str | os.PathLike[str],
    input: Paths,
    labels: str | os.PathLike[str],
    settings: Overrides = None,
    *,
    column: str | None = None,
    groups: str | None = None,
    checkpoint: str | int = "last",
    workload: GivenWorkload = None,
    missing: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Cross-validate a linear classifier on the model, an untrained one and simple features.

    `labels` is a table, of which `column` may choose one, or a column that the input itself has.
    Items with the same value in the column `groups` are held out together: by default those of one
    speaker or donor, and with "none" no two. `missing` lists the labels that stand for none.
    """
    layers = [Layer({"data.path": input}), as_layer(settings)]
    wanted = Labels(
        os.fspath(labels), column, groups, [missing] if isinstance(missing, str) else missing
    )
    with notices_shown():
        return run_probe(path, layers, wanted, checkpoint, workload, Progress())


def run_probe(
    path: str | os.PathLike[str],
    layers: Sequence[Layer],
    labels: Labels,
    checkpoint: str | int,
    given: GivenWorkload,
    progress: Progress,
) -> dict[str, Any]:
    saved, size = open_for_input(path, layers, checkpoint, given)
    workload, table = saved.workload, _table(labels)
    asked = [] if table else [labels.where]
    if (
        labels.groups
        and labels.groups != NO_GROUPS
        and not (table and table.may_have(labels.groups))
    ):
        asked.append(labels.groups)
    if table and is_built_in(type(workload)) and table.has_bases():
        asked.append("bases")
    kinds: tuple[str, ...] = (PRETRAINED, UNTRAINED)
    if type(workload).simple_features is not Workload.simple_features:
        kinds += (SIMPLE,)
    seed = workload.config.run.seed
    with ExitStack() as stack:
        # Only a user's source() may need Ray.
        source = ItemInput(saved, asked) if is_built_in(type(workload)) else None
        predictor = stack.enter_context(open_predictor(saved, size, progress))
        staged = stack.enter_context((source or ItemInput(saved, asked)).staged(predictor))
        sample, grouped_by = _labelled(pa.concat_tables(staged.tables()), table, labels, seed)
        if grouped_by:
            log.info("Items of one %s are held out together. --groups chooses another.", grouped_by)
        splits = make_splits(sample, seed)
        vectors = _vectors(staged, kinds, sample.places)
    sizes = Counter(sample.classes.tolist())
    result: dict[str, Any] = {
        "path": str(Location.of(path)),
        "step": saved.step,
        "items": len(sample.places),
        "classes": dict(sizes.most_common()),
        "splits": len(splits),
        "groups": grouped_by,
        "skipped": sample.skipped,
        "largest_class": max(sizes.values()) / len(sample.places),
        SIMPLE: None,
    }
    for done, kind in enumerate(kinds, 1):
        result[kind] = cross_validate(vectors[kind], sample.classes, splits)
        progress.advance("Probing", done, len(kinds))
    return result


def _table(labels: Labels) -> LabelTable | None:
    location = Location.of(labels.where)
    if not (_LIKE_A_FILE.search(labels.where) or os.path.isfile(location.uri)):
        if labels.column:
            raise ConfigError(
                f"--column chooses a column of a table, but {labels.where} is not a file. "
                "Correct --labels, or leave --column out."
            )
        return None
    files = find_files(labels.where, key="--labels")
    if len(files) > 1:
        raise InputError(f"{labels.where} is {len(files)} files. Give --labels one table.")
    return LabelTable(files[0])


def _labelled(
    items: pa.Table, table: LabelTable | None, labels: Labels, seed: int
) -> tuple[Sample, str | None]:
    """The sample, and the column that groups it."""

    def text(name: str) -> list[str]:
        known = [found for found in (f"obs.{name}", name) if found in items.column_names]
        if not known:
            others = ", ".join(found for found in items.column_names if found != REASON)
            if table:
                raise InputError(
                    f"'{name}' is a column neither of {labels.where} nor of the input, which has "
                    f"{others}. Correct --groups."
                )
            raise InputError(
                f"'{name}' is neither a file nor a column of the input, which has {others}. "
                "Name one of those, or give --labels a table."
            )
        return ["" if value is None else str(value) for value in items[known[0]].to_pylist()]

    by_default = labels.groups is None
    by, groups = None if labels.groups == NO_GROUPS else labels.groups, None
    if table:
        fields = ("file", "name", "start", "end", "interval", "strand", "bases")
        origins = {name: text(name) for name in fields if name in items.column_names}
        classes, groups = table.columns(origins, labels.column, by, by_default)
        by = by or table.grouped_by
    else:
        classes = text(labels.where)
    if by_default and groups is None:
        names = (name.removeprefix("obs.") for name in items.column_names)
        by = next((name for name in names if re.fullmatch(PEOPLE, plain_heading(name))), None)
    if by and groups is None:
        groups = text(by)
    if by_default and groups is not None:
        # Unknown people may all be one.
        groups = [class_of(group) or "unknown" for group in groups]
        pairs = {pair for pair in zip(groups, map(class_of, classes), strict=True) if pair[1]}
        people = len({group for group, _ in pairs})
        if people < 2 or people == len(pairs) == len({label for _, label in pairs}):
            by = groups = None  # There is only one, or they are what is asked for.
    return choose_sample(classes, groups, items[REASON].to_pylist(), seed, labels.missing), by


def _vectors(
    staged: Staged, kinds: tuple[str, ...], places: NDArray[np.int64]
) -> dict[str, NDArray[Any]]:
    """Only those of the sample are kept."""
    parts: dict[str, list[NDArray[Any]]] = {kind: [] for kind in kinds}
    first = 0
    with closing(staged.items(kinds)) as stream:
        for items in stream:
            low, high = np.searchsorted(places, [first, first + len(items.table)])
            own = places[low:high] - first
            first += len(items.table)
            for kind in kinds:
                parts[kind].append(vectors := items.vectors[kind][own])
                if len(failed := own[~np.isfinite(vectors).all(1)]):
                    raise InputError(
                        f"The {kind.replace('_', ' ')} vector of {items.table['name'][failed[0]]} "
                        "has NaN or infinity. Choose another checkpoint, or mend or unlabel it."
                    )
    return {kind: np.concatenate(found) for kind, found in parts.items()}
