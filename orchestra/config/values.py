"""One setting's value: from what a layer gives to what OmegaConf takes, and back."""

import dataclasses
import difflib
import enum
import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestra.config.fields import Rule
from orchestra.config.recipes import Layer
from orchestra.config.yaml_text import Written, parse_yaml
from orchestra.errors import ConfigError
from orchestra.storage.location import require_sound_address

SAMPLE_PREFIX = "sample:"
_MISSING = re.compile(r"\\*\?\?\?")
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}

Schema = dict[str, tuple[Any, Rule]]


def value_in(given: Any, layer: Layer, hint: Any, rule: Rule) -> Any:
    value = _fitted(given if layer.typed else _parse(given, hint, rule), hint, rule)
    if layer.interpolate:
        return value
    return each_text(escaped, each_text(_unescaped, value) if layer.foreign else value)


def update(tree: DictConfig, key: str, value: Any, hint: Any, label: str) -> None:
    try:
        OmegaConf.update(tree, key, value, merge=False)
    except (OmegaConfBaseException, OverflowError, RecursionError) as error:
        kind = _KINDS.get(_bare(hint))
        reason = f"it must be {kind}" if kind else str(error).splitlines()[0]
        raise ConfigError(f"{label} is not allowed: {reason}.") from None


def absolute(path: Any) -> Any:
    if isinstance(path, list):
        return [absolute(item) for item in path]
    require_sound_address(path)
    if "://" in path or path.startswith(SAMPLE_PREFIX):
        return path
    return os.path.abspath(os.path.expanduser(path))


def plain(value: Any, as_written: bool = False) -> Any:
    if isinstance(value, Written):
        return value.text if as_written else typing.cast(float, value).real
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(dataclasses.asdict(value))
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, as_written) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: each_text(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [each_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def escaped(text: str) -> str:
    """So that OmegaConf takes none of it for an interpolation, or for its mark of no value."""
    if _MISSING.fullmatch(text):
        return f"\\{text}"
    return _OPENING.sub(lambda match: match[1] * 2 + "\\${", text)


def unknown_key(key: str, schema: Schema) -> str:
    if members := [known for known in schema if known.startswith(f"{key}.")]:
        return (
            f"'{key}' is a group of settings, such as '{members[0]}', and takes no value. "
            "In YAML, write each beneath it as 'key: value'."
        )
    if key.lower().partition(".")[0] in ("mix", "mixture", "sources"):
        return f"There is no setting {key!r:.200}. Sources are listed under 'mix'."
    if key.startswith("finetune.") and "finetune.task" not in schema:
        return f"{key!r:.200} is a setting of `orchestra finetune`. Run that command instead."
    lower = key.lower()[:200]
    same_name = [known for known in schema if known.split(".")[-1] == lower.split(".")[-1]]
    near = difflib.get_close_matches(lower, same_name or [*schema, "workload"], n=1, cutoff=0)
    return f"There is no setting {key!r:.200}. The nearest is '{near[0]}'."


def _fitted(given: Any, hint: Any, rule: Rule) -> Any:
    """Take `1e4` for a whole number, `1.10` for a name, and one item for a list."""
    hint = _bare(hint)
    value = plain(given, as_written=rule.path or hint in (str, list[str]))
    if hint is int and isinstance(value, float) and value.is_integer():
        return int(value)
    is_single = isinstance(value, str | int | float) and "${" not in str(value)
    return [value] if typing.get_origin(hint) is list and is_single else value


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


def _unescaped(text: str) -> str:
    if _MISSING.fullmatch(text):
        return text.removeprefix("\\")
    return _OPENING.sub(lambda match: match[1][: len(match[1]) // 2] + "${", text)


def resolved(tree: DictConfig, key: str) -> Any:
    value = OmegaConf.select(tree, key)
    return OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
