"""Finding a workload's class by name, and the settings that it declares."""

import dataclasses
import difflib
import importlib
import inspect
import os
import pkgutil
import shlex
import sys
from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

from orchestra.config.recipes import PACKAGE
from orchestra.config.schema import DataSettings, FinetuneSettings
from orchestra.contract.source import Source
from orchestra.contract.workload import Workload, Wrapper, unwrapped
from orchestra.errors import ConfigError

BUILT_IN_PACKAGE = "orchestra.workloads"


def built_in_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules([str(PACKAGE / "workloads")]))


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("orchestra.")


def is_users(workload: Workload) -> bool:
    return not is_built_in(type(unwrapped(workload)))


def name_of(kind: type) -> str:
    """A built-in workload's short name; for any other class, `package.module:Class`."""
    if issubclass(kind, Workload) and kind.__module__.startswith(f"{BUILT_IN_PACKAGE}."):
        return kind.__module__.split(".")[2]
    return f"{kind.__module__}:{kind.__qualname__}"


def import_workload(name: str) -> type[Workload]:
    """The class that a user asked for. This may run their module."""
    if ":" not in name:
        return _built_in(name)
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        kind: object = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"workload={name} cannot be loaded: {error}. "
            "Install its package, or run from the directory that holds it."
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, Workload)):
        raise ConfigError(f"workload={name} is not a subclass of orchestra.Workload. Make it one.")
    return kind


def known_workload(name: str) -> type[Workload]:
    """The class that a stored run names. Nothing is imported but a built-in."""
    if ":" not in name:
        return _built_in(name)
    kinds: list[type[Workload]] = list(_subclasses(Workload))
    exact = [kind for kind in kinds if name_of(kind) == name]
    # A script's class is in `__main__` when it is run, and in a module when it is imported.
    alike = [kind for kind in kinds if kind.__qualname__ == name.partition(":")[2]]
    if exact or len({name_of(kind) for kind in alike}) == 1:
        return (exact or alike)[-1]
    raise ConfigError(
        f"The run was made with the workload {name}, and opening a run never imports code. "
        "Import that class first, or if you trust it, give it: on a command line, add "
        f"{shlex.quote(f'workload={name}')}."
    )


def known_source(name: str) -> type[Source]:
    """The built-in source of that name; for any other, the base class."""
    for workload in built_in_names():
        if name.startswith(f"{BUILT_IN_PACKAGE}.{workload}."):
            _built_in(workload)
    built_in = [kind for kind in _subclasses(Source) if is_built_in(kind)]
    return next((kind for kind in built_in if name_of(kind) == name), Source)


def instantiate(kind: type[Workload]) -> Workload:
    if inspect.isabstract(kind):
        missing = " and ".join(sorted(kind.__abstractmethods__))
        raise ConfigError(f"The workload {name_of(kind)} does not define {missing}. Add that.")
    try:
        inspect.signature(kind).bind()
    except TypeError:
        raise ConfigError(
            f"The workload {name_of(kind)} needs arguments. "
            "Pass an instance from Python, or turn the arguments into settings."
        ) from None
    return kind()


def settings_groups(workload: Workload) -> dict[str, type]:
    if isinstance(workload, Wrapper):
        return settings_groups(workload.inner) | {"finetune": FinetuneSettings}
    groups = {
        "data": workload.data_settings,
        "model": workload.model_settings,
        "objective": workload.objective_settings,
    }
    for name, kind in groups.items():
        if not dataclasses.is_dataclass(kind):
            raise ConfigError(
                f"{type(workload).__name__}.{name}_settings is not a dataclass. Add @dataclass."
            )
    return {**groups, "data": _with_common_keys(workload.data_settings)}


@cache
def _with_common_keys(kind: type[Any]) -> type:
    if issubclass(kind, DataSettings):
        return kind
    own = {field.name for field in dataclasses.fields(kind)}
    common = [
        (field.name, field.type, dataclasses.field(default=field.default, metadata=field.metadata))
        for field in dataclasses.fields(DataSettings)
        if field.name not in own
    ]
    frozen = kind.__dataclass_params__.frozen
    return dataclasses.make_dataclass(kind.__name__, common, bases=(kind,), frozen=frozen)


def _built_in(name: str) -> type[Workload]:
    names = built_in_names()
    if name not in names:
        near = difflib.get_close_matches(name.lower(), names, n=1)
        usual = f"Use one of {', '.join(names)}, or package.module:Class."
        remedy = f"Did you mean '{near[0]}'?" if near else usual
        raise ConfigError(f"There is no workload {name!r:.200}. {remedy}")
    importlib.import_module(f"{BUILT_IN_PACKAGE}.{name}")
    found: type[Workload] = next(kind for kind in _subclasses(Workload) if name_of(kind) == name)
    return found


def _subclasses(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)
