"""The hash of a workload's arguments that the first release put into a run's default name."""

import argparse
import dataclasses
import enum
import functools
import marshal
import os
import re
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from orchestra.blocks import usage
from orchestra.blocks.fingerprint import digest
from orchestra.blocks.state import State
from orchestra.blocks.user_code import argument_names
from orchestra.contract.workload import Workload

_PLAIN = (str, bytes, int, float, os.PathLike, np.generic, range, re.Pattern)
_MUTATORS = {"append", "extend", "add", "update", "setdefault", "insert", "pop", "clear"}


def first_arguments(workload: Workload) -> str | None:
    """None if they hold code of the user's own, whose hash of that time cannot be made."""
    kind, reach = type(workload), State(workload, arrays=False)
    reach.add_members(set(dir(kind)) - vars(workload).keys())
    later = [f for f in reach.functions if f.__name__ not in ("__init__", "__post_init__")]
    noted = {name for function in later for name in _changed_attributes(function)}
    given = {
        name: value
        for name, value in sorted(vars(workload).items())
        if name in argument_names(workload)
        and (name not in noted or usage.functions_in(value))
        and not isinstance(getattr(kind, name, None), functools.cached_property)
    }
    own = State(workload, arrays=False)
    own.add_attributes(given)
    if len(own.parts) > len(given):
        return None
    outline = _Outline()
    return digest({name: outline.of(value) for name, value in given.items()}) if given else ""


def _changed_attributes(function: types.FunctionType) -> Iterator[str]:
    yield from usage.assignments(function)
    steps = usage.instructions(function)
    for i, step in enumerate(steps):
        if step.opname == "LOAD_ATTR":
            call, *rest = steps[i + 1 : i + 3]
            mutator = call.opname in ("LOAD_METHOD", "LOAD_ATTR") and call.argval in _MUTATORS
            if mutator or any(later.opname == "STORE_SUBSCR" for later in rest):
                yield step.argval


class _Outline:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}
        self._waiting: list[Any] = []

    def of(self, value: Any) -> list[object]:
        parts = [self._refer(value)]
        while self._waiting:
            parts.append(self._object(self._waiting.pop()))
        return parts

    def _refer(self, value: Any) -> object:
        if isinstance(value, enum.Enum):
            return [type(value).__name__, value.name]
        if value is None or isinstance(value, _PLAIN):
            return value
        if isinstance(value, tuple):
            return list(map(self._refer, value))
        if isinstance(value, set | frozenset):
            return sorted(repr(self._refer(item)) for item in value)
        if id(value) not in self._seen:
            self._seen[id(value)] = len(self._seen), value
            self._waiting.append(value)
        return ["object", self._seen[id(value)][0]]

    def _object(self, value: Any) -> object:
        kind, torch = type(value), sys.modules.get("torch")
        if isinstance(value, type | types.FunctionType) and not hasattr(value, "__wrapped__"):
            return value.__qualname__
        if functions := usage.functions_in(value):
            return self._refer(tuple(functions))
        if isinstance(value, list | dict):
            with suppress(ValueError):
                if len(value) > 1000:
                    return xxhash.xxh3_128_digest(marshal.dumps(value, 2))
            return self._refer(tuple(value.items() if isinstance(value, dict) else value))
        if isinstance(value, functools.partial):
            return self._refer((value.func, value.args, value.keywords))
        if isinstance(value, np.memmap):
            return [os.path.basename(value.filename or ""), value.shape]
        if kind.__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            value = value.to_numpy()
        if isinstance(value, np.ndarray):
            return self._refer(value.tolist()) if value.dtype.hasobject else value
        if torch and isinstance(value, torch.nn.Module):
            kinds = tuple(type(module) for module in value.modules())
            return [self._refer(kinds), re.sub(r" at 0x\w+", "", repr(value))]
        if torch and kind is torch.Tensor and value.layout == torch.strided:
            flat = value.detach().cpu().contiguous().flatten()
            return [str(value.dtype), value.shape, flat.view(torch.uint8).numpy()]
        if isinstance(value, np.dtype) or (torch and kind is torch.dtype):
            return str(value)
        if dataclasses.is_dataclass(value) or kind in (argparse.Namespace, types.SimpleNamespace):
            return self._refer((kind, *sorted(getattr(value, "__dict__", {}).items())))
        return kind.__qualname__
