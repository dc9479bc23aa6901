"""The settings with which a saved model meets new data, on today's cluster."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from orchestra.blocks.fingerprint import digest
from orchestra.cluster.dataset_source import DatasetSource
from orchestra.config.fields import leaves
from orchestra.config.merge import flat_settings, merge
from orchestra.config.recipes import Layer
from orchestra.config.schema import AUTO
from orchestra.contract.inputs import find_files
from orchestra.contract.registry import is_users, settings_groups
from orchestra.contract.source import Source
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError
from orchestra.inference.load import Saved
from orchestra.runs.record import RECORD, is_shorter_run
from orchestra.runs.settings import Overrides
from orchestra.storage import Location, cache

# Someone else's run must not choose the cluster that we join, or where we write.
_NOT_TAKEN = ("cluster.", "log.", "run.storage", "run.time_limit", "run.init_from", "train.compile")
_OPEN_GROUPS = ("data.", "objective.", "cluster.")
_OPEN_KEYS = (
    "run.storage",
    "run.seed",
    "run.time_limit",
    "eval.max_rows",
    "train.batch_size",
    "train.micro_batch_size",
    "train.precision",
    "finetune.labels",
    "finetune.column",
)
_SPLIT_KEYS = ("data.path", "data.valid_path", "data.valid_fraction", "eval.max_rows")
ANY_BATCH = 1 << 30
"""Workers do not share a batch here, so its size must not limit their number."""


def as_layer(settings: Overrides) -> Layer:
    """With dotted keys only."""
    layer = settings if isinstance(settings, Layer) else Layer(dict(settings or {}))
    values: dict[str, Any] = {}
    for key, value in layer.values.items():
        nested = isinstance(value, dict) and "." not in key
        values |= {f"{key}.{name}": v for name, v in value.items()} if nested else {key: value}
    return replace(layer, values=values)


def reconfigure(saved: Saved, layers: Sequence[Layer], new_input: bool) -> int:
    """Lay `layers` over the run's settings. Gives the rows that a worker takes at once.

    For a `new_input`, what the run's settings say of the old one and its split is dropped.
    """
    workload = saved.workload
    before = flat_settings(workload.config)
    rules = {key: rule for key, rule, _ in leaves(workload.config)}
    dropped = {*_SPLIT_KEYS, *(key for key, rule in rules.items() if rule.per_input)}
    kept = {
        key: value
        for key, value in before.items()
        if not key.startswith(_NOT_TAKEN) and not (new_input and key in dropped)
    }
    kept |= {"run.storage": storage_beside(saved.place.directory), "train.precision": "fp32"}
    kept |= {"data.valid_fraction": 0.0} if new_input else {}
    given = {key for layer in layers for key in layer.values}
    refuse_mix(given)
    if "train.batch_size" in given:
        kept["train.micro_batch_size"] = AUTO
    elif size := saved.record.rows_at_once:
        kept["train.micro_batch_size"] = size

    def merged(last: dict[str, Any]) -> Any:
        all_layers = [Layer(kept), *layers, Layer(last)]
        return merge(workload.config.workload, settings_groups(workload), all_layers)

    config = merged({"train.batch_size": ANY_BATCH})
    config.train = merged({"cluster.workers": None, "cluster.min_workers": None}).train
    after = flat_settings(config)
    for key in sorted(given & after.keys()):
        if after[key] != before[key]:
            _require_open(key, before[key], rules[key].fixed)
    cache.configure(config.cluster)
    workload.config, train = config, config.train
    return int(train.batch_size if train.micro_batch_size == AUTO else train.micro_batch_size)


def refuse_mix(keys: Iterable[str]) -> None:
    if any(key.partition(".")[0] == "mix" for key in keys):
        raise ConfigError("mix applies only to pretraining. Give several inputs as [a,b].")


def with_batch_size(workload: Workload, rows: int) -> Workload:
    twin = copy.copy(workload)
    twin.config = copy.deepcopy(workload.config)
    twin.config.train.batch_size = rows
    return twin


def require_input_is_read(saved: Saved, make: Callable[[Workload], object]) -> None:
    """A workload that finds its own data would give that data's results in the new one's name."""
    workload = saved.workload
    path = workload.config.data.path
    if not is_users(workload) or not path or saved.record.settings.get("data.path"):
        return
    without = with_batch_size(workload, workload.config.train.batch_size)
    object.__setattr__(without.config.data, "path", None)
    try:
        usual = make(without)
        if not isinstance(usual, Source) or isinstance(usual, DatasetSource):
            return
        if _outline(usual) != _outline(make(workload)):
            return
    except Exception:  # It needs the path, or cannot use this one and will say so.
        return
    own = {os.path.realpath(file.uri) for file in usual.files()}
    if own.isdisjoint(os.path.realpath(file.uri) for file in find_files(path)):
        raise ConfigError(
            f"{type(workload).__name__}.source does not use data.path, so {path} would not be "
            "read. Make it read self.config.data.path."
        )


def _outline(source: Any) -> str:
    identity = source.identity()
    files = [file.uri for file in source.files()]
    return digest(files, vars(source) if identity is None else identity)


def storage_beside(directory: Location) -> str | None:
    """The run's own storage is known to reach every node. If it is not ours, the default serves."""
    if is_shorter_run(directory) and (directory.parent / RECORD).exists():
        directory = directory.parent
    blocks = directory.parent / "blocks"
    usable = blocks.exists() and (blocks.is_remote or os.access(blocks.uri, os.W_OK))
    return directory.parent.uri if usable else None


def _require_open(key: str, trained: object, fixed: bool) -> None:
    if key.startswith("model.") or fixed:
        raise ConfigError(
            f"{key} cannot change: the model was trained with {key}={trained}. Leave it out."
        )
    if not (key.startswith(_OPEN_GROUPS) or key in _OPEN_KEYS):
        raise ConfigError(
            f"{key} applies only to training. Leave it out; here you can set data.*, "
            f"objective.*, cluster.*, {', '.join(_OPEN_KEYS[:-2])}."
        )
