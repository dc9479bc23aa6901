"""Sending a user's objects to other processes, and naming what cannot be sent."""

import copyreg
import functools
import importlib
import io
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from orchestra.blocks import usage
from orchestra.blocks.state import State
from orchestra.blocks.user_code import DRIVER_HOOKS, functions_of, reached, worker_hooks
from orchestra.contract.registry import is_built_in
from orchestra.contract.workload import Workload, unwrapped
from orchestra.errors import ConfigError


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
    thing = unwrapped(thing) if isinstance(thing, Workload) else thing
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
        super().__init__(file)
        self._left: list[types.FunctionType] = []

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, types.FunctionType) and thing in self._left:
            return _stand_in, (thing.__qualname__,)
        if (ray := sys.modules.get("ray")) and isinstance(
            thing, ray.ObjectRef | ray.actor.ActorHandle
        ):
            return _load_in_ray, (dumps_whole(thing),)
        if isinstance(thing, Workload) and not is_built_in(type(thing)):
            names, functions = _driver_only(thing)
            self._left += functions
            state, kind = thing.__getstate__(), type(thing)
            if isinstance(state, dict) and kind.__reduce__ is object.__reduce__:
                kept = {name: value for name, value in state.items() if name not in names}
                return copyreg.__newobj__, (kind,), kept  # type: ignore[attr-defined]
        return super().reducer_override(thing)


def _load_in_ray(packed: bytes) -> Any:
    """A job joins the cluster only if it is given one of Ray's objects."""
    import ray

    if not ray.is_initialized():
        ray.init(log_to_driver=False, logging_level=logging.ERROR)
    return cloudpickle.loads(packed)


def _stand_in(name: str) -> Callable[..., None]:
    def refuse(*_: object, **__: object) -> None:
        raise ConfigError(f"{name} runs on the driver only. Do not call it from a worker's method.")

    return refuse


def _driver_only(workload: Workload) -> tuple[set[str], list[types.FunctionType]]:
    """The attributes and methods that only the driver's hooks lead to."""
    shared, reach = reached(workload, worker_hooks(type(workload)))
    names = reached(workload, DRIVER_HOOKS)[0] - shared - {"config", "dataset"}
    own = functions_of(type(workload), names)
    return names, [function for function in own if function not in reach.functions]


def _parts(thing: object) -> Iterator[tuple[str, object]]:
    """Each part that travels, by its name and the user's line."""
    kind = type(thing)
    left = _driver_only(thing)[0] if isinstance(thing, Workload) else set()
    reach = State(thing, arrays=False)
    reach.add_members(set(dir(kind)) - left)
    for name, value in {**vars(kind), **vars(thing)}.items():
        if name not in left and not name.startswith(("__", "_abc")) and not _is_code(value):
            lines = (
                _place(f, found[name])
                for f in reach.functions
                if name in (found := usage.assignments(f))
            )
            yield f"{kind.__name__}.{name}{next(lines, '')}", value
    for use in reach.uses:
        if not _is_code(use.value):
            place = _place(use.function, use.line)
            yield f"'{use.name}', which {use.function.__qualname__} uses{place},", use.value


def _is_code(value: object) -> bool:
    return isinstance(value, type) or bool(usage.functions_in(value))


def _place(function: types.FunctionType, line: int | None) -> str:
    return f" ({function.__code__.co_filename}, line {line})"


def _travels(pack: Callable[[object], bytes], thing: object) -> bool:
    try:
        pack(thing)
    except Exception:
        return False
    return True
