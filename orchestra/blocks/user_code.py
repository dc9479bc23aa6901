"""What of a user's code shapes a result: the class, and whatever of their own it refers to."""

import argparse
import dataclasses
import enum
import functools
import importlib.util
import inspect
import marshal
import os
import re
import sys
import sysconfig
import types
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from orchestra.blocks import bytecode
from orchestra.contract.source import Source
from orchestra.contract.workload import Workload

_PLAIN = (str, bytes, int, float, os.PathLike, np.generic, range, re.Pattern)
_MANY_ITEMS = 1000
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_SET_BY_ORCHESTRA = ("config", "dataset", "workspace")


def code_of(item: type | types.FunctionType) -> list[object]:
    """Nothing for a built-in class, which has a version number instead.

    The rest of a script is left out, so that adding a plot to it does not make its run stale.
    So is what the code itself changes as it runs, such as a list of losses.
    """
    if _package(item) == "orchestra":
        return []
    return Reach(item, Reach(item).walk(item).changed).describe(item)


def arguments_of(instance: object) -> dict[str, Any]:
    """What an instance was given, by its constructor or afterwards."""
    kind = type(instance)
    held = set(vars(instance))
    made = {
        name
        for base in kind.__mro__
        for function in bytecode.functions_in(vars(base).get("__init__"))
        for name in bytecode.assignments(function)
    }
    parameters = inspect.signature(kind).parameters.keys()
    if parameters <= {name.lstrip("_") for name in held}:
        # The rest of what the constructor made follows from these, or is noise such as the time.
        held -= {name for name in made if name.lstrip("_") not in parameters}
    reach = Reach(kind, Reach(kind).walk(kind).changed)
    given = reach.attributes(instance)
    return {name: reach.describe(given[name]) for name in sorted(held) if name in given}


