"""MLflow, at `MLFLOW_TRACKING_URI`, or else in `mlruns/` beside the run."""

import os
import re
from collections.abc import Sequence
from itertools import count

from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking import MlflowClient

from orchestra.runs.journal import SPLITS, Record
from orchestra.runs.trackers.base import Client, named_scalars

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MOST_METRICS, _MOST_PARAMS, _LONGEST_PARAM, _LONGEST_NAME = 900, 100, 500, 250
_SENT = "orchestra.sent."


class Tracker(Client):
    def open(self) -> str:
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        uri = os.environ.get("MLFLOW_TRACKING_URI") or (self.run.parent / "mlruns").local().as_uri()
        self._store = MlflowClient(uri)
        tracked = self._earlier_run() or self._new_run()
        self._id = self.bookmark.id = tracked.info.run_id
        self.bookmark.sent = {s: int(tracked.data.tags.get(_SENT + s, 0)) for s in SPLITS}
        self.bookmark.save()
        self._store.update_run(self._id, status="RUNNING")
        # A parameter cannot be changed, so it keeps the value that the run began with.
        params = [
            Param(_allowed(key), str(value)[:_LONGEST_PARAM])
            for key, value in self.settings.items()
            if _allowed(key) not in tracked.data.params
        ]
        for start in range(0, len(params), _MOST_PARAMS):
            self._store.log_batch(self._id, params=params[start : start + _MOST_PARAMS])
        return f"run {self._id} at {uri}"

    def send(self, records: Sequence[Record]) -> None:
        metrics: list[Metric] = []
        reached: dict[str, int] = {}
        for record in records:
            named = named_scalars(_without_clashes(record))
            own = {_allowed(name): value for name, value in named.items()}
            if len(metrics) + len(own) > _MOST_METRICS:
                self._log(metrics, reached)
                metrics = []
            stamp, step = round(record["time"] * 1000), record["step"]
            metrics += [Metric(name, value, stamp, step) for name, value in own.items()]
            reached[record["split"]] = step
        self._log(metrics, reached)

    def close(self, status: str) -> None:
        self._store.set_terminated(self._id, _STATUSES[status])

    def _log(self, metrics: list[Metric], reached: dict[str, int]) -> None:
        """The steps travel with their metrics, so the store itself knows what it has."""
        tags = [RunTag(_SENT + split, str(step)) for split, step in reached.items()]
        for start in range(0, len(metrics), _MOST_METRICS):
            end = start + _MOST_METRICS
            last_tags = tags if end >= len(metrics) else []
            self._store.log_batch(self._id, metrics[start:end], tags=last_tags, synchronous=True)

    def _earlier_run(self) -> Run | None:
        if not self.bookmark.id:
            return None
        try:
            earlier = self._store.get_run(self.bookmark.id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        experiment = self._store.get_experiment(earlier.info.experiment_id)
        active = earlier.info.lifecycle_stage == experiment.lifecycle_stage == "active"
        return earlier if active else None

    def _new_run(self) -> Run:
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._named_experiment()
        return self._store.create_run(experiment, run_name=self.run.name)

    def _named_experiment(self) -> str:
        """A deleted experiment keeps its name, so its successor gets a number."""
        name = first = os.environ.get("MLFLOW_EXPERIMENT_NAME", "orchestra")
        numbers = count(2)
        while found := self._store.get_experiment_by_name(name):
            if found.lifecycle_stage == "active":
                return str(found.experiment_id)
            name = f"{first}-{next(numbers)}"
        return str(self._store.create_experiment(name))


def _without_clashes(record: Record, labels: bool = False) -> Record:
    """The file store takes a name for a path, so `recall/a` cannot stand beside `recall/a/b`."""
    renamed = {}
    for key, value in record.items():
        clashes = labels or any(key[: slash.start()] in record for slash in re.finditer("/", key))
        inner = _without_clashes(value, labels=True) if isinstance(value, dict) else value
        renamed[key.replace("/", "_") if clashes else key] = inner
    return renamed


def _allowed(name: str) -> str:
    """MLflow refuses a whole batch for one name such as `recall/CD4+ T`."""
    parts = [re.sub(r"[^\w. -]|^\.|^$", _spelled, part) for part in name.split("/")]
    return "/".join(parts)[:_LONGEST_NAME].rstrip("/")


def _spelled(sign: re.Match[str]) -> str:
    return {"+": "plus", "%": "pct"}.get(sign[0], "_")
