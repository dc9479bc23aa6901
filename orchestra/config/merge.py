"""From defaults, recipes and overrides to one checked Config, and back to text."""

import dataclasses
import typing
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from orchestra.config.fields import Rule, leaves, rule_of
from orchestra.config.mix import require_sound
from orchestra.config.mix_layers import MIX, GivenMix
from orchestra.config.recipes import Layer
from orchestra.config.references import require_bounded, require_quick_to_parse
from orchestra.config.schema import CORE_GROUPS, Config
from orchestra.config.values import (
    Schema,
    absolute,
    each_text,
    escaped,
    plain,
    resolved,
    unknown_key,
    update,
    value_in,
)
from orchestra.config.yaml_text import dump_yaml
from orchestra.errors import ConfigError

_CLEARS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}


def command_line_layer(arguments: Sequence[str]) -> Layer:
    values = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not key:
            raise ConfigError(
                f"'{argument}' is not a setting. Write key=value, such as data.path={argument}; "
                "quote a glob, and write several paths as data.path=[a,b]."
            )
        values[key] = value
    return Layer(values, typed=False)


def named_workload(layers: Sequence[Layer]) -> str | None:
    names = [layer.values["workload"] for layer in layers if layer.values.get("workload")]
    return str(names[-1]) if names else None


def merge(workload: str, own_groups: Mapping[str, type], layers: Sequence[Layer]) -> Config:
    """Apply the layers over the defaults of the core's groups and the workload's."""
    groups, schema, key = {**CORE_GROUPS, **own_groups}, schema_of(own_groups), ""
    del schema[MIX]
    given_mix = GivenMix(schema)
    try:
        tree = OmegaConf.create({name: OmegaConf.structured(kind) for name, kind in groups.items()})
        for key in schema:  # A frozen dataclass is made only once its values are known.
            OmegaConf.set_readonly(OmegaConf.select(tree, key.rpartition(".")[0]), False)
        origins: dict[str, str] = {}
        for layer in layers:
            origins |= _apply(tree, given_mix.take_from(layer), schema)
        written: Any = OmegaConf.to_container(tree, resolve=False)
        require_bounded(dict(_dotted(written, "", schema)) | given_mix.written(), origins)
        for key, (_, rule) in schema.items():
            rule.enforce(origins.get(key, "") + key, resolved(tree, key))
        settings: dict[str, Any] = {name: OmegaConf.to_object(tree[name]) for name in groups}
        mix = given_mix.resolved(tree, groups["data"])
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} has no default. Give it a value.") from None
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key or key}: {str(error).splitlines()[0]}") from None
    config = Config(workload=workload, mix=mix, **settings)
    for key, rule, value in leaves(config):
        if rule.path and value is not None:
            *parents, name = key.split(".")
            object.__setattr__(reduce(getattr, parents, config), name, absolute(value))
    _require_origin(config)
    if config.mix:
        require_sound(config)
    return config


def schema_of(own_groups: Mapping[str, type]) -> Schema:
    """The type and rule of each setting, the core's and the workload's, by its dotted key."""
    groups = {**CORE_GROUPS, **own_groups}
    schema = {key: leaf for name, kind in groups.items() for key, leaf in _declared(name, kind)}
    return schema | {MIX: (Any, Rule())}


def _declared(prefix: str, kind: type) -> Iterator[tuple[str, tuple[Any, Rule]]]:
    hints = typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):
        hint = hints[field.name]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield from _declared(f"{prefix}.{field.name}", hint)
        else:
            yield f"{prefix}.{field.name}", (hint, rule_of(field))


def flat_settings(config: Config) -> dict[str, Any]:
    """Every setting by its dotted key, as plain JSON values."""
    return {key: plain(value) for key, _, value in leaves(config)}


def to_yaml(config: Config) -> str:
    """A recipe that gives this config again."""
    tree: dict[str, Any] = {}
    for key, value in flat_settings(config).items():
        *parents, name = key.split(".")
        reduce(lambda node, part: node.setdefault(part, {}), parents, tree)[name] = value
    return dump_yaml(each_text(escaped, tree))


def _apply(tree: DictConfig, layer: Layer, schema: Schema) -> dict[str, str]:
    """Gives, for each key that the layer sets, the words that name it in a message."""
    where = f"{layer.origin}: " if layer.origin else ""
    values: dict[str, Any] = {}
    for key, given in _dotted(layer.values, "", schema):
        if key not in schema and key != "workload":
            raise ConfigError(where + unknown_key(key, schema))
        if key in values and layer.origin:
            raise ConfigError(f"{where}{key} is set twice. Keep one.")
        values[key] = given
    values.pop("workload", None)
    if layer.interpolate or layer.foreign:
        require_quick_to_parse(values, where)
    for key, given in values.items():
        value = value_in(given, layer, *schema[key])
        update(tree, key, value, schema[key][0], f"{where}{key}={given!s:.200}")
        if key in _CLEARS and value is not None:
            if values.get(_CLEARS[key]) not in (None, "null"):
                raise ConfigError(f"{where}Set train.steps or train.epochs, not both.")
            OmegaConf.update(tree, _CLEARS[key], None)
    return dict.fromkeys(values, where)


def _require_origin(config: Config) -> None:
    run = config.run
    if not run.init_from and (run.init_optimizer or run.init_checkpoint != "last"):
        key = "init_optimizer" if run.init_optimizer else "init_checkpoint"
        raise ConfigError(f"run.{key} needs a run to start from. Set run.init_from.")


def _dotted(values: Mapping[Any, Any], prefix: str, schema: Schema) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key not in schema and isinstance(value, Mapping):
            yield from _dotted(value, f"{key}.", schema)
        elif value is not None or not any(known.startswith(f"{key}.") for known in schema):
            yield key, value
