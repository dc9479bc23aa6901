"""What a function reads and changes, from its bytecode: a notebook's cell has no file to read."""

import dis
import functools
import importlib.util
import inspect
import itertools
import types
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

_MUTATORS = {"append", "extend", "add", "update", "setdefault", "insert", "pop", "clear"}
_BY_TEXT = {"getattr", "hasattr", "attrgetter", "vars", "__dict__"}


@dataclass(frozen=True)
class Use:
    """A variable from outside a function, which the function reads."""

    function: types.FunctionType
    name: str
    value: Any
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


def uses(function: types.FunctionType) -> Iterator[Use]:
    outer = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not yet assigned.
            outer[name] = cell.cell_contents
    scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_NAME": function.__globals__}
    seen = set()
    for step in _instructions(function):
        scope = outer if step.opname == "LOAD_DEREF" else scopes.get(step.opname, {})
        if scope and (name := step.argval) in scope and name not in seen:
            seen.add(name)
            yield Use(function, name, scope[name], step.line)


def names(function: types.FunctionType) -> set[str]:
    """The attributes that it may use, other than the config's."""
    steps = _instructions(function)
    found = {step.argval for step in steps if isinstance(step.argval, str)}
    if found & _BY_TEXT:
        return found
    return {
        step.argval
        for before, step in itertools.pairwise(steps)
        if step.opname.endswith(("_ATTR", "_METHOD")) and before.argval != "config"
    }


def assignments(function: types.FunctionType) -> dict[str, int | None]:
    """The line at which each attribute is set."""
    return {s.argval: s.line for s in _instructions(function) if s.opname == "STORE_ATTR"}


def changed(function: types.FunctionType) -> Iterator[str]:
    """Variables, and attributes with a leading dot, that it visibly assigns or adds to."""
    steps = _instructions(function)
    for i, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
            step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars
        ):
            yield "." * (step.opname == "STORE_ATTR") + step.argval
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
            call, *rest = steps[i + 1 : i + 3]
            mutator = call.opname in ("LOAD_METHOD", "LOAD_ATTR") and call.argval in _MUTATORS
            if mutator or any(later.opname == "STORE_SUBSCR" for later in rest):
                yield "." * (step.opname == "LOAD_ATTR") + step.argval


def imports(function: types.FunctionType) -> Iterator[str]:
    """The modules that its own import statements may name."""
    steps = _instructions(function)
    for i, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[i - 2].argval, steps[i - 1].argval
            with suppress(ImportError):
                package = function.__globals__.get("__package__")
                yield (module := importlib.util.resolve_name("." * level + step.argval, package))
                yield from (f"{module}.{member}" for member in members or ())


class _Step(NamedTuple):
    opname: str
    argval: Any
    line: int | None


def _instructions(function: types.FunctionType) -> list[_Step]:
    return _steps(function.__code__)


@functools.lru_cache(1 << 14)
def _steps(outermost: types.CodeType) -> list[_Step]:
    codes = [outermost]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return [
        _Step(step.opname, step.argval, step.positions.lineno if step.positions else None)
        for code in codes
        for step in dis.get_instructions(code)
        if step.opname != "EXTENDED_ARG"
    ]
