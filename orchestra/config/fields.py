"""Declaring a setting, with its meaning and the values it accepts."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestra.errors import ConfigError

_RULE = "orchestra"


@dataclass(frozen=True)
class Rule:
    doc: str = ""
    choices: Sequence[Any] | None = None
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    path: bool = False
    per_input: bool = False
    fixed: bool = False

    def enforce(self, key: str, value: Any) -> None:
        if value is None:
            return
        if isinstance(value, list | tuple):
            for item in value:
                self.enforce(key, item)
        elif need := self._unmet(value):
            raise ConfigError(f"{key}={value!s:.200} is not allowed: it must be {need}.")

    def _unmet(self, value: Any) -> str | None:
        if self.choices is not None and value not in self.choices:
            return "one of " + ", ".join(map(str, self.choices))
        if self.path and (not isinstance(value, str) or not value or "\0" in value):
            return "a path, or a list of paths"
        is_bounded = {self.minimum, self.maximum, self.above, self.below} != {None}
        if is_bounded and not isinstance(value, int | float):
            return "a number"
        if isinstance(value, float) and not math.isfinite(value):
            return "a finite number"
        if self.minimum is not None and value < self.minimum:
            return f"at least {self.minimum}"
        if self.maximum is not None and value > self.maximum:
            return f"at most {self.maximum}"
        if self.above is not None and value <= self.above:
            return f"above {self.above}"
        if self.below is not None and value >= self.below:
            return f"below {self.below}"
        return None


def setting(
    default: Any,
    doc: str = "",
    *,
    choices: Sequence[Any] | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    below: float | None = None,
    path: bool = False,
    per_input: bool = False,
    fixed: bool = False,
) -> Any:
    """A dataclass field whose value is checked before anything starts.

    With `path=True` the value is made absolute, since workers run in another directory. The last
    two matter when a trained model meets another input, in `evaluate`, `embed` and `probe`: a
    `per_input` setting then returns to its default, and a `fixed` one cannot be changed. A `fixed`
    one also carries over with `run.init_from`.
    """
    rule = Rule(doc, choices, minimum, maximum, above, below, path, per_input, fixed)
    metadata = {_RULE: rule}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def rule_of(field: dataclasses.Field[Any]) -> Rule:
    rule: Rule = field.metadata.get(_RULE, Rule())
    return rule


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def leaves(settings: Any, prefix: str = "") -> Iterator[tuple[str, Rule, Any]]:
    """The dotted key, rule and value of every setting in a tree of dataclasses."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, rule_of(field), value
