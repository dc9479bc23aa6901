"""A workload's input as it is now, and the blocks that belong to it."""

import logging
from contextlib import AbstractContextManager, nullcontext, suppress

from orchestra.blocks.build import build, directory_for, rebuild_piece
from orchestra.blocks.fingerprint import fingerprint
from orchestra.blocks.format import open_block
from orchestra.blocks.loader import training_order
from orchestra.blocks.manifest import MANIFEST, Manifest
from orchestra.cluster.base import Cluster
from orchestra.cluster.connect import open_cluster
from orchestra.config.schema import Config
from orchestra.contract.registry import is_built_in
from orchestra.contract.workload import Workload
from orchestra.driver.job.origin import Inherited
from orchestra.driver.job.pieces import as_source, piece_tasks
from orchestra.driver.job.progress import Progress
from orchestra.driver.job.settings import storage_of
from orchestra.driver.job.stopping import StopRequest
from orchestra.errors import DamagedBlockError, InputError, StorageError, users_code
from orchestra.storage import Location, cache

log = logging.getLogger(__name__)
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
        cache.configure(self._config.cluster)
        with users_code(f"{type(workload).__name__}.source failed"):
            self._source = as_source(workload.source(), workload)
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
        source, directory = self._source, directory_for(self._root, self.fingerprint)
        try:
            with piece_tasks(source, self._config, directory, cluster, progress, stop) as tasks:
                return build(source, directory, self.fingerprint, tasks, self._metadata)
        finally:
            if self.fingerprint is None:  # Nothing could ever find its finished pieces.
                directory.remove()

    def repair(self, manifest: Manifest, piece: int, cluster: Cluster, progress: Progress) -> None:
        with piece_tasks(
            self._source, self._config, manifest.directory, cluster, progress
        ) as tasks:
            rebuild_piece(self._source, manifest, piece, tasks)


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
