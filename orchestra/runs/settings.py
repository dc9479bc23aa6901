"""From a recipe or a workload, and overrides, to a workload with its config."""

import copy
import glob
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestra.config.first_release import first_defaults, first_layers
from orchestra.config.identity import default_name, own_defaults, within_upload
from orchestra.config.merge import merge, named_workload, to_yaml
from orchestra.config.mix import input_paths
from orchestra.config.recipes import RUN_CONFIG, Layer, made_in, recipe_layers
from orchestra.config.schema import OWN_ADDRESSES, Config
from orchestra.contract.registry import (
    import_workload,
    instantiate,
    is_users,
    known_workload,
    name_of,
    settings_groups,
)
from orchestra.contract.source import Dataset
from orchestra.contract.workload import Workload, unwrapped
from orchestra.errors import ConfigError, InputError
from orchestra.storage import Location

Subject = Workload | type[Workload] | str | os.PathLike[str]
"""A workload, or a recipe's name or file."""
Overrides = Mapping[str, Any] | Layer | None


def configure(subject: Subject, overrides: Overrides = None) -> Workload:
    return Request(subject, overrides).configured()


class Request:
    """What a command asks for. Its settings are checked, but the run that it means is not known."""

    def __init__(
        self,
        subject: Subject,
        overrides: Overrides = None,
        defaults: Sequence[Layer] = (),
        label: str = "",
    ) -> None:
        layers = [
            *defaults,
            overrides if isinstance(overrides, Layer) else Layer(dict(overrides or {})),
        ]
        if isinstance(subject, str | os.PathLike):
            layers[:0] = recipe_layers(os.fspath(subject))
            workload, label = instantiate(_named_class(subject, layers)), Path(subject).stem
        else:
            workload = as_workload(subject)
            label = label or type(workload).__name__.lower()
        self.workload, self.label = workload, label.lstrip(".")
        self._layers, self._groups = layers, settings_groups(workload)
        self._own = config = self._merged(layers)
        if layers[0].foreign:
            _require_own_choices(config, layers)
        self.name = config.run.name
        """None unless the user chose one."""
        self.storage = Location.of(str(config.run.storage))
        self.arguments = _examine(unwrapped(workload)) if is_users(workload) else ""
        self.default_name = default_name(self.label, config, self.arguments)
        _require_lasting_storage(config)

    def configured(self) -> Workload:
        self.workload.config = self.config(self.name or self.default_name)
        require_uploaded_input(self.workload)
        return self.workload

    def config(self, name: str, first: bool = False) -> Config:
        """For the run of that name. One of the `first` release keeps the defaults that it had."""
        layers = first_layers(self._groups, self._layers) if first else self._layers
        config = self._merged(layers) if first else copy.deepcopy(self._own)
        config.run.name = name
        if config.run.init_from:
            config = _with_inherited(config, [*layers, Layer({"run.name": name})], self.workload)
        return config

    def settle(self, dataset: Dataset) -> None:
        """Give a new run's config the defaults that follow from its data."""

    def first_name(self, arguments: str) -> str:
        """The default name in the first release."""
        config = self._merged(first_layers(self._groups, self._layers))
        then, gained = first_defaults(self._groups)
        defaults = {key: then.get(key, value) for key, value in own_defaults(config).items()}
        return default_name(self.label, config, arguments, defaults | gained)

    def _merged(self, layers: list[Layer]) -> Config:
        return merge(name_of(type(unwrapped(self.workload))), self._groups, layers)


def _named_class(recipe: object, layers: list[Layer]) -> type[Workload]:
    if name := named_workload([layer for layer in layers if not layer.foreign]):
        return import_workload(name)
    if name := named_workload(layers):
        return known_workload(name)
    raise ConfigError(
        f"{recipe} names no workload. Begin it with 'extends: RECIPE' or 'workload: NAME'."
    )


def _require_own_choices(config: Config, layers: list[Layer]) -> None:
    """A cluster sends code to whoever joins it, and compiled code is read from scratch space."""
    cluster = config.cluster
    address = None if cluster.address in OWN_ADDRESSES else cluster.address
    for key, value in (("cluster.address", address), ("cluster.scratch_dir", cluster.scratch_dir)):
        if value and not any(layer.sets(key) for layer in layers[1:]):
            raise ConfigError(
                f"{layers[0].origin} was copied here or is someone else's, so it cannot choose "
                f"{key}. Add {key}=null, or if you trust it, {shlex.quote(f'{key}={value}')}."
            )


def _require_lasting_storage(config: Config) -> None:
    """Under `ray job submit --working-dir`, a relative path leads into each node's own copy."""
    run = config.run
    if within_upload(run.storage) is not None:
        raise ConfigError(
            f"run.storage={run.storage} is inside the job's working directory, of which each node "
            "has its own copy, and which Ray deletes after the job. Set run.storage to an absolute "
            "path that every node mounts, or to an s3:// or gs:// URI."
        )


def require_uploaded_input(workload: Workload) -> None:
    for key, paths in input_paths(workload.config).items():
        for path in paths if isinstance(paths, list) else [paths]:
            if not (name := within_upload(path)) or os.path.exists(path) or _matches(path):
                continue
            if not _has_begun(workload):
                raise InputError(
                    f"{name} is not in the job's uploaded working directory. Ray leaves out what "
                    f".gitignore or .rayignore lists. Set {key} to an absolute path that every "
                    "node mounts, or to an s3:// or gs:// URI."
                )


def _has_begun(workload: Workload) -> bool:
    """Such a run resumes on its blocks, with or without the input."""
    from orchestra.runs.record import RECORD

    return (storage_of(workload) / str(workload.config.run.name) / RECORD).exists()


def _matches(pattern: str) -> bool:
    return any(glob.iglob(pattern, recursive=True))


def _examine(workload: Workload) -> str:
    """Check the hooks of a user's workload, and give a hash of its arguments, if it has any."""
    from orchestra.blocks.hooks import require_known_hooks
    from orchestra.blocks.user_code import arguments_state

    require_known_hooks(workload, Workload)
    return given.digest if (given := arguments_state(workload)).parts else ""


def _with_inherited(config: Config, layers: list[Layer], workload: Workload) -> Config:
    """The earlier run overrules the recipes beneath the place that names it, and not that one."""
    from orchestra.runs import origin

    earlier = origin.earlier_record(config, workload)
    inherited = Layer(origin.inherited_settings(config, earlier), str(config.run.init_from))
    naming = max(i for i, layer in enumerate(layers) if layer.sets("run.init_from"))
    layers = [*layers[:naming], inherited, *layers[naming:]]
    config = merge(config.workload, settings_groups(workload), layers)
    origin.require_fixed_settings(config, earlier)
    return config


def as_workload(workload: object) -> Workload:
    if isinstance(workload, type) and issubclass(workload, Workload):
        return instantiate(workload)
    if isinstance(workload, Workload):
        return workload
    raise ConfigError(
        f"A {type(workload).__name__} is not a workload. "
        "Pass a recipe's name or file, or an instance of an orchestra.Workload subclass."
    )


def write_config(run: Location, config: Config) -> None:
    text = ("" if run.is_remote else made_in(run.uri)) + to_yaml(config)
    (run / RUN_CONFIG).write_bytes(text.encode(errors="backslashreplace"))


def storage_of(workload: Workload) -> Location:
    return Location.of(str(workload.config.run.storage))
