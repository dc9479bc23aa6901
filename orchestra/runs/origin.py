"""`run.init_from`: the run, export or release whose weights, settings and metadata are taken."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestra.config.fields import leaves
from orchestra.config.merge import flat_settings
from orchestra.config.mix import continued, data_keys, stored_mix
from orchestra.config.schema import Config, OptimSettings
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, OrchestraError
from orchestra.runs.hub import find_model
from orchestra.runs.record import RECORD, RunRecord, begun_record
from orchestra.runs.saved import find_weights, is_release, read_record
from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint

log = logging.getLogger(__name__)
_ORDER_KEYS = ("run.seed", "train.batch_size", "train.group_by_length")
_SCHEDULE_KEYS = ("optim.schedule", "optim.warmup", "optim.decay_share")


@dataclass(frozen=True)
class Inherited:
    """Metadata that a source uses in place of its own, if it is of the kind that made it."""

    source: str
    metadata: Mapping[str, Any]

    @classmethod
    def from_run(cls, record: RunRecord) -> "Inherited":
        return cls(record.source, record.dataset.metadata)

    def suits(self, source: object) -> bool:
        """By the class's own name: a script's is in `__main__`, or in a module when imported."""
        kinds = [kind.__qualname__ for kind in type(source).__mro__]
        is_alike = self.source.rpartition(":")[2] in kinds or not self.source  # A release has none.
        return bool(self.metadata) and is_alike


def inherited_by(workload: Workload, own: RunRecord | None = None) -> Inherited | None:
    """A run that has begun has its own copy, so the earlier one may be gone."""
    if (origin := workload.config.run.init_from) is None:
        return None
    if own:
        return Inherited.from_run(own) if own.inherits_metadata else None
    record = read_record(directory := find_model(origin).directory, workload)
    if record.is_tuned and not is_release(directory):
        raise ConfigError(
            f"{origin} is fine-tuned, so pretraining cannot go on from it. Give run.init_from the "
            "model that it was tuned from, or give it to `orchestra finetune`."
        )
    return Inherited.from_run(record) if record.source or record.dataset.metadata else None


def earlier_record(config: Config, reader: Workload) -> RunRecord:
    own = Location.of(str(config.run.storage)) / str(config.run.name)
    return begun_record(own) or read_record(find_model(str(config.run.init_from)).directory, reader)


def inherited_settings(config: Config, record: RunRecord) -> dict[str, Any]:
    """Not the earlier input's files, which may be gone: the metadata holds what they gave."""
    earlier = record.settings
    settings = {
        key: earlier[key]
        for key, rule, _ in leaves(config)
        if key in earlier and (key.startswith("model.") or (rule.fixed and not rule.per_input))
    }
    if config.run.init_optimizer and record.steps:
        settings |= {k: v for k, v in earlier.items() if k.startswith("optim.") or k in _ORDER_KEYS}
        # The warm-up stays as long as it was, and the decay ends with the new run.
        warmup = OptimSettings(warmup=settings.get("optim.warmup", 0)).warmup_steps(
            record.decay_steps
        )
        settings |= {"optim.warmup": warmup, "optim.decay_steps": None}
    return settings


def require_fixed_settings(config: Config, record: RunRecord) -> None:
    """The earlier metadata would overrule a change in silence. The length is not part of it."""
    values, earlier = flat_settings(config), record.settings
    for key, rule, _ in leaves(config):
        # An export does not tell the paths of its run.
        is_shared = key in earlier or (rule.path and record.workload == config.workload)
        is_unset = rule.per_input and values[key] is None
        if not rule.fixed or not is_shared or is_unset or key == "data.length":
            continue
        if values[key] != (trained := earlier.get(key)):
            kept = "keeps its own" if trained is None else f"was trained with {key}={trained}"
            raise ConfigError(f"{key} cannot change: {config.run.init_from} {kept}. Leave it out.")


def starting_revision(config: Config) -> str:
    """Of the model that a run starts from, if that is on the hub."""
    path = config.run.init_from or getattr(config.finetune, "model", None)
    return find_model(path).revision if path else ""


def initial_weights(config: Config, step: int = 0) -> tuple[Checkpoint, int | None] | None:
    """With their step, if it is known. A run that counts on from a `step` needs that very one."""
    if (origin := config.run.init_from) is None:
        return None
    directory = find_model(origin).directory
    if config.run.init_optimizer:
        _require_optimizer(config, directory)
    weights, found = find_weights(directory, step or config.run.init_checkpoint)
    return Checkpoint(weights), found


def counted_from(config: Config) -> int:
    """The step after which a new run begins. Refuses weights that are not there."""
    initial = initial_weights(config)
    return (initial[1] or 0) if initial and config.run.init_optimizer else 0


def begin_stage(config: Config) -> dict[str, Any]:
    """Say which weights a new run starts from. Gives the fields of its record that follow."""
    if (initial := initial_weights(config)) is None:
        return {}
    origin, step = config.run.init_from, initial[1]
    weights = f"{origin}" + (f", step {step:,}" if step is not None else "")
    if not (config.run.init_optimizer and step):
        log.info("Starting from the weights of %s, with a fresh optimiser.", weights)
        return {"origin_step": step}
    log.info("Starting from the weights and the optimiser of %s.", weights)
    earlier = RunRecord.read(find_model(str(origin)).directory)
    if changed := _take_place_in_data(config, earlier.settings, step):
        log.warning(
            "With another %s, the place in the data is not the earlier run's, and rows are counted "
            "as if this run had made all steps.",
            changed,
        )
    keys = earlier.settings.keys() & _SCHEDULE_KEYS
    optim = OptimSettings(**{key.removeprefix("optim."): earlier.settings[key] for key in keys})
    held = optim.held_steps(earlier.decay_steps, earlier.decay_from)
    had_full_rate = optim.schedule == "constant" or step <= held
    return {"origin_step": step, "first_step": step, "decay_from": step * had_full_rate}


def _take_place_in_data(config: Config, earlier: Mapping[str, Any], step: int) -> str | None:
    """A mixture gets the earlier weights up to `step`. Gives a setting that stands in the way."""
    now = flat_settings(config)
    if changed := [key for key in _ORDER_KEYS if earlier.get(key, now[key]) != now[key]]:
        return changed[0]
    if not config.mix:
        return None if earlier.get("data.path") == now["data.path"] else "data.path"
    before = stored_mix(earlier, config.mix) or {}
    shared = before.keys() & config.mix.keys()
    if not shared or any(data_keys(config.mix[n]) != data_keys(before[n]) for n in shared):
        return "mix"
    config.mix = continued(before, config.mix, step)
    return None


def origin_has_moved(config: Config, record: RunRecord) -> bool:
    """Whether `run.init_from` would now give other weights. One that is gone would give none."""
    if record.origin_step is not None and not record.started_from:
        with suppress(OrchestraError):
            return (initial_weights(config) or (None, record.origin_step))[1] != record.origin_step
    return False


def _require_optimizer(config: Config, directory: Location) -> None:
    if not (directory / RECORD).exists():
        raise ConfigError(
            f"{config.run.init_from} has weights but no optimiser. Give run.init_from a run's "
            "directory, or leave out run.init_optimizer."
        )
    if (name := RunRecord.read(directory).settings.get("optim.name")) != config.optim.name:
        raise ConfigError(
            f"{config.run.init_from} was trained with optim.name={name}. Set that, or leave out "
            "run.init_optimizer."
        )
