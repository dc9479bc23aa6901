"""Bounds on `${...}` in a recipe. References to references can stand for an enormous value."""

import re
from collections.abc import Mapping
from typing import Any

from orchestra.errors import ConfigError

MAX_REFERENCES = 2000
MAX_CHARACTERS = 1_000_000
_MOST_IN_ONE_TEXT, _LONGEST_TEXT = 16, 4096
_MOST_PARSED = 50_000
_OPENING = re.compile(r"(?<!\\)(?:\\\\)*\$\{")
_KEY = re.compile(r"\s*([\w.\[\]-]+)\s*\}")
_RESOLVER = re.compile(r"\s*(oc\.env|(?!oc\.)[\w.-]+)\s*:")


def texts_in(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item)]
    return [value] if isinstance(value, str) else []


def require_quick_to_parse(values: Mapping[str, Any], where: str) -> None:
    """OmegaConf parses each text that has `${`, escaped or not, as soon as it is given."""
    count = size = 0
    for key, value in values.items():
        for text in (text for text in texts_in(value) if "${" in text):
            count, size = count + text.count("${"), size + len(text)
            is_long = len(text) > _LONGEST_TEXT or text.count("${") > _MOST_IN_ONE_TEXT
            if is_long or count > MAX_REFERENCES or size > _MOST_PARSED:
                raise _too_far(where + key)


def require_bounded(values: Mapping[str, Any], origins: Mapping[str, str]) -> None:
    """Count what the settings, by their dotted keys, would come to, without resolving any."""
    costs: dict[str, tuple[int, int]] = {}

    def cost(key: str, path: tuple[str, ...]) -> tuple[int, int]:
        place = origins.get(key, "") + key
        if key in path:
            raise ConfigError(f"{place} refers to itself through ${{...}}. Write its value out.")
        if key not in costs:
            texts = texts_in(values[key])
            count, size = 0, sum(map(len, texts)) + str(values[key]).count(",")
            for text in texts:
                for opening in _OPENING.finditer(text):
                    count += 1
                    for other in _named(text[opening.end() :], key, values, place):
                        more = cost(other, (*path, key))
                        count, size = count + more[0], size + more[1]
            costs[key] = count, size
        return costs[key]

    count = size = 0
    for key in values:
        if (found := cost(key, ()))[0]:
            count, size = count + found[0], size + found[1]
            if count > MAX_REFERENCES or size > MAX_CHARACTERS:
                raise _too_far(origins.get(key, "") + key)


def _named(text: str, key: str, values: Mapping[str, Any], place: str) -> list[str]:
    """The settings that the reference at the start of `text` takes, whole or in part."""
    if _RESOLVER.match(text):
        return []
    if not (match := _KEY.match(text)):
        raise ConfigError(
            f"{place} has a ${{...}} that a recipe cannot take. "
            "Write ${group.key} or ${oc.env:NAME}."
        )
    name = re.sub(r"\[(.*?)\]", r".\1", match[1])
    # Leading dots climb from where the text is, which may be inside a list.
    parts = key.split(".")
    starts = [parts[:n] for n in range(len(parts))] if match[1].startswith(".") else [[]]
    targets = [".".join([*start, name.strip(".")]) + "." for start in starts]
    if match[1].startswith(".") and not isinstance(values[key], str):
        targets += [f"{key}."] * (not any(f"{k}." in targets for k in values))
    return [
        k for k in values if any(f"{k}.".startswith(t) or t.startswith(f"{k}.") for t in targets)
    ]


def _too_far(place: str) -> ConfigError:
    return ConfigError(
        f"{place} has too much ${{...}}: a text may hold {_MOST_IN_ONE_TEXT} in {_LONGEST_TEXT:,} "
        f"characters, and all such texts {_MOST_PARSED:,} characters; they may expand to "
        f"{MAX_REFERENCES:,} references and {MAX_CHARACTERS:,} characters. Write the values out."
    )
