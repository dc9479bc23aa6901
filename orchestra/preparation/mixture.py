"""A mixture's input: each source's own blocks, and the manifest that lists them all."""

import copy
import logging
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

from orchestra.blocks.build import has_own_metadata, joint_metadata
from orchestra.blocks.compose import compose, with_left_out
from orchestra.blocks.fingerprint import digest, hash_file
from orchestra.blocks.format import SPLITS
from orchestra.blocks.manifest import MANIFEST, Manifest, Part
from orchestra.blocks.overlaps import Contigs, note_contigs, noted_contigs, rows_to_leave_out
from orchestra.cluster.base import Cluster
from orchestra.config.mix import NEVER, alone, first_step, in_order, own_keys
from orchestra.contract.inputs import InputFile, find_files
from orchestra.contract.registry import is_users, name_of
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, InputError, StorageError
from orchestra.preparation.input import Input, blocks_root, repair_block, task_map
from orchestra.runs.in_use import hold
from orchestra.runs.origin import Inherited
from orchestra.runs.progress import Progress
from orchestra.runs.stopping import StopRequest

log = logging.getLogger(__name__)
_PLACE_COLUMNS = {"file", "name", "start", "end"}


def input_of(workload: Workload, inherited: Inherited | None) -> "Input | MixInput":
    return (MixInput if workload.config.mix else Input)(workload, inherited)


def check_input(workload: Workload, known: Container[str] = ()) -> None:
    """Before Ray starts. The `known` sources have their blocks."""
    if not (mix := workload.config.mix):
        return workload.check_input()
    for name in (name for name in mix if name not in known):
        with _naming(workload, name):
            own = on_source(workload, name)
            own.config.train.batch_size = 1  # No source need fill a batch by itself.
            own.check_input()
            path = own.config.data.path
            if is_users(own) and not any(file.size for file in find_files(path)):
                raise InputError(f"{path} is empty. Give it data, or leave it out.")


def on_source(workload: Workload, name: str) -> Workload:
    own = copy.copy(workload)
    own.config = alone(workload.config, name)
    return own


@contextmanager
def _naming(workload: Workload, name: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, InputError) as error:
        keys = "|".join(own_keys(workload.config))
        message = re.sub(rf"\bdata\.({keys})\b", lambda key: f"mix.{name}.{key[1]}", str(error))
        kind = ConfigError if isinstance(error, ConfigError) else InputError
        raise kind(message if f"mix.{name}" in message else f"mix.{name}: {message}") from None


