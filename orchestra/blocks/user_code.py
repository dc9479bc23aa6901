"""Which of a workload's or a source's members shape a result, and which hooks lead to them."""

import inspect
import types
from collections.abc import Collection
from typing import Any

from orchestra.blocks import usage
from orchestra.blocks.state import State
from orchestra.blocks.values import attributes, compiled
from orchestra.contract.registry import is_built_in
from orchestra.contract.source import Source
from orchestra.contract.workload import Workload

_INPUT_HOOKS = {"source", "check_input", "embedding_source", "embedding_writers"}
DRIVER_HOOKS = _INPUT_HOOKS | {"after_evaluation"}
_MAKING = {"__init__", "__post_init__", "__repr__", "__eq__"}


def workload_state(workload: Workload) -> State:
    """What shapes training. The data that only `source` uses is known by the blocks instead."""
    state, kind = State(workload), type(workload)
    if is_built_in(kind):
        return state
    hooks = worker_hooks(kind)
    if any(map(usage.returns_something, functions_of(kind, ["after_evaluation"]))):
        hooks.add("after_evaluation")  # It may end the run.
    shaping, reach = reached(workload, hooks)
    aside = reached(workload, DRIVER_HOOKS)[0]
    if not any(map(usage.looks_up_by_text, reach.functions)):
        aside |= made_by_constructor(kind)
    aside = (aside | _MAKING) - shaping
    state.add_members({*dir(kind), *attributes(workload)} - aside)
    unknown = list(state.unknown)
    for name in sorted(aside):
        own = [f for f in functions_of(kind, [name]) if state.authorship.is_users(f)]
        sets_up = any(usage.sets_globals(f) or shaping & usage.assignments(f).keys() for f in own)
        if sets_up and name not in _MAKING:
            state.add_members(reached(workload, [name])[0])
        elif own:
            code = [compiled(function.__code__, function.__doc__) for function in own]
            state.add_value(f"the source of {kind.__qualname__}.{name}", code)
    state.unknown = unknown
    state.add_value(f"the bases of {kind.__name__}", [base.__name__ for base in kind.__mro__[1:]])
    return state


def arguments_state(workload: Workload) -> State:
    """What an instance was given, by its constructor or afterwards."""
    state = State(workload, weights=False)
    state.add_attributes(argument_names(workload))
    return state


def argument_names(workload: Workload) -> set[str]:
    kind, held = type(workload), set(attributes(workload))
    parameters = inspect.signature(kind).parameters.keys()
    if parameters <= {name.lstrip("_") for name in held}:
        # The rest of what the constructor made follows from these, or from its code.
        held -= {name for name in made_by_constructor(kind) if name.lstrip("_") not in parameters}
    return held


def source_state(source: Source, identity: object) -> State:
    """A built-in source's `identity` says nothing of the attributes that a subclass adds."""
    state, kind = State(source), type(source)
    held = set(attributes(source))
    if identity is not None:
        ours = [base for base in kind.__mro__ if is_built_in(base)]
        built_in = {n for b in ours for f in functions_of(b, vars(b)) for n in usage.assignments(f)}
        is_inherited = any(kind.identity is vars(base).get("identity") for base in ours)
        held = held - built_in if is_inherited else set()
    state.add_members({name for name in dir(kind) if name not in attributes(source)} | held)
    state.add_value(f"{kind.__name__}.identity()", identity)
    return state


def worker_hooks(kind: type) -> set[str]:
    hooks = {name for name in dir(kind) if name in vars(Workload) or name.startswith("__")}
    return hooks - DRIVER_HOOKS - _MAKING


def reached(thing: object, hooks: Collection[str]) -> tuple[set[str], State]:
    """The names of the members that those hooks may lead to, and the code on the way."""
    reach, names, new = State(thing, arrays=False), set[str](), set(hooks)
    while new:
        names |= new
        reach.add_members(new)
        functions = reach.functions + functions_of(type(thing), new)
        new = {name for function in functions for name in usage.names(function)} - names
    return names, reach


def made_by_constructor(kind: type) -> set[str]:
    constructors = functions_of(kind, ["__init__", "__post_init__"])
    return {name for function in constructors for name in usage.assignments(function)}


def functions_of(kind: type, names: Collection[str]) -> list[types.FunctionType]:
    members: list[Any] = [v for b in kind.__mro__ for n, v in vars(b).items() if n in names]
    return [function for member in members for function in usage.functions_in(member)]
