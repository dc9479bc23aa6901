"""The verb `runs`: the runs in a storage, and how they differ."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from orchestra.config.schema import RunSettings
from orchestra.errors import InputError, OrchestraError
from orchestra.runs.checkpoints import evaluations
from orchestra.runs.differences import differences
from orchestra.runs.journal import EVENTS, MIX_SINCE, ranks
from orchestra.runs.record import RECORD, RunRecord, runs_named
from orchestra.runs.summary import current_status
from orchestra.storage import Location

_AT_ONCE = 8


def list_runs(storage: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """What `orchestra runs --json` prints. The default is that of `run.storage`."""
    place = existing_storage(storage)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        runs = [run for run in pool.map(_describe, runs_named(place, r"[^.].*")) if run]
    for run, own in zip(runs, differences([run["settings"] for run in runs]), strict=True):
        run["settings"] = own
    return {"path": str(place), "runs": runs}


def existing_storage(storage: str | os.PathLike[str] | None) -> Location:
    place = Location.of(str(RunSettings().storage) if storage is None else storage)
    if (place / RECORD).exists():
        raise InputError(f"{place} is a run. Give the directory that holds it: {place.parent}")
    is_there = place.exists() if place.is_remote else os.path.isdir(place.uri)
    if storage is not None and not is_there:
        raise InputError(f"There is no directory {place}. Give what the runs had as run.storage.")
    return place


def _describe(run: Location) -> dict[str, Any] | None:
    if not ((run / RECORD).exists() or (run / EVENTS).exists()):
        return None
    fields: dict[str, Any] = {"name": run.name, "path": str(run), "status": "unreadable"}
    fields |= {"step": None, "steps": None, "best_loss": None, "bytes": 0, "settings": {}}
    try:
        fields["bytes"] = sum(file.size for one in run.children(True) for file in one.walk())
        found = evaluations(run)
        since = max((one.get(MIX_SINCE, 0) for one in found), default=0)
        losses = [loss for step, (_, loss) in ranks(found).items() if step >= since]
        settings = RunRecord.read(run).settings if (run / RECORD).exists() else {}
        summary = current_status(run)
    except OrchestraError as error:
        return {**fields, "error": str(error)}
    fields |= {key: summary[key] for key in ("status", "step", "steps")}
    return {**fields, "best_loss": min(losses, default=None), "settings": settings}
