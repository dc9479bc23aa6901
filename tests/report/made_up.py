"""Runs' files written directly, for histories too long or too odd to train."""

import json
import math
import shutil

from tests.support import ROOT

START = 1_800_000_000.0


def event(seconds, name, **fields):
    return {"time": START + seconds, "event": name, **fields}


def trained(step, seconds=None, **fields):
    wobble = math.sin(step * 12.9898)
    figures = {
        "loss": 1 + 3 / (1 + step / 5e4) + wobble / 20,
        "lr": 1e-3 / (1 + step / 1e5),
        "grad_norm": 1 + wobble / 3,
        "rows_per_s": 320 + 9 * wobble,
        "tokens_per_s": 32_000 + 900 * wobble,
    }
    time = START + (10 + step / 10 if seconds is None else seconds)
    return {"step": step, "split": "train", "time": time, **figures, **fields}


def evaluated(step, loss, seconds=None, **fields):
    time = START + (10 + step / 10 if seconds is None else seconds)
    return {"step": step, "split": "valid", "time": time, "loss": loss, "rows": 9, **fields}


def write_run(path, events, metrics):
    """The frozen run's record, with these journals."""
    unwanted = shutil.ignore_patterns("summary.json", "checkpoints")
    shutil.copytree(ROOT / "tests/formats/version-1/run", path, ignore=unwanted)
    for name, records in (("events", events), ("metrics", metrics)):
        with (path / f"{name}.jsonl").open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    return path
