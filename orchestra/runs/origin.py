"""`run.init_from`: the run, export or release whose weights, settings and metadata are taken."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orchestra.config.fields import leaves
from orchestra.config.merge import flat_settings
from orchestra.config.schema import Config
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError
from orchestra.runs.hub import find_model
from orchestra.runs.record import RunRecord, begun_record
from orchestra.runs.saved import find_weights, is_release, read_record
from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint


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
    return {
        key: earlier[key]
        for key, rule, _ in leaves(config)
        if key in earlier and (key.startswith("model.") or (rule.fixed and not rule.per_input))
    }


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


def initial_weights(config: Config) -> Checkpoint | None:
    if config.run.init_from is None:
        return None
    return Checkpoint(find_weights(find_model(config.run.init_from).directory, "last")[0])
