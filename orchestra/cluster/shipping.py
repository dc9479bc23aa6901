"""Sending a user's objects to other processes, and naming what cannot be sent."""

import copyreg
import functools
import importlib
import io
import sys
import types
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator
from typing import Any

import cloudpickle

from orchestra.blocks import bytecode
from orchestra.blocks.user_code import Reach
from orchestra.contract.registry import is_built_in
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError

_DRIVER_HOOKS = {
    "source",
    "check_input",
    "after_evaluation",
    "embedding_source",
    "embedding_writers",
}


def dumps(thing: object) -> bytes:
    """Pickle, but leave behind what a workload uses only on the driver: its data, above all."""
    file = io.BytesIO()
    _Pickler(file).dump(thing)
    return file.getvalue()


def dumps_whole(thing: object) -> bytes:
    """For tasks and reports. It uses Ray's copy of cloudpickle, since a class that came back by
    the copy that `dumps` uses would overwrite the original with one that lacks methods."""
    file = io.BytesIO()
    _rays_pickler()(file).dump(thing)
    return file.getvalue()


@functools.cache
def _rays_pickler() -> type[Any]:
    from ray.cloudpickle import CloudPickler

    return type("Pickler", (_ModulesByName, CloudPickler), {})


def require_picklable(thing: object) -> bytes:
    """A workload or a source as it travels; or an error that names the part that cannot."""
    pack = dumps if isinstance(thing, Workload) else dumps_whole
    try:
        return pack(thing)
    except Exception as failure:  # A __reduce__ may raise anything.
        error = failure
    culprits = (name for name, part in _parts(thing) if not _travels(pack, part))
    culprit = next(culprits, type(thing).__name__)
    raise ConfigError(
        f"{culprit} cannot be sent to the workers: {error}. Open files, locks and "
        "connections must be made inside the method that uses them."
    )


class _ModulesByName:
    """cloudpickle fails on a module of a class of its own, as `torch.backends.cudnn` is."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, types.ModuleType) and type(thing) is not types.ModuleType:
            for name, module in list(sys.modules.items()):
                if module is thing:
                    return importlib.import_module, (name,)
        return super().reducer_override(thing)  # type: ignore[misc]


class _Pickler(_ModulesByName, cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        if rays := sys.modules.get("ray.cloudpickle"):  # It knows object references and actors.
            tables = cloudpickle.Pickler.dispatch_table, rays.CloudPickler.dispatch_table
            self.dispatch_table = ChainMap(*tables)
        super().__init__(file)
        self._left: list[types.FunctionType] = []

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, types.FunctionType) and thing in self._left:
            return _stand_in, (thing.__qualname__,)
        if isinstance(thing, Workload) and not is_built_in(type(thing)):
            names, functions = _driver_only(type(thing))
            self._left += functions
            state, kind = thing.__getstate__(), type(thing)
            if isinstance(state, dict) and kind.__reduce__ is object.__reduce__:
                kept = {name: value for name, value in state.items() if name not in names}
                return copyreg.__newobj__, (kind,), kept  # type: ignore[attr-defined]
        return super().reducer_override(thing)


def _stand_in(name: str) -> Callable[..., None]:
    def refuse(*_: object, **__: object) -> None:
        raise ConfigError(f"{name} runs on the driver only. Do not call it from a worker's method.")

    return refuse


def _driver_only(kind: type) -> tuple[set[str], list[types.FunctionType]]:
    """The attributes and methods that only the driver's hooks lead to."""
    hooks = {name for name in dir(kind) if name in vars(Workload) or name.startswith("__")}
    shared, reach = _reached(kind, hooks - _DRIVER_HOOKS - {"__init__", "__repr__", "__eq__"})
    names = _reached(kind, _DRIVER_HOOKS)[0] - shared - {"config", "dataset"}
    own = [f for member in _members(kind, names) for f in bytecode.functions_in(member)]
    return names, [function for function in own if function not in reach.functions]


def _reached(kind: type, hooks: Collection[str]) -> tuple[set[str], Reach]:
    reach, names, new = Reach(kind, stops=kind.__mro__), set[str](), set(hooks)
    while new:
        names |= new
        members = _members(kind, new)
        inherited = [function for member in members for function in bytecode.functions_in(member)]
        functions = reach.walk(*members).functions + inherited
        new = {name for function in functions for name in bytecode.names(function)} - names
    return names, reach


def _members(kind: type, names: Collection[str]) -> list[Any]:
    return [value for base in kind.__mro__ for name, value in vars(base).items() if name in names]


def _parts(thing: object) -> Iterator[tuple[str, object]]:
    """Each part that travels, by its name and the user's line."""
    kind = type(thing)
    left = _driver_only(kind)[0] if isinstance(thing, Workload) else set()
    members = _members(kind, set(dir(kind)) - left)
    reach = Reach(kind, stops=kind.__mro__).walk(*members)
    for name, value in {**vars(kind), **vars(thing)}.items():
        if name not in left and not name.startswith(("__", "_abc")) and not _is_code(value):
            lines = (
                _place(f, found[name])
                for f in reach.functions
                if name in (found := bytecode.assignments(f))
            )
            yield f"{kind.__name__}.{name}{next(lines, '')}", value
    for use in reach.uses:
        if not _is_code(use.value):
            place = _place(use.function, use.line)
            yield f"'{use.name}', which {use.function.__qualname__} uses{place},", use.value


def _is_code(value: object) -> bool:
    return isinstance(value, type) or bool(bytecode.functions_in(value))


def _place(function: types.FunctionType, line: int | None) -> str:
    return f" ({function.__code__.co_filename}, line {line})"


def _travels(pack: Callable[[object], bytes], thing: object) -> bool:
    try:
        pack(thing)
    except Exception:
        return False
    return True
