"""Telling a run, an export and a release apart, and what each says of its model."""

import json
from collections.abc import Mapping
from typing import Any

from orchestra.contract.registry import built_in_names, import_workload, instantiate, name_of
from orchestra.contract.source import Dataset
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, InputError, users_code
from orchestra.runs.checkpoints import checkpoint_to_load
from orchestra.runs.record import RECORD, RunRecord
from orchestra.storage import Location
from orchestra.training.exported import (
    CONFIG,
    EXPORT_RECORD,
    FORMAT_VERSION,
    ExportedWeights,
    weight_files,
)


def is_release(directory: Location) -> bool:
    ours = (directory / RECORD).exists() or (directory / EXPORT_RECORD).exists()
    return not ours and (directory / CONFIG).exists()


def read_record(directory: Location, reader: Workload | None = None) -> RunRecord:
    """A release has no record, so `reader`, or else a built-in workload, makes one."""
    if is_release(directory):
        return _release_record(directory, reader)
    if (directory / RECORD).exists():
        return RunRecord.read(directory)
    if (directory / EXPORT_RECORD).exists():
        return RunRecord.read(directory, EXPORT_RECORD, FORMAT_VERSION)
    reason = f"it has no {RECORD} or {CONFIG}" if directory.exists() else "it does not exist"
    raise InputError(
        f"{directory} is not a run's directory, an export or a release: {reason}. "
        "Give the path that `orchestra pretrain`, `finetune` or `export` printed, "
        "or for a model on the Hugging Face hub, hf://OWNER/NAME."
    )


def find_weights(directory: Location, checkpoint: str | int) -> tuple[Location, int | None]:
    """The directory that holds the chosen weights, and their step if it is known."""
    if (directory / RECORD).exists():
        chosen = checkpoint_to_load(directory, checkpoint)
        return chosen.directory, chosen.step
    weight_files(directory)
    step = ExportedWeights.of(directory).step if (directory / EXPORT_RECORD).exists() else None
    if str(checkpoint) not in ("last", str(step)):
        raise ConfigError(
            f"{directory} holds one set of weights, so it has no checkpoint '{checkpoint}'. "
            "Leave the checkpoint out, or give the run's directory."
        )
    return directory, step


def _release_record(directory: Location, reader: Workload | None) -> RunRecord:
    location = directory / CONFIG
    config = dict(_read_config(location))
    for name in "preprocessor_config.json", "processor_config.json":
        if (directory / name).exists():
            found = _read_config(directory / name)
            config.setdefault("preprocessor_config", found.get("feature_extractor", found))

    def read(name: str) -> bytes | None:
        file = Location.of(directory.uri + "/" + name)
        return file.read_bytes() if file.exists() else None

    readers = [reader] if reader else (instantiate(import_workload(n)) for n in built_in_names())
    for workload in readers:
        try:
            with users_code(f"{type(workload).__name__}.import_config failed on {location}"):
                settings = dict(workload.import_config(config))
                dataset = workload.import_dataset(config, read) if settings else None
        except (ConfigError, InputError) as error:
            raise type(error)(f"{location}: {error}") from None
        if settings:
            return RunRecord(
                workload=name_of(type(workload)),
                code="",
                settings=settings,
                blocks="",
                source="",
                inherits_metadata=False,
                dataset=dataset or Dataset({}),
                steps=0,
                decay_steps=0,
            )
    who = f"the workload {name_of(type(reader))} cannot" if reader else "no built-in workload can"
    raise InputError(
        f"{location} describes a model of type {config.get('model_type')!r}, which {who} read. "
        f"Give a release of a supported architecture, or an export with its {EXPORT_RECORD}; "
        "or define Workload.import_config."
    )


def _read_config(location: Location) -> Mapping[str, Any]:
    try:
        config = json.loads(location.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is not JSON ({error}). Download it again.") from None
    if not isinstance(config, dict):
        raise InputError(f"{location} does not describe a model. Download it again.")
    return config
