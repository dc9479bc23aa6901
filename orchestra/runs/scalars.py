"""The plain numbers in a metric record, which is what can be drawn or tracked."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

SPLITS = ("train", "valid")
_LARGEST = sys.float_info.max


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) <= _LARGEST


def scalars(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """A nested one is named by its path, such as `baselines/markov`."""
    for name, value in record.items():
        if is_number(value):
            if prefix or name not in ("step", "time"):
                yield prefix + name, value
        elif isinstance(value, dict):
            yield from scalars(value, f"{prefix}{name}/")