class MixInput:
    """Serves as an `Input` does. A source is looked at only when it must be."""

    def __init__(self, workload: Workload, inherited: Inherited | None) -> None:
        mix = workload.config.mix or {}
        self._workload, self._inherited, self._root = workload, inherited, blocks_root(workload)
        self._firsts = {name: first_step(mix[name]) for name in in_order(mix)}
        turns = {step: turn for turn, step in enumerate(sorted(set(self._firsts.values())))}
        self._turns = {name: turns[step] for name, step in self._firsts.items()}
        self._inputs: dict[str, Input] = {}

    @cached_property
    def fingerprint(self) -> str | None:
        names = [self._input(name).fingerprint for name in self._turns]
        return self._named(names) if all(names) else None

    @property
    def content(self) -> str:
        return digest([self._input(name).content for name in self._turns])

    def files(self) -> Sequence[InputFile]:
        return [file for name in self._turns for file in self._input(name).files()]

    def existing(self) -> Manifest | None:
        if not (self.fingerprint and (manifest := self._stored(self.fingerprint))):
            return None
        log.info("The blocks are ready in %s", manifest.directory)
        for part in manifest.mix:
            with _naming(self._workload, part.name):
                self._input(part.name).review(Manifest.read(self._root / part.fingerprint))
        return manifest

    def blocks(
        self,
        cluster: Cluster,
        progress: Progress,
        stop: StopRequest | None = None,
        earlier: Manifest | None = None,
    ) -> Manifest:
        """What still holds of a run's `earlier` mixture is kept, whatever became of its input."""
        kept = self._kept_of(earlier) if earlier else []
        if earlier and earlier.fingerprint == self._named([part.input for part in kept]):
            return earlier
        if not kept and (manifest := self.existing()):
            return manifest
        names, work = list(self._turns)[len(kept) :], (cluster, progress, stop)
        metadata = earlier.dataset.metadata if earlier and kept else self._joint_metadata(*work)
        made: dict[str, Manifest] = {}
        for name in names:
            if stop and stop.reason:
                raise KeyboardInterrupt
            log.info("Source %s:", name)
            with _naming(self._workload, name):
                made[name] = self._prepare(name, metadata, *work)
            metadata = made[name].dataset.metadata if metadata is None else metadata
        self._require_path_is_read(made)
        new = [(n, self._input(n).fingerprint or made[n].fingerprint, self._turns[n]) for n in made]
        fingerprint = self._named([part.input for part in kept] + [given for _, given, _ in new])
        if manifest := self._stored(fingerprint):
            return manifest
        inherits = earlier.inherits_metadata if earlier and kept else self._input(names[0]).inherits
        whole = compose(self._root / fingerprint, earlier, len(kept), new, made, inherits)
        tasks = task_map(self._workload.config, *work, spread=cluster.isolated)
        manifest = whole
        if len(whole.mix) > 1:
            found = rows_to_leave_out(whole, self._contigs(whole, *work), tasks)
            manifest = with_left_out(whole, [part.left_out for part in kept] + found[len(kept) :])
        self._review(manifest, whole, len(kept))
        manifest.write()
        return manifest

    def _kept_of(self, earlier: Manifest) -> list[Part]:
        """Its sources, up to the first turn at which others join than did."""
        then, now = {(part.name, part.turn) for part in earlier.mix}, set(self._turns.items())
        changed = min((turn for _, turn in then ^ now), default=NEVER)
        return [part for part in earlier.mix if part.turn < changed]

    def _named(self, inputs: Sequence[str | None]) -> str:
        return digest("mix", list(self._turns.items()), inputs)

    def _stored(self, fingerprint: str) -> Manifest | None:
        hold(directory := self._root / fingerprint)
        if not (directory / MANIFEST).exists():
            return None
        manifest = Manifest.read(directory)
        hold(*(folders := [self._root / name for name in manifest.folders]))
        return manifest if all((folder / MANIFEST).exists() for folder in folders) else None

    def _input(self, name: str) -> Input:
        if name not in self._inputs:
            with _naming(self._workload, name):
                self._inputs[name] = Input(on_source(self._workload, name), self._inherited)
        return self._inputs[name]

    def _joint_metadata(
        self, cluster: Cluster, progress: Progress, stop: StopRequest | None
    ) -> Mapping[str, Any] | None:
        """Of the sources that the run begins with. None if that of the first one serves."""
        first = [self._input(name) for name, turn in self._turns.items() if not turn]
        if len(first) == 1 or first[0].inherits or not has_own_metadata(first[0].source):
            return None
        log.info("Measuring the sources together, for the metadata that they share.")
        with ExitStack() as stack:
            tasks = [stack.enter_context(one.tasks(cluster, progress, stop)) for one in first]
            return joint_metadata([one.source for one in first], tasks)

    def _prepare(
        self,
        name: str,
        metadata: Mapping[str, Any] | None,
        cluster: Cluster,
        progress: Progress,
        stop: StopRequest | None,
    ) -> Manifest:
        """As for a run on it alone, if that gives this metadata, so that the two share blocks."""
        own = self._input(name)
        if not metadata or own.inherits or not has_own_metadata(own.source):
            manifest = own.blocks(cluster, progress, stop)
            if not metadata or digest(manifest.dataset.metadata) == digest(metadata):
                return manifest
        inherited = Inherited(name_of(type(own.source)), metadata)
        return Input(on_source(self._workload, name), inherited).blocks(cluster, progress, stop)

    def _contigs(
        self, manifest: Manifest, cluster: Cluster, progress: Progress, stop: StopRequest | None
    ) -> list[Contigs] | None:
        """None where rows are compared only by their content."""
        has_places = {one.name for one in manifest.columns if one.origin} >= _PLACE_COLUMNS
        if not (has_places and hasattr(self._input(manifest.mix[-1].name).source, "_contigs")):
            return None

        def find(part: Part) -> Contigs:
            if noted := noted_contigs(self._root, part.fingerprint):
                return noted
            with suppress(InputError, StorageError):
                if (own := self._input(part.name)).fingerprint in (part.input, None):
                    with own.tasks(cluster, progress, stop):
                        return note_contigs(own.source, self._root, part.fingerprint)
            raise InputError(
                f"The input of mix.{part.name} has changed or gone, so a new source cannot be "
                "checked for copies of what it holds out. Put it back, or choose another run.name."
            )

        return list(map(find, manifest.mix))

    def _require_path_is_read(self, made: Mapping[str, Manifest]) -> None:
        mix = self._workload.config.mix or {}
        first: dict[str, str] = {}
        for name, manifest in made.items() if is_users(self._workload) else ():
            if (twin := first.setdefault(manifest.fingerprint, name)) != name:
                files = (find_files(mix[one]["path"]) for one in (twin, name))
                one, other = (Counter(map(hash_file, own)) for own in files)
                if one != other:
                    raise ConfigError(
                        f"{type(self._workload).__name__}.source gives mix.{twin} and mix.{name} "
                        "the same rows, from other files. Make it read self.config.data.path."
                    )

    def _review(self, manifest: Manifest, whole: Manifest, kept: int) -> None:
        counts = [one.source_rows(split) for split in SPLITS for one in (whole, manifest)]
        sources = list(zip(self._turns, *counts, strict=True))
        for name, rows, left, held, still_held in sources[kept:]:
            if not left and self._firsts[name] != NEVER:
                why = ": another source holds out copies of them all" if rows else ""
                raise InputError(
                    f"mix.{name} has no row to train on{why}. Leave it out, or give it weight 0."
                )
            if left < rows:
                log.warning(
                    "%s rows of %s are not trained on: another source holds out their copies.",
                    f"{rows - left:,}",
                    name,
                )
            if still_held < held:
                log.warning(
                    "%s held-out rows of %s are not evaluated, since a source that is trained on "
                    "earlier has their copies.",
                    f"{held - still_held:,}",
                    name,
                )


