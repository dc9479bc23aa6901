"""The items of an input, each with its vectors: what `embed`, `probe` and `predict` share."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestra.blocks.build import build
from orchestra.blocks.manifest import Manifest
from orchestra.config.recipes import Layer
from orchestra.contract.workload import defines, unwrapped
from orchestra.errors import ConfigError, users_code
from orchestra.inference.listing import (
    ENTRIES_AT_ONCE,
    REASON,
    Listing,
    file_names,
    item_source,
    placed,
)
from orchestra.inference.load import GivenWorkload, Saved, open_saved
from orchestra.inference.pooling import Items, Vectors, pooled
from orchestra.inference.predictor import Predictor, temporary_directory
from orchestra.inference.resume import KeptWork
from orchestra.inference.settings import reconfigure, require_input_is_read
from orchestra.inference.tasks import PREDICTED, SIMPLE_POSITIONS, Embedding
from orchestra.preparation.input import blocks_root, piece_tasks

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
_POSITIONS_AT_ONCE = 1 << 19


def open_for_input(
    path: str | os.PathLike[str],
    layers: Sequence[Layer],
    checkpoint: str | int | None,
    given: GivenWorkload,
) -> tuple[Saved, int]:
    """The saved model, set up for `data.path` in the first layer; and the rows in a batch."""
    for key in (key for layer in layers[1:] for key in layer.values):
        if key == "data.path" or key.startswith(("data.valid_", "data.test_", "eval.")):
            raise ConfigError(f"{key} does not apply: all of INPUT is used. Leave it out.")
    saved = open_saved(path, checkpoint, given)
    if not defines(saved.workload, "embed"):
        raise ConfigError(
            f"{type(saved.workload).__name__} does not say what a row's embedding is. Give it a "
            "method embed(self, model, batch) that returns a tensor of shape (rows, width)."
        )
    return saved, reconfigure(saved, layers, new_input=True)


class ItemInput:
    """Its blocks are temporary, so it has no fingerprint, and its files are read only once."""

    def __init__(self, saved: Saved, columns: Sequence[str] = ()) -> None:
        workload = saved.workload
        self._config, self._root = workload.config, blocks_root(workload)
        self._metadata = unwrapped(workload).dataset.metadata
        with users_code(f"{type(unwrapped(workload)).__name__}.source failed"):
            require_input_is_read(saved, partial(item_source, columns=columns))
            self._source = item_source(workload, columns)
            self.files = list(self._source.files())

    @contextmanager
    def staged(
        self, predictor: Predictor, kept: KeptWork | None = None, hashed: bool = False
    ) -> Iterator["Staged"]:
        """With `kept`, finished vectors outlast an interruption."""
        with temporary_directory(kept.directory if kept else self._root) as directory:
            source, listing = self._source, Listing(self._source, directory, hashed)
            with piece_tasks(
                source, self._config, directory, predictor.cluster, predictor.progress
            ) as tasks:
                manifest = build(listing, directory, "temporary", tasks, self._metadata)
            yield Staged(predictor, manifest, listing, file_names(self.files), kept)


@dataclass(frozen=True)
class Staged:
    predictor: Predictor
    manifest: Manifest
    listing: Listing
    file_names: dict[str, str]
    kept: KeptWork | None

    def tables(self) -> Iterator[pa.Table]:
        """The items alone, which takes no model."""
        return (items.table for items in self._placed(pooled(self.listing.tables(), (), False)))

    def items(self, kinds: tuple[str, ...], windows: bool = False) -> Generator[Items]:
        compute, manifest = partial(self._vectors, kinds), self.manifest
        count = manifest.dataset.rows["train"]
        if self.kept:
            identity = manifest.blocks, manifest.columns, kinds  # The blocks have checksums.
            vectors = self.kept.vectors(self.predictor, count, identity, compute)
        else:
            vectors = compute(range(count))
        with closing(vectors):
            yield from self._placed(
                pooled(self.listing.tables(self._at_once(kinds)), vectors, windows)
            )

    def some(
        self, kinds: tuple[str, ...], entries: pa.Table, wanted: NDArray[np.bool_], windows: bool
    ) -> Generator[Vectors]:
        """Those of the items that have the `wanted` ones among all `entries`."""
        has_row, size = entries[REASON].is_null().to_numpy(), self._at_once(kinds)
        own, rows = entries.filter(wanted), (has_row.cumsum() - 1)[has_row & wanted]
        tables = (own.slice(first, size) for first in range(0, len(own), size))
        with closing(self._vectors(kinds, rows.tolist())) as vectors:
            yield from (items.vectors for items in pooled(tables, vectors, windows))

    def _at_once(self, kinds: tuple[str, ...]) -> int:
        """Some kinds have a vector for every position."""
        if {PREDICTED, SIMPLE_POSITIONS}.isdisjoint(kinds):
            return ENTRIES_AT_ONCE
        length = self.predictor.saved.workload.config.data.length or 1
        return max(1, min(ENTRIES_AT_ONCE, _POSITIONS_AT_ONCE // length))

    def _vectors(self, kinds: tuple[str, ...], rows: Sequence[int]) -> Generator[Vectors]:
        def cut(size: int) -> list[Embedding]:
            return [Embedding(rows[at : at + size], kinds) for at in range(0, len(rows), size)]

        label = "Predicting" if PREDICTED in kinds else "Embedding"
        return self.predictor.map(label, self.manifest, len(rows), cut)

    def _placed(self, stream: Iterable[Items]) -> Iterator[Items]:
        count = 0
        for items in stream:
            yield replace(items, table=placed(items.table, self.file_names, count))
            count += len(items.table)


def count_reasons(counts: dict[str, int], table: pa.Table) -> None:
    for found in table[REASON].drop_null().value_counts().to_pylist():
        counts[found["values"]] = counts.get(found["values"], 0) + found["counts"]
