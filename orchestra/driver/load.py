"""The verb `load`: a run's model, with no Ray and no data."""

from __future__ import annotations

import os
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
from orchestra.driver.settings import as_workload
from orchestra.runs.checkpoints import checkpoint_to_load
from orchestra.runs.record import RunRecord
from orchestra.storage import Location

if TYPE_CHECKING:
    import torch


def load(
    path: str | os.PathLike[str],
    checkpoint: str | int = "last",
    workload: Workload | type[Workload] | str | None = None,
) -> torch.nn.Module:
    """A run's model on the CPU, in evaluation mode. `checkpoint` is "last", "best" or a step.

    Nothing that the run's files name is imported. A workload of your own must have been imported
    already, or be passed.
    """
    import torch

    from orchestra.training.forward import build_model
    from orchestra.training.weights import load_weights

    run = Location.of(path)
    restored = restore_workload(RunRecord.read(run), workload)
    chosen = checkpoint_to_load(run, checkpoint)
    with torch.random.fork_rng(devices=[]):
        model = build_model(restored, torch.device("cpu"))
    load_weights(model, chosen)
    return model.eval()


def restore_workload(record: RunRecord, given: Workload | type[Workload] | str | None) -> Workload:
    """The run's workload, with its config and dataset."""
    if given is None:
        workload = instantiate(known_workload(record.workload))
    else:
        workload = as_workload(import_workload(given) if isinstance(given, str) else given)
    groups = settings_groups(workload)
    known = {
        key for name, kind in (CORE_GROUPS | groups).items() for key, _ in describe(name, kind)
    }
    stored = {key: value for key, value in record.settings.items() if key in known}
    workload.config = merge(record.workload, groups, [Layer(stored)])
    workload.dataset = record.dataset
    return workload
