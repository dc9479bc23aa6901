"""Which settings make a run the run it is: its default name, and what a resume may change."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from orchestra.config.fields import default_of
from orchestra.config.merge import flat_settings
from orchestra.config.mix import data_keys, stored_mix
from orchestra.config.recipes import PACKAGE
from orchestra.config.schema import CORE_GROUPS, Config

_FREE_GROUPS = ("cluster.", "log.", "eval.", "checkpoint.")
_FREE_KEYS = {
    "run.storage",
    "run.name",
    "run.time_limit",
    "train.micro_batch_size",
    "train.precision",
    "train.compile",
    "train.deterministic",
}
_LENGTH_KEYS = {"train.steps", "train.epochs"}
# Ray unpacks each submission's working directory under a new name.
_JOB_DIRECTORY = re.compile(r"^.*/working_dir_files/[^/]+(/|$)")


def within_upload(path: object) -> str | None:
    """What remains of a path inside a Ray job's uploaded working directory; else None."""
    found = _JOB_DIRECTORY.match(path) if isinstance(path, str) else None
    return found.string[found.end() :] if found else None


def default_name(
    recipe: str, config: Config, arguments: str = "", defaults: Mapping[str, Any] | None = None
) -> str:
    """`arguments` stands for what a workload was given other than by its settings.

    Orchestra's own keys count only where they differ from their defaults, so that a run keeps its
    name under a later release that has more of them.
    """
    defaults = own_defaults(config) if defaults is None else defaults
    chosen = {k: v for k, v in flat_settings(config).items() if (k, v) not in defaults.items()}
    shaping = json.dumps(_shaping(chosen), sort_keys=True) + arguments
    return f"{recipe}-{hashlib.sha256(shaping.encode()).hexdigest()[:8]}"


def forbidden_changes(stored: Mapping[str, Any], config: Config) -> list[str]:
    """The differences that a resume refuses, a line each. The length is judged apart."""
    # A key of the core that a run lacks is younger than it, and was at its default.
    core = {k: v for k, v in own_defaults(config).items() if k.partition(".")[0] in CORE_GROUPS}
    before = _shaping(core | dict(stored))
    after = _shaping(json.loads(json.dumps(flat_settings(config))))
    if after["optim.decay_steps"] is None:
        del after["optim.decay_steps"]
    del after["mix"]
    if config.mix and (earlier := stored_mix(stored, config.mix)):
        before.pop("data.path", None)
        for name in earlier.keys() & config.mix.keys():
            then, now = data_keys(earlier[name]), data_keys(config.mix[name])
            for key in then | now:
                for values, own in ((before, then), (after, now)):
                    values[f"mix.{name}.{key}"] = _portable(own.get(key, values.get(f"data.{key}")))
        if not stored.get("mix"):  # What was set for its one input may have moved to that source.
            (name,) = earlier
            for key in data_keys(config.mix[name]):
                before.pop(f"data.{key}", None)
    return [
        f"{key}: {json.dumps(before[key])} -> {json.dumps(value)}"
        for key, value in after.items()
        if key in before and key not in _LENGTH_KEYS and before[key] != value
    ]


def own_defaults(config: Config) -> dict[str, Any]:
    is_built_in = ":" not in config.workload
    groups = [*CORE_GROUPS, "finetune", *(("data", "model", "objective") if is_built_in else ())]
    return {"mix": None} | {
        f"{group}.{field.name}": default_of(field)
        for group in groups
        for field in dataclasses.fields(getattr(config, group))
    }


def _shaping(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _portable(value)
        for key, value in settings.items()
        if key not in _FREE_KEYS and not key.startswith(_FREE_GROUPS)
    }


def _portable(value: Any) -> Any:
    """Drop the part of a path that only says where the checkout lies."""
    if isinstance(value, list):
        return [_portable(item) for item in value]
    if isinstance(value, dict):
        return {key: _portable(item) for key, item in value.items()}
    if isinstance(value, str):
        return _JOB_DIRECTORY.sub("", value).removeprefix(f"{PACKAGE.parent}{os.sep}")
    return value
