"""The items of an input, each with its vectors: what `embed` and `probe` share."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from orchestra.blocks.build import build
from orchestra.blocks.manifest import Manifest
from orchestra.config.recipes import Layer
from orchestra.contract.inputs import InputFile
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, users_code
from orchestra.inference.listing import REASON, Listing
from orchestra.inference.load import GivenWorkload, Saved, open_saved
from orchestra.inference.pooling import Items, Vectors, pooled
from orchestra.inference.predictor import Predictor, temporary_directory
from orchestra.inference.resume import KeptWork
from orchestra.inference.settings import reconfigure, require_input_is_read
from orchestra.inference.tasks import Embedding
from orchestra.preparation.input import as_source, blocks_root, piece_tasks
from orchestra.storage import Location

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
_PLACE = {"file": pa.string(), "name": pa.string(), "start": pa.int64(), "end": pa.int64()}


def open_for_input(
    path: str | os.PathLike[str],
    layers: Sequence[Layer],
    checkpoint: str | int,
    given: GivenWorkload,
) -> tuple[Saved, int]:
    """The saved model, set up for `data.path` in the first layer; and the rows in a batch."""
    for key in (key for layer in layers[1:] for key in layer.values):
        if key == "data.path" or key.startswith(("data.valid_", "data.test_", "eval.")):
            raise ConfigError(f"{key} does not apply: all of INPUT is embedded. Leave it out.")
    saved = open_saved(path, checkpoint, given)
    if type(saved.workload).embed is Workload.embed:
        raise ConfigError(
            f"{type(saved.workload).__name__} does not say what a row's embedding is. Give it a "
            "method embed(self, model, batch) that returns a tensor of shape (rows, width)."
        )
    return saved, reconfigure(saved, Location.of(path), layers, new_input=True)


class ItemInput:
    """Its blocks are temporary, so it has no fingerprint, and its files are read only once."""

    def __init__(self, saved: Saved, columns: Sequence[str] = ()) -> None:
        def make(workload: Workload) -> Any:
            source = workload.embedding_source(columns)
            return workload.source() if source is None else source

        workload = saved.workload
        self._config, self._root = workload.config, blocks_root(workload)
        self._metadata = saved.record.dataset.metadata
        with users_code(f"{type(workload).__name__}.source failed"):
            require_input_is_read(saved, make)
            self._source = as_source(make(workload), workload)
            self.files = list(self._source.files())

    @contextmanager
    def staged(self, predictor: Predictor, kept: KeptWork | None = None) -> Iterator["Staged"]:
        """With `kept`, finished vectors outlast an interruption."""
        with temporary_directory(kept.directory if kept else self._root) as directory:
            source, listing = self._source, Listing(self._source, directory)
            with piece_tasks(
                source, self._config, directory, predictor.cluster, predictor.progress
            ) as tasks:
                manifest = build(listing, directory, "temporary", tasks, self._metadata)
            yield Staged(predictor, manifest, listing, _distinct_names(self.files), kept)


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
        compute = partial(self._vectors, kinds)
        if self.kept:
            vectors = self.kept.vectors(self.predictor, self.manifest, kinds, compute)
        else:
            vectors = compute(range(self.manifest.dataset.rows["train"]))
        with closing(vectors):
            yield from self._placed(pooled(self.listing.tables(), vectors, windows))

    def _vectors(self, kinds: tuple[str, ...], rows: range) -> Generator[Vectors]:
        def cut(size: int) -> list[Embedding]:
            return [Embedding(rows[at : at + size], kinds) for at in range(0, len(rows), size)]

        return self.predictor.map("Embedding", self.manifest, len(rows), cut)

    def _placed(self, stream: Iterable[Items]) -> Iterator[Items]:
        """With `file`, `name`, `start` and `end` first. Items with no name are numbered."""
        count = 0
        for items in stream:
            size = len(items.table)
            columns = {name: pa.nulls(size, kind) for name, kind in _PLACE.items()}
            columns |= dict(zip(items.table.column_names, items.table.columns, strict=True))
            if "name" not in items.table.column_names:
                columns["name"] = pa.array(range(count, count + size)).cast(pa.string())
            files = columns["file"].cast(pa.string()).to_pylist()
            columns["file"] = pa.array([self.file_names.get(f, f) for f in files], pa.string())
            count += size
            yield replace(items, table=pa.table(columns))


def count_reasons(counts: dict[str, int], table: pa.Table) -> None:
    for found in table[REASON].drop_null().value_counts().to_pylist():
        counts[found["values"]] = counts.get(found["values"], 0) + found["counts"]


def _distinct_names(files: Sequence[InputFile]) -> dict[str, str]:
    """A name for each address. Files of one name are named from the folder that holds them all."""
    by_name = defaultdict(set)
    for file in files:
        by_name[file.name].add(file.uri)
    names: dict[str, str] = {}
    for name, uris in by_name.items():
        shared = posixpath.commonprefix(list(uris)).rfind("/") + 1
        names |= {_text(uri): _text(uri[shared:] if len(uris) > 1 else name) for uri in uris}
    return names


def _text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()
