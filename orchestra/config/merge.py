"""From defaults, recipes and overrides to one checked Config, and back to text."""

import dataclasses
import difflib
import enum
import os
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from orchestra.config.fields import Rule, leaves, rule_of
from orchestra.config.recipes import Layer
from orchestra.config.references import require_bounded, require_quick_to_parse
from orchestra.config.schema import CORE_GROUPS, Config
from orchestra.config.yaml_text import Written, dump_yaml, parse_yaml
from orchestra.errors import ConfigError
from orchestra.storage.location import require_sound_address

SAMPLE_PREFIX = "sample:"
_CLEARS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}
_MISSING = re.compile(r"\\*\?\?\?")
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}

Schema = dict[str, tuple[Any, Rule]]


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
    try:
        tree = OmegaConf.create({name: OmegaConf.structured(kind) for name, kind in groups.items()})
        for key in schema:  # A frozen dataclass is made only once its values are known.
            OmegaConf.set_readonly(OmegaConf.select(tree, key.rpartition(".")[0]), False)
        origins: dict[str, str] = {}
        for layer in layers:
            origins |= _apply(tree, layer, schema)
        written: Any = OmegaConf.to_container(tree, resolve=False)
        require_bounded(dict(_dotted(written, "", schema)), origins)
        for key, (_, rule) in schema.items():
            value = OmegaConf.select(tree, key)
            value = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
            rule.enforce(origins.get(key, "") + key, value)
        settings: dict[str, Any] = {name: OmegaConf.to_object(tree[name]) for name in groups}
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} has no default. Give it a value.") from None
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key or key}: {str(error).splitlines()[0]}") from None
    config = Config(workload=workload, **settings)
    for key, rule, value in leaves(config):
        if rule.path and value is not None:
            *parents, name = key.split(".")
            object.__setattr__(reduce(getattr, parents, config), name, _absolute(value))
    return config


def schema_of(own_groups: Mapping[str, type]) -> Schema:
    """The type and rule of each setting, the core's and the workload's, by its dotted key."""
    groups = {**CORE_GROUPS, **own_groups}
    return {key: leaf for name, kind in groups.items() for key, leaf in _declared(name, kind)}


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
    return {key: _plain(value) for key, _, value in leaves(config)}


def to_yaml(config: Config) -> str:
    """A recipe that gives this config again."""
    tree: dict[str, Any] = {}
    for key, value in flat_settings(config).items():
        *parents, name = key.split(".")
        reduce(lambda node, part: node.setdefault(part, {}), parents, tree)[name] = value
    return dump_yaml(_each_text(_escaped, tree))


def _apply(tree: DictConfig, layer: Layer, schema: Schema) -> dict[str, str]:
    """Gives, for each key that the layer sets, the words that name it in a message."""
    where = f"{layer.origin}: " if layer.origin else ""
    values: dict[str, Any] = {}
    for key, given in _dotted(layer.values, "", schema):
        if key not in schema and key != "workload":
            raise ConfigError(where + _unknown(key, schema))
        if key in values and layer.origin:
            raise ConfigError(f"{where}{key} is set twice. Keep one.")
        values[key] = given
    values.pop("workload", None)
    if layer.interpolate or layer.foreign:
        require_quick_to_parse(values, where)
    for key, given in values.items():
        hint, rule = schema[key]
        value = _fitted(given if layer.typed else _parse(given, hint, rule), hint, rule)
        if not layer.interpolate:
            value = _each_text(_escaped, _each_text(_unescaped, value) if layer.foreign else value)
        try:
            OmegaConf.update(tree, key, value, merge=False)
        except (OmegaConfBaseException, OverflowError, RecursionError) as error:
            kind = _KINDS.get(_bare(hint))
            reason = f"it must be {kind}" if kind else str(error).splitlines()[0]
            raise ConfigError(f"{where}{key}={given!s:.200} is not allowed: {reason}.") from None
        if key in _CLEARS and value is not None:
            if values.get(_CLEARS[key]) not in (None, "null"):
                raise ConfigError(f"{where}Set train.steps or train.epochs, not both.")
            OmegaConf.update(tree, _CLEARS[key], None)
    return dict.fromkeys(values, where)


def _fitted(given: Any, hint: Any, rule: Rule) -> Any:
    """Take `1e4` for a whole number, `1.10` for a name, and one item for a list."""
    hint = _bare(hint)
    value = _plain(given, as_written=rule.path or hint in (str, list[str]))
    if hint is int and isinstance(value, float) and value.is_integer():
        return int(value)
    is_single = isinstance(value, str | int | float) and "${" not in str(value)
    return [value] if typing.get_origin(hint) is list and is_single else value


def _dotted(values: Mapping[Any, Any], prefix: str, schema: Schema) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key not in schema and isinstance(value, Mapping):
            yield from _dotted(value, f"{key}.", schema)
        elif value is not None or not any(known.startswith(f"{key}.") for known in schema):
            yield key, value


def _unknown(key: str, schema: Schema) -> str:
    if members := [known for known in schema if known.startswith(f"{key}.")]:
        return (
            f"'{key}' is a group of settings, such as '{members[0]}', and takes no value. "
            "In YAML, write each beneath it as 'key: value'."
        )
    if key.startswith("finetune.") and "finetune.task" not in schema:
        return f"{key!r:.200} is a setting of `orchestra finetune`. Run that command instead."
    lower = key.lower()[:200]
    same_name = [known for known in schema if known.split(".")[-1] == lower.split(".")[-1]]
    near = difflib.get_close_matches(lower, same_name or [*schema, "workload"], n=1, cutoff=0)
    return f"There is no setting {key!r:.200}. The nearest is '{near[0]}'."


def _bare(hint: Any) -> Any:
    """The type without its `| None`."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        kinds = [kind for kind in typing.get_args(hint) if kind is not type(None)]
        return kinds[0] if len(kinds) == 1 else hint
    return hint


def _parse(text: str, hint: Any, rule: Rule) -> Any:
    """A command-line value, read as its setting's type requires."""
    if text == "null":
        return None
    if _bare(hint) is str or (rule.path and (not text.startswith("[") or os.path.exists(text))):
        return text
    try:
        value = parse_yaml(text)
    except yaml.YAMLError:
        return text
    if rule.path and not isinstance(value, list):
        return text
    return text if isinstance(value, str) else value


def _plain(value: Any, as_written: bool = False) -> Any:
    if isinstance(value, Written):
        return value.text if as_written else typing.cast(float, value).real
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, as_written) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _escaped(text: str) -> str:
    """So that OmegaConf takes none of it for an interpolation, or for its mark of no value."""
    if _MISSING.fullmatch(text):
        return f"\\{text}"
    return _OPENING.sub(lambda match: match[1] * 2 + "\\${", text)


def _unescaped(text: str) -> str:
    if _MISSING.fullmatch(text):
        return text.removeprefix("\\")
    return _OPENING.sub(lambda match: match[1][: len(match[1]) // 2] + "${", text)


def _absolute(path: Any) -> Any:
    if isinstance(path, list):
        return [_absolute(item) for item in path]
    require_sound_address(path)
    if "://" in path or path.startswith(SAMPLE_PREFIX):
        return path
    return os.path.abspath(os.path.expanduser(path))
