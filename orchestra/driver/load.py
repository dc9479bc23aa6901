"""The verb `load`: the model of a run, an export or a release, with no Ray and no data."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestra.config.merge import describe, merge
from orchestra.config.recipes import Layer
from orchestra.config.schema import CORE_GROUPS
from orchestra.contract.registry import (
    import_workload,
    instantiate,
    known_workload,
    settings_groups,
)
from orchestra.contract.workload import Workload
from orchestra.driver.job.saved import find_weights, read_record
from orchestra.driver.job.settings import as_workload
from orchestra.runs.record import RunRecord
from orchestra.storage import Location

if TYPE_CHECKING:
    import torch

GivenWorkload = Workload | type[Workload] | str | None


@dataclass(frozen=True)
class Saved:
    """One set of weights, with all that is needed to use them."""

    workload: Workload
    record: RunRecord
    weights: Location
    """The directory that holds them."""
    step: int | None
    """None for a release."""

    def model(self) -> torch.nn.Module:
        import torch

        from orchestra.training.weights import saved_model

        with torch.random.fork_rng(devices=[]):
            return saved_model(self.workload, self.weights, torch.device("cpu"))


def load(
    path: str | os.PathLike[str], *, checkpoint: str | int = "last", workload: GivenWorkload = None
) -> torch.nn.Module:
    """The model of a run, an export or a release, on the CPU and in evaluation mode.

    `checkpoint` is "last", "best" or a step. Nothing that the files name is imported: a workload
    of your own must have been imported already, or be passed.
    """
    return open_saved(path, checkpoint, workload).model()


def load_workload(path: str | os.PathLike[str], *, workload: GivenWorkload = None) -> Workload:
    """The workload behind `load`'s model, with the `config` and `dataset` that it trained with."""
    return _restore(Location.of(path), workload)[0]


def open_saved(
    path: str | os.PathLike[str], checkpoint: str | int = "last", workload: GivenWorkload = None
) -> Saved:
    directory = Location.of(path)
    return Saved(*_restore(directory, workload), *find_weights(directory, checkpoint))


def _restore(directory: Location, given: GivenWorkload) -> tuple[Workload, RunRecord]:
    workload = None if given is None else _instance(given)
    record = read_record(directory, workload)
    return restore_workload(record, workload), record


def _instance(given: Workload | type[Workload] | str) -> Workload:
    return as_workload(import_workload(given) if isinstance(given, str) else given)


def restore_workload(record: RunRecord, given: GivenWorkload) -> Workload:
    """The run's workload, with its config and dataset."""
    workload = instantiate(known_workload(record.workload)) if given is None else _instance(given)
    groups = settings_groups(workload)
    known = {
        key for name, kind in (CORE_GROUPS | groups).items() for key, _ in describe(name, kind)
    }
    stored = {key: value for key, value in record.settings.items() if key in known}
    workload.config = merge(record.workload, groups, [Layer(stored)])
    workload.dataset = record.dataset
    return workload
