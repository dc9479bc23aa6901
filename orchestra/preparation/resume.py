"""What the same command may do with a run that already exists."""

import copy
import logging
import math
from dataclasses import replace
from typing import Any

from orchestra.blocks.fingerprint import digest
from orchestra.blocks.loader import LENGTH
from orchestra.blocks.manifest import MANIFEST, Manifest
from orchestra.blocks.order import ORDER_VERSION
from orchestra.cluster.base import Cluster
from orchestra.config.identity import forbidden_changes
from orchestra.config.merge import flat_settings
from orchestra.config.mix import alone, continued, stored_mix
from orchestra.config.schema import Config
from orchestra.contract.copies import MOVED_COPIES, SPLIT_BY_CONTENT
from orchestra.contract.documents import SPLIT_BY_DOCUMENT
from orchestra.contract.source import Dataset
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, InputError, StorageError
from orchestra.preparation.input import Input, blocks_root
from orchestra.preparation.mixture import MixInput, as_mixture, input_of
from orchestra.runs.checkpoints import is_whole
from orchestra.runs.first_release import was_read_before
from orchestra.runs.journal import EVENTS, METRICS
from orchestra.runs.origin import inherited_by
from orchestra.runs.progress import Progress
from orchestra.runs.record import RECORD, RunRecord
from orchestra.runs.stages import carry_over
from orchestra.runs.stopping import StopRequest
from orchestra.runs.summary import SUMMARY, read_summary
from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def length_in_steps(config: Config, dataset: Dataset) -> int:
    rows, batch = dataset.rows["train"], config.train.batch_size
    if rows < batch:
        named = config.data.path
        what = ", ".join(named) if isinstance(named, list) else named or "The input"
        what = "What the mixture begins with" if config.mix else what
        raise InputError(
            f"{what} gives {rows:,} training rows, fewer than one batch of {batch:,}. "
            "Lower train.batch_size, or add input."
        )
    return config.train.steps or math.ceil((config.train.epochs or 0) * (rows // batch))


def planned(config: Config, manifest: Manifest, earlier: RunRecord | None = None) -> dict[str, Any]:
    """The fields of a run's record that follow from its settings and blocks. Fixes the decay."""
    steps = length_in_steps(config, manifest.dataset)
    dataset, is_grouped = manifest.dataset, config.train.group_by_length
    if is_grouped and (dataset.shapes.get(LENGTH) != () or "int" not in dataset.dtypes[LENGTH]):
        raise ConfigError(
            f"train.group_by_length needs a column '{LENGTH}' with one whole number for each row. "
            f"The rows have {', '.join(dataset.shapes)}. Add it, or set that to false."
        )
    config.optim.decay_steps = earlier.decay_steps if earlier else config.optim.decay_steps or steps
    return {
        "workload": config.workload,
        "settings": flat_settings(config),
        "blocks": manifest.fingerprint,
        "source": manifest.source,
        "inherits_metadata": manifest.inherits_metadata,
        "dataset": manifest.dataset,
        "steps": steps,
        "decay_steps": config.optim.decay_steps,
        "order_version": ORDER_VERSION if config.mix or is_grouped else 1,
    }


def require_vacant(run: Location) -> None:
    """With no record, what looks like a run's files is someone else's."""
    theirs = ["checkpoints", METRICS] + (
        [] if (run / EVENTS).exists() else ["config.yaml", SUMMARY]
    )
    if found := [name for name in theirs if (run / name).exists()]:
        raise ConfigError(
            f"{run} holds {found[0]} but no {RECORD}, so it is not a run that can be resumed. "
            "Choose another run.name, or move that directory."
        )


def is_damaged(checkpoint: Checkpoint) -> bool:
    """One that was deleted to save space is not."""
    return not is_whole(checkpoint) and checkpoint.directory.exists()


def require_same_run(run: Location, record: RunRecord, config: Config) -> None:
    if record.decay_steps and config.train.batch_size == record.settings.get("train.batch_size"):
        carry_over(record, config, length_in_steps(config, record.dataset))
    changes = forbidden_changes(record.settings, config)
    if record.workload.rpartition(":")[2] == config.workload.rpartition(":")[2]:
        # A script's class is in `__main__` or in a module, depending on how it was started.
        changes = [change for change in changes if not change.startswith("workload:")]
    if not changes and (steps := length_in_steps(config, record.dataset)) < record.steps:
        changes = [f"train.steps: {record.steps} -> {steps} (a run can only be made longer)"]
    if changes:
        lines = "".join(f"\n  {change}" for change in changes)
        raise ConfigError(
            f"{run} was started with other settings. Put them back to resume it, "
            f"or choose another run.name.{lines}"
        )
    if record.order_version > ORDER_VERSION:
        raise ConfigError(f"{run} orders its rows in a way that needs a newer Orchestra. Upgrade.")


def finished_summary(run: Location, record: RunRecord, config: Config) -> dict[str, Any] | None:
    if length_in_steps(config, record.dataset) > record.steps or not (run / SUMMARY).exists():
        return None
    summary = read_summary(run)
    if summary["status"] != "finished" or is_damaged(Checkpoint.at(run, summary["step"])):
        return None
    if config.mix and (earlier := stored_mix(record.settings, config.mix)):
        if continued(earlier, config.mix, record.steps) != continued(
            earlier, earlier, record.steps
        ):
            raise ConfigError(
                f"{run} is finished, so no step is left for the change to mix. Make it longer "
                f"than its {record.steps:,} steps, or choose another run.name."
            )
        config.mix = earlier
        if not record.settings.get("mix"):
            config.data, config.mix = alone(config, *earlier).data, None
    return summary


def input_differs(run: Location, record: RunRecord, given: Input | MixInput) -> bool | None:
    """None if only its rows can tell."""
    if given.fingerprint is None:
        return None
    if record.input or given.fingerprint == record.blocks or isinstance(given, MixInput):
        return given.fingerprint not in (record.input, record.blocks)
    if (first := given.details.in_first_release()) and given.details.version == 1:
        return first != record.blocks
    return False if first == record.blocks or was_read_before(given.details.content, run) else None


def rows_differ(record: RunRecord, manifest: Manifest) -> bool:
    if record.input or manifest.fingerprint == record.blocks:
        return manifest.fingerprint not in (record.input, record.blocks)
    # The first release split these otherwise.
    if SPLIT_BY_DOCUMENT in manifest.dataset.totals:
        return False
    if not {MOVED_COPIES, SPLIT_BY_CONTENT}.isdisjoint(manifest.dataset.totals):
        return sum(manifest.dataset.rows.values()) != sum(record.dataset.rows.values())
    if (own := manifest.directory.parent / record.blocks / MANIFEST).exists():
        return Manifest.read(own.parent).blocks != manifest.blocks
    return not _is_alike(record.dataset, manifest.dataset)


def blocks_to_resume(
    run: Location,
    record: RunRecord,
    workload: Workload,
    step: int,
    cluster: Cluster,
    progress: Progress,
    stop: StopRequest,
) -> Manifest:
    """With any sources that join after `step`. The config gets the whole history of weights."""
    config = workload.config
    if not (config.mix and (earlier := stored_mix(record.settings, config.mix))):
        return _own_blocks(run, record, workload, cluster, progress)
    was_mixed, before = bool(record.settings.get("mix")), copy.copy(workload)
    before.config = replace(config, mix=earlier)
    before.config = before.config if was_mixed else alone(before.config, *earlier)
    manifest = _own_blocks(run, record, before, cluster, progress)
    if not was_mixed:
        manifest = as_mixture(manifest, next(iter(earlier)), record.input or record.blocks)
    config.mix = continued(earlier, config.mix, step)
    given = MixInput(workload, inherited_by(workload, record))
    grown = given.blocks(cluster, progress, stop, manifest)
    if not was_mixed or grown.fingerprint != record.blocks:
        record.input = grown.fingerprint
    return grown


def _own_blocks(
    run: Location, record: RunRecord, workload: Workload, cluster: Cluster, progress: Progress
) -> Manifest:
    """The blocks that the run began with, whatever has become of the input."""
    directory, given = blocks_root(workload) / record.blocks, input_if_any(workload, record)
    differs = input_differs(run, record, given) if given else None
    if given and differs is False:
        record.input = given.fingerprint or ""
    if (directory / MANIFEST).exists():
        if differs:
            log.warning("The input has changed. The run keeps to the blocks that it began with.")
        elif given and differs is None:
            log.warning("The run keeps to the blocks that it began with: the input is not read.")
        return Manifest.read(directory)
    if given and not differs:
        made = given.blocks(cluster, progress)
        if made.fingerprint == record.blocks:
            return made
        if record.first_release and given.fingerprint and _is_alike(record.dataset, made.dataset):
            log.warning(
                "The run's blocks were gone. It goes on with those that this release makes."
            )
            return made
    raise InputError(
        f"The run's blocks in {directory} are gone, and the input no longer gives them. "
        "Put back either one, or choose another run.name."
    )


def input_if_any(workload: Workload, record: RunRecord) -> Input | MixInput | None:
    try:
        given = input_of(workload, inherited_by(workload, record))
        _ = given.fingerprint  # A mixture looks at its files only now.
        return given
    except (InputError, StorageError) as error:
        log.warning("The input is gone, so the run keeps to its own blocks. (%s)", error)
        return None


def _is_alike(one: Dataset, other: Dataset) -> bool:
    first, second = (digest(d.rows, d.shapes, d.dtypes, d.metadata) for d in (one, other))
    return first == second