class Reach:
    """A walk from some values through the user's own functions, classes and objects."""

    def __init__(self, root: Any, ignored: Collection[str] = (), stops: Iterable[Any] = ()) -> None:
        self.functions: list[types.FunctionType] = []
        self.uses: list[bytecode.Use] = []
        self._ignored = ignored
        # The values are kept so that no other takes their ids.
        self._seen = {id(value): (0, value) for value in stops}
        self._waiting: list[Any] = []
        # An installed package counts as the user's own when it defines their workload or source.
        bases = [
            base for base in getattr(root, "__mro__", ()) if issubclass(base, Workload | Source)
        ]
        self._packages = set(map(_package, bases)) - {"orchestra", "builtins"}

    @property
    def changed(self) -> set[str]:
        later = [f for f in self.functions if f.__name__ not in ("__init__", "__post_init__")]
        return {name for function in later for name in bytecode.changed(function)}

    def walk(self, *values: Any) -> "Reach":
        self.describe(values)
        return self

    def describe(self, value: Any) -> list[object]:
        """The value and all that it leads to, as lists that are the same in every process."""
        parts = [self._refer(value)]
        while self._waiting:  # A loop, since a chain of calls may be longer than the stack allows.
            value = self._waiting.pop()
            if isinstance(value, type):
                parts.append(self._class(value))
            elif isinstance(value, types.FunctionType) and not hasattr(value, "__wrapped__"):
                parts.append(self._function(value))
            else:
                parts.append(self._object(value))
        return parts

    def attributes(self, owner: object) -> dict[str, Any]:
        """Less those that change, or are computed on demand."""
        lent = _SET_BY_ORCHESTRA if isinstance(owner, Workload | Source) else ()
        return {
            name: value
            for name, value in getattr(owner, "__dict__", {}).items()
            if (callable(value) if name.startswith("__") else name not in lent)
            and (bytecode.functions_in(value) or f".{name}" not in self._ignored)
            and not isinstance(getattr(type(owner), name, None), functools.cached_property)
        }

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

    def _class(self, kind: type) -> object:
        if not self._is_users(kind.__module__):
            return kind.__qualname__
        members = sorted(self.attributes(kind).items())
        return self._refer((kind.__name__, kind.__bases__, *members))

    def _function(self, function: types.FunctionType) -> object:
        if not self._is_users(function.__module__ or "__main__"):
            return function.__qualname__
        self.functions.append(function)
        found: list[object] = [function.__defaults__, function.__kwdefaults__]
        for use in bytecode.uses(function):
            self.uses.append(use)
            if isinstance(use.value, types.ModuleType):
                if self._is_users(use.value.__name__):
                    members = vars(use.value)
                    found += [members[n] for n in sorted(bytecode.names(function) & members.keys())]
            elif use.name not in self._ignored and use.name not in ("__file__", "__name__"):
                found.append(use.value)
        texts = [text for name in bytecode.imports(function) for text in self._text_of(name)]
        return [function.__code__, self._refer(tuple(found)), texts]

    def _object(self, value: Any) -> object:
        kind, torch = type(value), sys.modules.get("torch")
        if functions := bytecode.functions_in(value):
            return self._refer(tuple(functions))
        if isinstance(value, list | dict) and len(value) > _MANY_ITEMS:
            with suppress(ValueError):  # Version 2 does not depend on which items are shared.
                return xxhash.xxh3_128_digest(marshal.dumps(value, 2))
        if isinstance(value, list):
            return self._refer(tuple(value))
        if isinstance(value, dict | types.MappingProxyType):
            return self._refer(tuple(value.items()))
        if isinstance(value, functools.partial):
            return self._refer((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self._refer((value.__func__, value.__self__))
        if isinstance(value, np.memmap):
            return [os.path.basename(value.filename or ""), value.shape]
        if _package(kind) == "pandas" and hasattr(value, "to_numpy"):
            value = value.to_numpy()
        if isinstance(value, np.ndarray):
            return self._refer(value.tolist()) if value.dtype.hasobject else value
        if torch and isinstance(value, torch.nn.Module):  # Its weights change as it trains.
            kinds = tuple(type(module) for module in value.modules())
            return [self._refer(kinds), re.sub(r" at 0x\w+", "", repr(value))]
        if torch and kind is torch.Tensor and value.layout == torch.strided:
            flat = value.detach().cpu().contiguous().flatten()
            return [str(value.dtype), value.shape, flat.view(torch.uint8).numpy()]
        if isinstance(value, np.dtype) or (torch and kind is torch.dtype):
            return str(value)
        is_record = dataclasses.is_dataclass(value) or kind in _NAMESPACES
        if is_record or self._is_users(kind.__module__):
            return self._refer((kind, *sorted(self.attributes(value).items())))
        return kind.__qualname__

    def _text_of(self, module: str) -> Iterator[bytes]:
        """A module that is imported inside a function is read, since importing it here may fail."""
        top, *rest = module.split(".")
        with suppress(ImportError, ValueError, OSError):
            spec = importlib.util.find_spec(top)
            places = spec and [*(spec.submodule_search_locations or [spec.origin or ""])]
            if places and (top in self._packages or not _is_library(top, places[0])):
                path = Path(places[0], *rest)
                for file in (path.with_suffix(".py"), path / "__init__.py"):
                    if file.is_file():
                        yield file.read_bytes()

    def _is_users(self, module: str) -> bool:
        top = module.partition(".")[0]
        file = getattr(sys.modules.get(module), "__file__", None)
        if top == "__main__" or top in self._packages:
            return True
        return not _is_library(top, file or getattr(sys.modules.get(top), "__file__", None) or "")


def _is_library(top: str, file: str) -> bool:
    if top in ("orchestra", "torch", "numpy", "ray", *sys.builtin_module_names):
        return True
    installed = re.search(r"[/\\](site|dist)-packages[/\\]", file)
    return bool(installed) or file == "frozen" or file.startswith(sysconfig.get_path("stdlib"))


def _package(item: Any) -> str:
    return str(item.__module__).partition(".")[0]
