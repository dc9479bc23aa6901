"""A researcher's session, run as cells inside their own `ray.init`. It prints what it saw."""

import json
import os
import runpy
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import ray
import ray.data
import torch

import orchestra

X = np.random.default_rng(0).normal(size=(400, 6))
LOCK, EVALUATIONS = threading.Lock(), []
SETTINGS = {"train.steps": 30, "eval.every": 10, "model.width": 12, "optim.schedule": "constant"}
FEW = {"train.steps": 2, "cluster.workers": 1}


@dataclass
class Sizes:
    width: int = 8


class Rows(orchestra.MetricState):
    def compute(self):
        return int(self.arrays["rows"]) * Normed.unit


class Normed(orchestra.Workload):
    model_settings, unit = Sizes, 1

    def source(self):
        return orchestra.ArraySource({"x": X})

    def model(self, dataset):
        width, nn = self.config.model.width, torch.nn
        return nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Linear(width, 6))

    def optimizer(self, groups):
        return torch.optim.RMSprop(groups, lr=0.01, momentum=0.5, foreach=False)

    def checks(self):
        return [orchestra.Check("my own", lambda device: f"fine on {device}")]

    def step(self, model, batch):
        error = (model(batch["x"]) - batch["x"]) ** 2
        doom = Path(self.config.run.storage, "doom")
        if batch.step == 14 and torch.distributed.get_rank() == 0 and doom.exists():
            doom.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": orchestra.Mean(error.sum(), error.numel()), "seen": Rows(rows=len(error))}

    def after_evaluation(self, step, metrics):
        with LOCK:
            EVALUATIONS.append([step, metrics["seen"], os.getpid()])
        return step == 20


class Table(Normed):
    def __init__(self, dataset):
        self.table = dataset

    def source(self):
        return self.table


def prepared(dataset, settings):
    try:
        blocks = orchestra.prepare(Table(dataset), settings)
    except orchestra.InputError as error:
        return str(error)
    return [blocks.path, blocks.dataset.rows, blocks.dataset.shapes, blocks.dataset.dtypes]


def session(address, storage, text, examples):
    ray.init(address)
    mine = ray.put("still here")
    common = {"run.storage": storage, "cluster.workers": 2}
    Path(storage, "doom").touch()
    seen = {"normed": vars(orchestra.pretrain(Normed, {**common, **SETTINGS}))}
    seen["evaluations"], seen["pid"] = list(EVALUATIONS), os.getpid()

    sys.argv[1:] = [f"{key}={value}" for key, value in common.items()]
    sys.argv += [f"data.path={text}", "train.steps=12", "train.batch_size=7", "log.every=1"]
    sys.argv += ["optim.warmup=0", "optim.schedule=constant"]
    seen["language"] = vars(
        runpy.run_path(f"{examples}/language_model.py", run_name="__main__")["run"]
    )

    file = Path(storage, "table.parquet")
    columns = {"x": X.reshape(-1, 2, 3).tolist(), "split": ["train", "valid"] * 200}
    pyarrow.parquet.write_table(pa.table(columns), file, row_group_size=50)
    seen["parquet"] = prepared(ray.data.read_parquet(file), common)
    common["cluster.address"] = "none"  # The nodes have been checked.
    for name, table, blocks in [
        ("recut", columns, 3),
        ("changed", {**columns, "x": (-X).reshape(-1, 2, 3).tolist()}, 1),
        ("copied", {"x": np.tile(X, (2, 1)).tolist()}, 3),
        ("ragged", {"words": [[1], [2, 3]]}, 1),
        ("ragged across blocks", {"words": [[1], [2, 3]]}, 2),
        ("missing", {"count": [1, None]}, 1),
        ("text", {"note": ["a"]}, 1),
    ]:
        seen[name] = prepared(
            ray.data.from_arrow(pa.table(table), override_num_blocks=blocks), common
        )
    seen["runs"] = [
        orchestra.pretrain(Table(ray.data.from_numpy(x).rename_columns(["x"])), common | FEW).path
        for x in (X, -X, X)
    ]
    seen["mine"] = ray.get(mine)
    print(json.dumps(seen))
