"""What each tracker's own client reads back: the runs it knows, and (step, value) by name."""

import json
import os
import subprocess
import sys
from pathlib import Path

SECRETS = {"WANDB_API_KEY": "5ec2e7" * 6 + "abcd", "MLFLOW_TRACKING_TOKEN": "token-91c4e07b"}
NAMES = ["train/lr", "train/loss", "valid/loss"]
_MLFLOW = """
import json, sys
from mlflow.tracking import MlflowClient

client = MlflowClient(sys.argv[1])
runs = client.search_runs([client.get_experiment_by_name("orchestra").experiment_id])
print(json.dumps([
    {
        "status": run.info.status,
        "params": run.data.params,
        "curves": {
            name: [[m.step, m.value] for m in client.get_metric_history(run.info.run_id, name)]
            for name in run.data.metrics
        },
    }
    for run in runs
]))
"""


def from_tensorboard(directory):
    """With nothing purged, so a step that was written twice shows twice."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(str(directory), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {
        name: [[point.step, point.value] for point in reader.Scalars(name)]
        for name in reader.Tags()["scalars"]
    }


def from_wandb(*directories):
    """Offline, each command leaves a directory, and `wandb sync` joins those with one id."""
    ids, rows = set(), []
    for part in (part for one in directories for part in sorted(Path(one).glob("offline-run-*"))):
        arguments = ["leet", "history", "--keys", "train/*,valid/*", "--limit", "1000", part]
        history = _json("-m", "wandb", *arguments)
        ids.add(history["run_id"])
        rows += history["rows"]
    places = [row["_step"] for row in rows]
    assert places == sorted(set(places))
    curves = {
        name: [[row[f"{name[:5]}/step"], row[name]] for row in rows if name in row]
        for name in NAMES
    }
    return ids, curves


def from_mlflow(directory):
    return _json("-c", _MLFLOW, Path(directory).as_uri())


def _json(*arguments):
    environment = {**os.environ, "MLFLOW_ALLOW_FILE_STORE": "true"}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)
