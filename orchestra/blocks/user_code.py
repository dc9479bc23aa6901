"""What of a user's code shapes a result: the class, and whatever of their own it refers to."""

import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from orchestra.contract.registry import is_built_in

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def code_of(kind: type) -> list[object]:
    """Nothing for a built-in class, which has a version number instead.

    The rest of a script is left out, so that adding a plot to it does not make its run stale.
    """
    found: dict[Any, object] = {}
    for base in kind.__mro__[:-2]:
        if not is_built_in(base):
            _visit(base, found)
    return list(found.values())


def arguments_of(instance: object) -> dict[str, Any]:
    """Attributes that hold a constructor's arguments, where those are plain values."""
    names = inspect.signature(type(instance)).parameters
    held = {name.lstrip("_"): value for name, value in vars(instance).items()}
    return {name: held[name] for name in names if name in held and _is_plain(held[name])}


def _visit(item: Any, found: dict[Any, object]) -> None:
    if item in found:
        return
    found[item] = None
    functions = list(_functions(item))
    text: object = [(function.__code__, function.__name__) for function in functions]
    with suppress(OSError, TypeError):  # A class from a notebook cell has no file to read.
        text = inspect.getsource(item)
    used = {name: value for function in functions for name, value in _referenced(function)}
    constants = {n: v for n, v in used.items() if isinstance(v, int | float | str)}
    found[item] = text, {n: v for n, v in constants.items() if not n.startswith("__")}
    for value in (*used.values(), *getattr(item, "__bases__", ()), *_inner_classes(item)):
        if isinstance(value, type | types.FunctionType) and _is_users(value):
            _visit(value, found)


def _functions(item: Any) -> Iterator[types.FunctionType]:
    for member in vars(item).values() if isinstance(item, type) else [item]:
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function):
            yield inspect.unwrap(function)


def _inner_classes(item: Any) -> list[type]:
    members = vars(item).values() if isinstance(item, type) else []
    return [member for member in members if isinstance(member, type)]


def _referenced(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    codes = [function.__code__]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    for name in names:
        if name not in function.__globals__:
            continue
        yield name, (value := function.__globals__[name])
        if isinstance(value, types.ModuleType) and not _is_library(value):
            yield from ((f"{name}.{n}", vars(value)[n]) for n in names if n in vars(value))


def _is_users(item: Any) -> bool:
    module = sys.modules.get(item.__module__)
    return module is not None and not _is_library(module)


def _is_library(module: types.ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if module.__name__ == "__main__" or module.__name__.split(".")[0] == "orchestra":
        return module.__name__ != "__main__"
    return file is None or file.startswith(_LIBRARY_DIRECTORIES)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    return value is None or isinstance(value, int | float | str) or hasattr(value, "__fspath__")
