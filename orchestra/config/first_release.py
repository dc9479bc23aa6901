"""The defaults and recipes of the first release, with which its runs were named and trained."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from orchestra.config.fields import default_of
from orchestra.config.merge import schema_of
from orchestra.config.recipes import RECIPES, Layer
from orchestra.config.schema import CORE_GROUPS


def first_layers(groups: Mapping[str, type], layers: Sequence[Layer]) -> list[Layer]:
    """The user's own layers, over Orchestra's as they then were."""
    known, recipes = schema_of(groups), _stored()["recipes"]

    def former(layer: Layer) -> Layer:
        origin = Path(layer.origin)
        if origin.parent != RECIPES or origin.stem not in recipes:
            return layer
        values = {key: value for key, value in recipes[origin.stem].items() if key in known}
        return Layer(values, layer.origin)

    return [Layer(first_defaults(groups)[0]), *map(former, layers)]


def first_defaults(groups: Mapping[str, type]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the keys that Orchestra declares; and those of the keys that it has gained."""
    defaults, gained = {}, {}
    for group, kind in {**CORE_GROUPS, **groups}.items():
        for field in dataclasses.fields(kind):
            name = field.name
            owner = next(base for base in kind.__mro__ if name in _declared_by(base))
            if not owner.__module__.startswith("orchestra."):
                continue
            if name in (former := _stored()["classes"].get(owner.__name__, {})):
                defaults[f"{group}.{name}"] = former[name]
            else:
                gained[f"{group}.{name}"] = default_of(field)
    return defaults, gained


def _declared_by(kind: type) -> Mapping[str, Any]:
    return getattr(kind, "__annotations__", {})


@cache
def _stored() -> Any:
    return json.loads(Path(__file__).with_name("first_defaults.json").read_bytes())
