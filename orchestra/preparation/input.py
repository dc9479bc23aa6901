"""A workload's input as it is now, its blocks, and the tasks that make them."""

import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from orchestra.blocks.build import TaskMap, build, directory_for, rebuild
from orchestra.blocks.fingerprint import Fingerprint
from orchestra.blocks.format import SPLITS, Block, open_block
from orchestra.blocks.hooks import require_known_hooks
from orchestra.blocks.loader import mixed_order, training_order
from orchestra.blocks.manifest import MANIFEST, Manifest
from orchestra.blocks.overlaps import note_contigs
from orchestra.cluster.base import Cluster
from orchestra.cluster.connect import is_one_machine
from orchestra.cluster.dataset_source import DatasetSource, is_ray_dataset
from orchestra.cluster.shipping import require_picklable
from orchestra.config.schema import Config
from orchestra.contract.inputs import InputFile
from orchestra.contract.registry import is_built_in
from orchestra.contract.remote_inputs import release_fetched, with_cache
from orchestra.contract.source import Source
from orchestra.contract.workload import Workload
from orchestra.contract.workspace import Workspace
from orchestra.errors import ConfigError, DamagedBlockError, InputError, StorageError, users_code
from orchestra.runs.hub import Model, find_model, shared_weights
from orchestra.runs.in_use import hold
from orchestra.runs.origin import Inherited, initial_weights
from orchestra.runs.progress import Progress
from orchestra.runs.settings import storage_of
from orchestra.runs.stopping import StopRequest
from orchestra.storage import Location, cache

log = logging.getLogger(__name__)
_ROOM_TO_FETCH_AHEAD = 1.6
_FEW_CONTIGS = 50_000


def for_every_node(model: Model, weights: Location, workload: Workload) -> Location:
    """Where the workers can read these `weights` of `model`."""
    hold(*(blocks_root(workload) / copies for copies in (".temporary-*", "release-*")))
    if not model.revision or is_one_machine(workload.config.cluster):
        return weights
    return shared_weights(model, blocks_root(workload))


def weights_to_start_from(workload: Workload, step: int) -> Location | None:
    if not (initial := initial_weights(workload.config, step)):
        return None
    return for_every_node(
        find_model(str(workload.config.run.init_from)), initial[0].directory, workload
    )


def blocks_root(workload: Workload) -> Location:
    return storage_of(workload) / "blocks"


class Input:
    def __init__(self, workload: Workload, inherited: Inherited | None) -> None:
        self._config, self._root = workload.config, blocks_root(workload)
        cache.configure(self._config.cluster)
        with users_code(f"{type(workload).__name__}.source failed"):
            self.source = as_source(workload.source(), workload)
            self._metadata = None
            if inherited and inherited.suits(self.source):
                self._metadata = inherited.metadata
            elif inherited and inherited.metadata:
                log.warning("The earlier run's metadata is for another source, and is not used.")
            fraction = self._config.data.valid_fraction
            self.details = Fingerprint(self.source, self._root, fraction, self._metadata)
        self.fingerprint, self.content = self.details.name, self.details.content
        self.inherits = self._metadata is not None
        for part in self.details.state.unknown[:1]:
            log.warning("No earlier blocks are used, since %s cannot be pickled by value.", part)

    def files(self) -> Sequence[InputFile]:
        return self.source.files()

    def existing(self) -> Manifest | None:
        if self.fingerprint is None:
            return None
        hold(self._root / self.fingerprint)
        if not (self._root / self.fingerprint / MANIFEST).exists():
            return None
        manifest = Manifest.read(self._root / self.fingerprint)
        log.info("The blocks are ready in %s", manifest.directory)
        self.review(manifest)
        return manifest

    def review(self, manifest: Manifest) -> None:
        with self.details.state.own_changes_ignored():
            self.source.review(manifest.dataset)

    @contextmanager
    def tasks(
        self,
        cluster: Cluster,
        progress: Progress,
        stop: StopRequest | None = None,
        directory: Location | None = None,
    ) -> Iterator[TaskMap]:
        """Within this, the source may be asked for its pieces."""
        directory = directory or directory_for(self._root, self.fingerprint)
        with (
            self.details.state.own_changes_ignored(),
            piece_tasks(self.source, self._config, directory, cluster, progress, stop) as tasks,
        ):
            yield tasks

    def blocks(
        self, cluster: Cluster, progress: Progress, stop: StopRequest | None = None
    ) -> Manifest:
        if manifest := self.existing():
            return manifest
        directory = directory_for(self._root, self.fingerprint)
        try:
            with self.tasks(cluster, progress, stop, directory) as tasks:
                own = self._metadata, self.details.piece_keys
                manifest = build(self.source, directory, self.fingerprint, tasks, *own)
                if hasattr(self.source, "_planned"):  # The run may become a mixture.
                    note_contigs(self.source, self._root, manifest.fingerprint, _FEW_CONTIGS)
        finally:
            if self.fingerprint is None:  # Nothing could ever find its finished pieces.
                directory.remove()
        hold(manifest.directory)  # Blocks that are named only now may just have been cleaned away.
        is_there = (manifest.directory / MANIFEST).exists()
        return manifest if is_there else self.blocks(cluster, progress, stop)

    def repair(
        self, manifest: Manifest, pieces: set[int], cluster: Cluster, progress: Progress
    ) -> None:
        with self.tasks(cluster, progress, directory=manifest.directory) as tasks:
            rebuild(self.source, manifest, pieces, tasks)


