"""Whose a function is, and which names it uses. A notebook's cell has no file to read that from."""

import dis
import functools
import importlib.util
import inspect
import itertools
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from orchestra.contract.source import Source
from orchestra.contract.workload import Workload

_BY_TEXT = {"getattr", "hasattr", "attrgetter", "vars", "__dict__", "__getattribute__"}


class Authorship:
    """Tells the user's code from libraries. The package that defines `kind` is always theirs."""

    def __init__(self, kind: type) -> None:
        bases = [base for base in kind.__mro__ if issubclass(base, Workload | Source)]
        self._packages = {"__main__", *(_top(base.__module__) for base in bases)} - {"orchestra"}

    def is_users(self, item: type | types.FunctionType | types.ModuleType) -> bool:
        if isinstance(item, types.FunctionType):  # A wrapper takes the __module__ of another.
            name = item.__globals__.get("__name__") or "__main__"
        else:
            name = item.__name__ if isinstance(item, types.ModuleType) else str(item.__module__)
        files = (getattr(sys.modules.get(one), "__file__", None) for one in (name, _top(name)))
        return self.owns(name, str(next(filter(None, files), "")))

    def owns(self, module: str, file: str) -> bool:
        if (top := _top(module)) in self._packages:
            return True
        if top in ("orchestra", "torch", "numpy", "ray", *sys.builtin_module_names):
            return False
        installed = re.search(r"[/\\](site|dist)-packages[/\\]", file)
        return not (installed or file == "frozen" or file.startswith(_STANDARD_LIBRARY))


_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _top(module: str) -> str:
    return module.partition(".")[0]


class Instruction(NamedTuple):
    opname: str
    argval: Any
    line: int | None


def functions_in(member: Any) -> list[types.FunctionType]:
    """The plain functions behind a method, property or decorated function."""
    if isinstance(member, property):
        return [*functions_in(member.fget), *functions_in(member.fset)]
    if isinstance(member, functools.cached_property):
        return functions_in(member.func)
    if isinstance(member, staticmethod | classmethod):
        return functions_in(member.__func__)
    if inspect.isfunction(member) or type(member).__module__ == "functools":
        member = inspect.unwrap(member)
    return [member] if inspect.isfunction(member) else []


def variables(function: types.FunctionType) -> Iterator[tuple[object, str, int | None]]:
    """Each variable that it reads from outside: the cell or globals that hold it, name and line."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for opname, name, line in instructions(function):
        if opname in ("LOAD_GLOBAL", "LOAD_NAME") and name not in ("__file__", "__name__"):
            yield function.__globals__, name, line
        elif opname in ("LOAD_DEREF", "LOAD_CLASSDEREF") and name in cells:
            yield cells[name], name, line


def names(function: types.FunctionType) -> set[str]:
    """The attributes that it may use, other than the config's."""
    steps = instructions(function)
    if looks_up_by_text(function):
        return {step.argval for step in steps if isinstance(step.argval, str)}
    return {
        step.argval
        for before, step in itertools.pairwise(steps)
        if step.opname.endswith(("_ATTR", "_METHOD")) and before.argval != "config"
    }


def looks_up_by_text(function: types.FunctionType) -> bool:
    return any(isinstance(s.argval, str) and s.argval in _BY_TEXT for s in instructions(function))


def assignments(function: types.FunctionType) -> dict[str, int | None]:
    """The line at which each attribute is set."""
    return {s.argval: s.line for s in instructions(function) if s.opname == "STORE_ATTR"}


def sets_globals(function: types.FunctionType) -> bool:
    return any(step.opname == "STORE_GLOBAL" for step in instructions(function))


def returns_something(function: types.FunctionType) -> bool:
    return any(
        (step.opname == "RETURN_VALUE" and before[:2] != ("LOAD_CONST", None))
        or (step.opname == "RETURN_CONST" and step.argval is not None)
        for before, step in itertools.pairwise(instructions(function))
    )


def imports(function: types.FunctionType) -> Iterator[str]:
    return imports_in(function.__code__, function.__globals__.get("__package__"))


def imports_in(code: types.CodeType, package: str | None) -> Iterator[str]:
    """The modules that its import statements may name."""
    steps = _instructions(code)
    for i, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[i - 2].argval, steps[i - 1].argval
            with suppress(ImportError):
                yield (module := importlib.util.resolve_name("." * level + step.argval, package))
                yield from (f"{module}.{member}" for member in members or ())


def instructions(function: types.FunctionType) -> list[Instruction]:
    """Its own, and those of the functions that are defined in it."""
    return _instructions(function.__code__)


@functools.lru_cache(1 << 14)
def _instructions(outermost: types.CodeType) -> list[Instruction]:
    codes = [outermost]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return [
        Instruction(step.opname, step.argval, step.positions.lineno if step.positions else None)
        for code in codes
        for step in dis.get_instructions(code)
        if step.opname != "EXTENDED_ARG"
    ]
