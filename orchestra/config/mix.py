"""`mix`: a run's sources, and their weights from step to step."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from orchestra.config.fields import leaves
from orchestra.config.schema import Config
from orchestra.errors import ConfigError

WEIGHT, SIZE = "weight", "size"
NEVER = 2**62
"""The first step of a source that has no weight at any."""
_HEAVIEST = 1e100

Mix = dict[str, dict[str, Any]]
"""Each source's `path`, `weight` and other `data.*` keys, by its name."""
History = dict[int, float | None]
"""A weight, by the step from which it holds. None stands for the source's size."""


def history(weight: Any) -> History:
    """From 0, in order, and with no entry that changes nothing."""
    given = weight if isinstance(weight, Mapping) else {0: weight}
    found: History = {0: 0}
    for step, value in sorted({int(step): value for step, value in given.items()}.items()):
        value = None if value == SIZE else value
        if value != found[max(found)]:
            found[step if step > 1 else 0] = value
    return found


def weight_at(weights: History, step: int) -> float | None:
    return weights[max(start for start in weights if start <= step)]


def first_step(source: Mapping[str, Any]) -> int:
    starts = (step for step, value in history(source.get(WEIGHT)).items() if value != 0)
    return max(1, min(starts, default=NEVER))


def in_order(mix: Mix) -> list[str]:
    """A source that joins comes after all that have been trained on, which keep their numbers."""
    return sorted(mix, key=lambda name: (first_step(mix[name]), name))


def data_keys(source: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in source.items() if key != WEIGHT}


def own_keys(config: Config) -> set[str]:
    """Those of `data.*` that a source may set for itself."""
    return {key for key, rule, _ in leaves(config.data) if key != "length" and not rule.fixed}


def alone(config: Config, name: str) -> Config:
    """The config of a run on that source only."""
    assert config.mix
    own = copy.copy(config)
    own.mix = None
    own = copy.deepcopy(own)
    try:
        own.data = dataclasses.replace(own.data, **data_keys(config.mix[name]))
    except ConfigError as error:
        raise ConfigError(f"mix.{name}: {error}") from None
    return own


def input_paths(config: Config) -> dict[str, Any]:
    """Each setting that names input, by its key."""
    places = {"data": vars(config.data)} | {f"mix.{n}": s for n, s in (config.mix or {}).items()}
    return {
        f"{place}.{key}": values[key]
        for place, values in places.items()
        for key in ("path", "valid_path")
        if values.get(key)
    }


def stored_mix(settings: Mapping[str, Any], wanted: Mix | None) -> Mix | None:
    """That of a run. One on a plain `data.path` is the source of `wanted` that has this path."""
    if stored := settings.get("mix"):
        return {name: _with_weight(one, history(one.get(WEIGHT))) for name, one in stored.items()}
    for name, source in sorted((wanted or {}).items()):
        if source["path"] == settings.get("data.path"):
            keys = {key: settings.get(f"data.{key}") for key in data_keys(source)}
            # Alone, it had all rows at any weight. Its own keeps the history short.
            weight = weight_at(history(source[WEIGHT]), 1)
            return {name: keys | {WEIGHT: weight or None}}
    return None


def continued(earlier: Mix, wanted: Mix, step: int) -> Mix:
    """The earlier weights up to `step`, and then those wanted. A source that is left out gets 0."""
    joined = {}
    for name in dict.fromkeys([*earlier, *wanted]):
        before, after = (
            history(mix[name].get(WEIGHT) if name in mix else 0) for mix in (earlier, wanted)
        )
        weights = {start: value for start, value in before.items() if start <= step}
        weights[step + 1] = weight_at(after, step + 1)
        weights |= {start: value for start, value in after.items() if start > step + 1}
        joined[name] = _with_weight(wanted.get(name) or earlier[name], history(weights))
    return joined


def checked_weight(key: str, weight: Any) -> Any:
    """As it is stored: one number where it never changes."""
    for step, value in weight.items() if isinstance(weight, Mapping) else [(0, weight)]:
        step = int(step) if isinstance(step, float) and step.is_integer() else step
        if not (str(step).isascii() and str(step).isdigit() and int(step) < NEVER):
            raise ConfigError(
                f"{key} has {step!r:.80} in place of a step. Write a weight for each step from "
                "which it holds, such as {0: 1, 20000: 4}."
            )
        is_number = type(value) in (int, float) and 0 <= value < _HEAVIEST
        if value is None and isinstance(weight, Mapping):
            raise ConfigError(
                f"{key} gives step {step} no weight. Give it a number or `{SIZE}`, and write steps "
                "without commas, such as {0: 1, 20000: 4}."
            )
        if not is_number and value not in (None, SIZE):
            raise ConfigError(
                f"{key}={weight!s:.200} is not allowed: a weight must be a number, 0 or more."
            )
    return _with_weight({}, history(weight))[WEIGHT]


def require_sound(config: Config) -> None:
    assert config.mix
    if config.data.valid_path:
        raise ConfigError(
            "data.valid_path does not say whose held-out input it is. Set mix.NAME.valid_path."
        )
    allowed = own_keys(config)
    active: dict[int, int] = {0: 0}
    for name, source in config.mix.items():
        if not source.get("path"):
            raise ConfigError(f"mix.{name} has no path. Set mix.{name}.path, or correct the name.")
        for key in data_keys(source):
            if key not in allowed:
                raise ConfigError(
                    f"mix.{name}.{key} is not allowed: all sources share it. Set data.{key}."
                )
        if source.keys() - {"path", WEIGHT}:
            alone(config, name)
        was_active = False
        for step, value in history(source[WEIGHT]).items():
            active[step] = active.get(step, 0) + (value != 0) - was_active
            was_active = value != 0
    count = 0
    for step in sorted(active):
        if not (count := count + active[step]):
            when = f" from step {step:,}" if step else " at the start" * (len(active) > 1)
            raise ConfigError(f"Every weight in mix is 0{when}. Give a source a weight above 0.")


def _with_weight(source: Mapping[str, Any], weights: History) -> dict[str, Any]:
    written = {step: SIZE if value is None else value for step, value in weights.items()}
    return {**source, WEIGHT: written if len(weights) > 1 else weights[0]}