def as_mixture(manifest: Manifest, name: str, given: str) -> Manifest:
    """The blocks of one input, whose fingerprint is `given`, as the only source of a mixture."""
    made, inherits = {name: manifest}, manifest.inherits_metadata
    return compose(manifest.directory, None, 0, [(name, given, 0)], made, inherits)


def repair(
    workload: Workload, manifest: Manifest, file: str, cluster: Cluster, progress: Progress
) -> None:
    """As `repair_block`. Of a mixture, the source that has that block, and any that is gone."""
    if not manifest.mix:
        return repair_block(workload, manifest, file, cluster, progress)
    folder, _, own_file = file.partition("/")
    for part in manifest.mix:
        own, directory = (
            on_source(workload, part.name),
            manifest.directory.parent / part.fingerprint,
        )
        if not (directory / MANIFEST).exists():
            _prepare_again(own, manifest, part, cluster, progress)
        if part.fingerprint == folder:
            repair_block(own, Manifest.read(directory), own_file, cluster, progress)
    if file == MANIFEST or not (manifest.directory / MANIFEST).exists():
        manifest.write()


def _prepare_again(
    own: Workload, manifest: Manifest, part: Part, cluster: Cluster, progress: Progress
) -> None:
    with suppress(InputError):
        for inherited in None, Inherited(manifest.source, manifest.dataset.metadata):
            given = Input(own, inherited)
            is_possible = given.fingerprint in (part.fingerprint, None)
            if is_possible and given.blocks(cluster, progress).fingerprint == part.fingerprint:
                return
    raise StorageError(
        f"The blocks of mix.{part.name} in {manifest.directory.parent / part.fingerprint} are "
        "gone, and its input no longer gives them. Put back either one, then run the same command."
    )
