"""A workload's items as rows to train on. A first pass lists them, so that they can be split."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestra.blocks.fingerprint import Fingerprint
from orchestra.config.schema import Config
from orchestra.contract.inputs import InputFile
from orchestra.contract.source import Dataset, Rows, Skipped, Source
from orchestra.contract.workload import Wrapper
from orchestra.errors import InputError
from orchestra.inference.labelling import Labelling, Labels
from orchestra.inference.listing import CONTENT, REASON, file_paths, item_source, with_entries
from orchestra.inference.tuning.examples import describe, find_examples, spelt_out
from orchestra.inference.tuning.split import TEST, TRAIN, VALID
from orchestra.inference.tuning.task import TARGET, WEIGHT, Task
from orchestra.preparation.input import blocks_root
from orchestra.runs.journal import json_safe
from orchestra.runs.record import RunRecord

log = logging.getLogger(__name__)
TASK, PRETRAINED_ON, EXAMPLES = "task", "pretrained_on", "examples"
"""The keys of the metadata."""
_SHAPING = ("column", "groups", "missing", "task", "valid_fraction", "test_fraction")


def labels_of(config: Config) -> Labels:
    settings = config.finetune
    return Labels(settings.labels, settings.column, settings.groups, settings.missing)


def as_tuned_release(record: RunRecord) -> Dataset:
    """The dataset of a release that has a head, whose metadata names the `classes`."""
    metadata = dict(record.dataset.metadata)
    own = {key: metadata.pop(key) for key in ("classes", "blank") if key in metadata}
    task, earlier = (
        Task(record.settings["finetune.task"], **own),
        replace(record.dataset, metadata=metadata),
    )
    return replace(earlier, metadata=json_safe({TASK: asdict(task), PRETRAINED_ON: vars(earlier)}))


@dataclass(frozen=True)
class _Piece:
    """One of the items' own, with an entry for each of its rows."""

    own: Any
    task: Task
    splits: NDArray[np.int8]
    targets: Any
    weights: NDArray[np.float32]
    skipped: dict[str, int]


class LabelledSource(Source):
    """The items of the test are in no block."""

    def __init__(self, workload: Wrapper, trained: Task | None, weights: str) -> None:
        """The `weights` that it starts from enter its identity, so no stale run is returned."""
        self._config, self._trained = workload.config, trained
        self._earlier = replace(workload.inner.dataset, skipped_names={})
        self._labelling = Labelling(labels := labels_of(workload.config), workload)
        self._items = item_source(workload, self._labelling.asked())
        self._on_driver = getattr(self._items, "_on_driver", False)
        items = Fingerprint(self._items, blocks_root(workload), 0.0, self._earlier.metadata)
        self._identity = items.name and {
            "items": items.name,
            "paths": list(file_paths(self._items.files()).values()),
            "labels": None if labels.is_file else labels.where,
            "settings": [getattr(self._config.finetune, name) for name in _SHAPING],
            "seed": self._config.run.seed,
            "model": [weights, self._earlier, trained],
        }
        self._metadata: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        kept = "_items", "_earlier", "workspace"
        return {name: value for name, value in vars(self).items() if name in kept}

    def files(self) -> Sequence[InputFile]:
        return [*self._items.files(), *self._labelling.files] if self._identity else ()

    def identity(self) -> object:
        return self._identity

    def pieces(self) -> list[_Piece]:
        self._items.workspace = self.workspace
        pieces, earlier = list(self._items.pieces()), self._earlier
        tables = self.workspace.map(partial(_entries, self._items, earlier.metadata), pieces)
        entries = pa.concat_tables(tables, promote_options="permissive")
        if CONTENT not in entries.column_names:
            why = ", ".join(entries[REASON].unique().to_pylist()) or "it is empty"
            raise InputError(f"No item of {self._config.data.path} can be used: {why}.")
        found = find_examples(
            entries, self._items.files(), self._labelling, self._config, self._trained
        )
        sizes = [int((found.splits == part).sum()) for part in (TRAIN, VALID, TEST)]
        about = {"items": sizes, "digest": found.digest(), "grouped_by": found.grouped_by}
        self._metadata = {TASK: asdict(found.task), PRETRAINED_ON: vars(earlier), EXAMPLES: about}
        has_row, ends = entries[REASON].is_null().to_numpy(), np.cumsum(list(map(len, tables)))
        labelled: list[_Piece] = []
        for piece, own in zip(pieces, np.split(np.arange(len(entries)), ends[:-1]), strict=True):
            rows, skipped = own[has_row[own]], {} if labelled else found.skipped
            items, weights = found.item_of[rows], found.weights[rows]
            splits, targets = found.splits[items], found.targets[items]
            labelled.append(_Piece(piece, found.task, splits, targets, weights, skipped))
        return labelled

    def metadata(self, statistics: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._metadata

    def read(self, piece: _Piece, metadata: Mapping[str, Any]) -> Iterator[Any]:
        yield from (Skipped(f"items ({why})", count) for why, count in piece.skipped.items())
        first = 0
        for item, entries in with_entries(
            self._items.read(piece.own, self._earlier.metadata), False
        ):
            if not (entries or isinstance(item, Rows)):
                yield item
            if not (entries and isinstance(item, Rows)):
                continue
            splits = piece.splits[first : first + len(entries)]
            kept = np.flatnonzero(np.isin(splits, (TRAIN, VALID)))
            own, first = first + kept, first + len(entries)
            columns = {name: values[kept] for name, values in item.columns.items()}
            added = {TARGET: spelt_out(piece.targets[own], piece.task), WEIGHT: piece.weights[own]}
            yield Rows(columns | added, splits[kept] == VALID)
        if first != len(piece.splits):
            raise InputError("The input changed while it was read. Run again once it is complete.")

    def review(self, dataset: Dataset) -> None:
        if self._metadata:  # The items' source can judge only what it has just read.
            self._items.review(replace(dataset, metadata=self._earlier.metadata))
        if not self._trained:
            log.info(describe(Task(**dataset.metadata[TASK]), dataset.metadata[EXAMPLES]["items"]))
        for why, count in dataset.skipped.items():
            log.warning("Left out: %s %s.", f"{count:,}", why)


def _entries(source: Source, metadata: Mapping[str, Any], piece: Any) -> pa.Table:
    tables = [table for _, table in with_entries(source.read(piece, metadata), True) if table]
    empty = pa.table({REASON: pa.array([], pa.string())})
    return pa.concat_tables([*tables, empty], promote_options="permissive").combine_chunks()
