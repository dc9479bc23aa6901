"""From a recipe or a workload, and overrides, to a workload with its config."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestra.config.identity import default_name
from orchestra.config.merge import merge, named_workload
from orchestra.config.recipes import Layer, recipe_layers
from orchestra.contract.registry import import_workload, instantiate, name_of, settings_groups
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError
from orchestra.storage import Location

Subject = Workload | type[Workload] | str | os.PathLike[str]
"""A workload, or a recipe's name or file."""
Overrides = Mapping[str, Any] | Layer | None


def configure(subject: Subject, overrides: Overrides = None) -> Workload:
    layers = [overrides if isinstance(overrides, Layer) else Layer(dict(overrides or {}))]
    if isinstance(subject, str | os.PathLike):
        layers[:0] = recipe_layers(os.fspath(subject))
        name = named_workload(layers)
        if name is None:
            raise ConfigError(
                f"{subject} names no workload. Begin it with 'extends: RECIPE' or 'workload: NAME'."
            )
        workload, label = instantiate(import_workload(name)), Path(subject).stem
    else:
        workload = own_copy(subject)
        label = type(workload).__name__.lower()
    config = workload.config = merge(name_of(type(workload)), settings_groups(workload), layers)
    config.run.name = config.run.name or default_name(label.lstrip("."), config)
    return workload


def own_copy(workload: object) -> Workload:
    """The caller's object is left as it was, so it can serve several runs."""
    if isinstance(workload, type) and issubclass(workload, Workload):
        return instantiate(workload)
    if isinstance(workload, Workload):
        return copy.copy(workload)
    raise ConfigError(
        f"A {type(workload).__name__} is not a workload. "
        "Pass a recipe's name or file, or an instance of an orchestra.Workload subclass."
    )


def storage_of(workload: Workload) -> Location:
    return Location.of(str(workload.config.run.storage))