def warn_of_small_cache(manifest: Manifest, config: Config, nodes: int) -> None:
    if not manifest.directory.is_remote:
        return
    sizes = [block.size for block in manifest.blocks["train"]]
    needed: float = sum(sizes)
    if manifest.mix:
        open_blocks = mixed_order(manifest, config).open_blocks
        needed = min(needed, _ROOM_TO_FETCH_AHEAD * open_blocks * max(sizes))
    elif (order := training_order(manifest, config.run.seed, config.train.batch_size)).in_lanes:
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
    """Make a damaged block again from its piece of the input, and all that are missing.

    Only what matches the manifest is written, so it does no harm to try with changed input.
    """
    blocks = [block for split in SPLITS for block in manifest.blocks[split]]
    present = {f"{s}/{one.name}" for s in SPLITS for one in (manifest.directory / s).children()}
    wanted = [block for block in blocks if block.file == file or block.file not in present]
    if wanted:
        with suppress(InputError):
            inherited = Inherited(manifest.source, manifest.dataset.metadata)
            given = Input(workload, inherited if manifest.inherits_metadata else None)
            given.repair(manifest, {block.piece for block in wanted}, cluster, progress)
    for block in wanted:
        _require_repaired(manifest, block)
    if file == MANIFEST or not (manifest.directory / MANIFEST).exists():
        manifest.write()


def _require_repaired(manifest: Manifest, block: Block) -> None:
    try:
        open_block(manifest.directory, block)
    except DamagedBlockError as error:
        raise StorageError(
            f"{error} It cannot be made again, because the input, or the way it is read, has "
            "changed or gone. Put back the block or the input, then run the same command."
        ) from None


_CLEAR_S = 10.0


def as_source(given: object, workload: Workload) -> Source:
    if is_ray_dataset(given):
        return DatasetSource(given)
    if not isinstance(given, Source):
        raise ConfigError(
            f"{type(workload).__name__} gave a {type(given).__name__} as its source. Return an "
            "orchestra.Source, such as ArraySource({'x': array}), or a ray.data.Dataset."
        )
    if not is_built_in(type(given)):
        require_known_hooks(given, Source)
    return given


def task_map(
    config: Config, cluster: Cluster, progress: Progress, stop: StopRequest | None, spread: bool
) -> TaskMap:
    mapping: Callable[..., Iterator[Any]] = cluster.map if spread else map

    def tasks(label: str, function: Callable[[Any], Any], items: list[Any]) -> Iterator[Any]:
        results = mapping(partial(with_cache, config.cluster, function), items)
        for done, result in enumerate(results, 1):
            progress.advance(label, done, len(items))
            yield result
            if stop and stop.reason and done < len(items):
                raise KeyboardInterrupt

    return tasks


@contextmanager
def piece_tasks(
    source: Source,
    config: Config,
    directory: Location,
    cluster: Cluster,
    progress: Progress,
    stop: StopRequest | None = None,
) -> Iterator[TaskMap]:
    """Gives the source a workspace, and clears it from every node afterwards."""
    if spread := cluster.isolated and not getattr(source, "_on_driver", False):
        require_picklable(source)
    tasks = task_map(config, cluster, progress, stop, spread)
    workspace = Workspace(
        config.data.valid_fraction, secrets.token_hex(6), config.cluster.scratch_dir, directory
    )
    hold(directory, spill=workspace._root())
    source.workspace = replace(workspace, _map=lambda f, items: tasks("Scanning", f, items))
    try:
        with users_code("Preparing the data failed"):
            yield tasks
    finally:
        release_fetched()
        nodes = cluster.task_nodes or [node.id for node in cluster.nodes()]
        wait([cluster.run_on(node, workspace._clear) for node in nodes], _CLEAR_S)
