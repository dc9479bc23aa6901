"""The verb `load`: the model of a run, an export or a release, with no Ray and no data."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestra.config.merge import merge, schema_of
from orchestra.config.recipes import Layer
from orchestra.contract.registry import (
    import_workload,
    instantiate,
    known_workload,
    settings_groups,
)
from orchestra.contract.workload import Workload
from orchestra.inference.tuning.source import as_tuned_release
from orchestra.inference.tuning.workload import Tuned
from orchestra.runs.checkpoints import evaluation_at
from orchestra.runs.hub import Model, find_model
from orchestra.runs.record import RECORD, RunRecord
from orchestra.runs.saved import find_weights, is_release, read_record
from orchestra.runs.settings import as_workload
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
    place: Model

    def model(self) -> torch.nn.Module:
        import torch

        from orchestra.training.weights import saved_model

        with torch.random.fork_rng(devices=[]):
            return saved_model(self.workload, self.weights, torch.device("cpu"))


def load(
    path: str | os.PathLike[str],
    *,
    checkpoint: str | int | None = None,
    workload: GivenWorkload = None,
) -> torch.nn.Module:
    """The model of a run, an export or a release, on the CPU and in evaluation mode.

    `checkpoint` is "last", "best" or a step: by default the last, and of a fine-tuning the best.
    Nothing that the files name is imported: a workload of your own must have been imported
    already, or be passed.
    """
    return open_saved(path, checkpoint, workload).model()


def load_workload(path: str | os.PathLike[str], *, workload: GivenWorkload = None) -> Workload:
    """The workload behind `load`'s model, with the `config` and `dataset` that it trained with."""
    return _restore(find_model(path).directory, workload)[0]


def open_saved(
    path: str | os.PathLike[str],
    checkpoint: str | int | None = None,
    workload: GivenWorkload = None,
) -> Saved:
    directory = (place := find_model(path)).directory
    restored, record = _restore(directory, workload)
    is_tuning = record.is_tuned and (directory / RECORD).exists()
    if checkpoint is None:
        checkpoint = "best" if is_tuning else "last"
    weights, step = find_weights(directory, checkpoint)
    if isinstance(restored, Tuned) and is_tuning:
        restored.choose_head(evaluation_at(directory, step))
    return Saved(restored, record, weights, step, place)


def _restore(directory: Location, given: GivenWorkload) -> tuple[Workload, RunRecord]:
    """The workload, with its config and dataset. Keys that it does not know are passed over."""
    given = import_workload(given) if isinstance(given, str) else given
    workload = None if given is None else as_workload(given)
    record = read_record(directory, workload)
    workload = workload or instantiate(known_workload(record.workload))
    if record.is_tuned and not isinstance(workload, Tuned):
        workload = Tuned(workload)
    if record.is_tuned and is_release(directory):
        record.dataset = as_tuned_release(record)
    groups = settings_groups(workload)
    known = schema_of(groups)
    stored = {key: value for key, value in record.settings.items() if key in known}
    workload.config = merge(record.workload, groups, [Layer(stored, str(directory))])
    workload.dataset = record.dataset
    return workload, record
