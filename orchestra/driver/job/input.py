"""A workload's input as it is now, and the blocks that belong to it."""

import logging
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from orchestra.blocks.build import build, directory_for, rebuild_piece
from orchestra.blocks.fingerprint import fingerprint
from orchestra.blocks.format import open_block
from orchestra.blocks.loader import training_order
from orchestra.blocks.manifest import MANIFEST, Manifest
from orchestra.cluster.base import Cluster
from orchestra.cluster.connect import open_cluster
from orchestra.cluster.dataset_source import DatasetSource, is_ray_dataset
from orchestra.cluster.shipping import require_picklable
from orchestra.config.schema import Config
from orchestra.contract.registry import is_built_in
from orchestra.contract.remote_inputs import release_fetched, with_cache
from orchestra.contract.source import Source
from orchestra.contract.workload import Workload
from orchestra.contract.workspace import Workspace
from orchestra.driver.job.origin import Inherited
from orchestra.driver.job.progress import Progress
from orchestra.driver.job.settings import storage_of
from orchestra.driver.job.stopping import StopRequest
from orchestra.errors import ConfigError, DamagedBlockError, InputError, StorageError, users_code
from orchestra.storage import Location, cache

log = logging.getLogger(__name__)
_CLEAR_S = 10.0
_ROOM_TO_FETCH_AHEAD = 1.6


def blocks_root(workload: Workload) -> Location:
    return storage_of(workload) / "blocks"


def cluster_for_source(workload: Workload, log_file: Location) -> AbstractContextManager[object]:
    """What must be running before `workload.source()` is called."""
    if is_built_in(type(workload)):
        return nullcontext()
    return open_cluster(workload.config.cluster, log_file)


class Input:
    def __init__(self, workload: Workload, inherited: Inherited | None) -> None:
        self._config, self._root = workload.config, blocks_root(workload)
        self._cache = self._config.cluster.scratch_dir, self._config.cluster.cache_gb
        cache.configure(*self._cache)
        with users_code(f"{type(workload).__name__}.source failed"):
            self._source = _as_source(workload)
            self._metadata = None
            if inherited and inherited.suits(self._source):
                self._metadata = inherited.metadata
            elif inherited and inherited.metadata:
                log.warning("The earlier run's metadata is for another source, and is not used.")
            fraction = self._config.data.valid_fraction
            self.fingerprint = fingerprint(self._source, self._root, fraction, self._metadata)

    def existing(self) -> Manifest | None:
        if self.fingerprint is None or not (self._root / self.fingerprint / MANIFEST).exists():
            return None
        manifest = Manifest.read(self._root / self.fingerprint)
        log.info("The blocks are ready in %s", manifest.directory)
        self._source.review(manifest.dataset)
        return manifest

    def blocks(
        self, cluster: Cluster, progress: Progress, stop: StopRequest | None = None
    ) -> Manifest:
        if manifest := self.existing():
            return manifest
        directory = directory_for(self._root, self.fingerprint)
        try:
            with self._tasks(cluster, directory, progress, stop) as tasks:
                return build(self._source, directory, self.fingerprint, tasks, self._metadata)
        finally:
            if self.fingerprint is None:  # Nothing could ever find its finished pieces.
                directory.remove()

    def repair(self, manifest: Manifest, piece: int, cluster: Cluster, progress: Progress) -> None:
        with self._tasks(cluster, manifest.directory, progress) as tasks:
            rebuild_piece(self._source, manifest, piece, tasks)

    @contextmanager
    def _tasks(
        self,
        cluster: Cluster,
        directory: Location,
        progress: Progress,
        stop: StopRequest | None = None,
    ) -> Iterator[Any]:
        mapping: Callable[..., Iterator[Any]] = map
        if cluster.isolated and not isinstance(self._source, DatasetSource):
            require_picklable(self._source)
            mapping = cluster.map

        def tasks(label: str, function: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
            for done, result in enumerate(
                mapping(partial(with_cache, self._cache, function), items), 1
            ):
                progress.advance(label, done, len(items))
                yield result
                if stop and stop.reason and done < len(items):
                    raise KeyboardInterrupt

        workspace = Workspace(
            self._config.data.valid_fraction,
            secrets.token_hex(6),
            self._config.cluster.scratch_dir,
            directory,
        )
        self._source.workspace = replace(
            workspace, _map=lambda f, items: tasks("Scanning", f, items)
        )
        try:
            with users_code("Preparing the data failed"):
                yield tasks
        finally:
            release_fetched()
            nodes = cluster.task_nodes or [node.id for node in cluster.nodes()]
            wait([cluster.run_on(node, workspace._clear) for node in nodes], _CLEAR_S)


def warn_of_small_cache(manifest: Manifest, config: Config, nodes: int) -> None:
    if not manifest.directory.is_remote:
        return
    sizes = [block.size for block in manifest.blocks["train"]]
    order = training_order(manifest, config.run.seed, config.train.batch_size)
    needed: float = sum(sizes)
    if order.in_lanes:
        needed = min(needed / 10, _ROOM_TO_FETCH_AHEAD * order.open_blocks * max(sizes) / nodes)
    if needed > config.cluster.cache_gb * 1e9:
        log.warning(
            "With cluster.cache_gb=%g the same blocks will be fetched again and again. Raise it "
            "to %.3g.",
            config.cluster.cache_gb,
            needed * 1.01 / 1e9,
        )


def _as_source(workload: Workload) -> Source:
    source = workload.source()
    if is_ray_dataset(source):
        return DatasetSource(source)
    if not isinstance(source, Source):
        raise ConfigError(
            f"{type(workload).__name__}.source returned {type(source).__name__}. Return an "
            "orchestra.Source, such as ArraySource({'x': array}), or a ray.data.Dataset."
        )
    return source


def repair_block(
    workload: Workload, manifest: Manifest, file: str, cluster: Cluster, progress: Progress
) -> None:
    """Make a damaged block again from its piece of the input."""
    block = next(b for blocks in manifest.blocks.values() for b in blocks if b.file == file)
    with suppress(InputError):
        inherited = Inherited(manifest.source, manifest.dataset.metadata)
        given = Input(workload, inherited if manifest.inherits_metadata else None)
        if given.fingerprint in (manifest.fingerprint, None):
            given.repair(manifest, block.piece, cluster, progress)
    try:
        open_block(manifest.directory, block)
    except DamagedBlockError as error:
        raise StorageError(
            f"{error} It cannot be made again, because the input has changed or gone. "
            "Put back the block or the input, then run the same command."
        ) from None
