"""Small workloads for the core's tests. Their faults are their own: the product has no switches."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import orchestra


@dataclass
class ToyData:
    rows: int = 600
    pieces: int = 3


@dataclass
class ToyModel:
    dropout: float = 0.2
    batch_norm: bool = False


@dataclass
class ToyObjective:
    pause_s: float = 0.0
    eval_pause_s: float = 0.0
    trace: str | None = None
    """A directory in which each worker notes the rows that it is given."""


class ToySource(orchestra.Source):
    def __init__(self, rows, pieces):
        self.rows, self.count = rows, pieces

    def identity(self):
        return [self.rows, self.count]

    def pieces(self):
        return np.array_split(np.arange(self.rows), self.count)

    def read(self, piece, metadata):
        x = np.random.default_rng(piece[0]).normal(size=(len(piece), 4)).astype("float32")
        yield orchestra.Rows({"x": np.hstack([x, x * 2]), "number": piece})


class Toy(orchestra.Workload):
    """Fills in hidden values, with a number of targets that differs from row to row."""

    data_settings, model_settings, objective_settings = ToyData, ToyModel, ToyObjective

    def source(self):
        return ToySource(self.config.data.rows, self.config.data.pieces)

    def model(self, dataset):
        from torch import nn

        settings, layers = self.config.model, [nn.Linear(8, 32)]
        for _ in range(3):
            norm = nn.BatchNorm1d(32) if settings.batch_norm else nn.Identity()
            layers += [norm, nn.Tanh(), nn.Dropout(settings.dropout), nn.Linear(32, 32)]
        return nn.Sequential(*layers, nn.Linear(32, 8))

    def step(self, model, batch):
        objective = self.config.objective
        if objective.trace:
            note = [batch.step, batch.training, batch["number"].tolist()]
            with Path(objective.trace, str(os.getpid())).open("a") as file:
                file.write(json.dumps(note) + "\n")
        x = batch["x"]
        hidden = batch.uniform(x.shape[1:]) < 0.3
        error = (model(x.masked_fill(hidden, 0)) - x)[hidden] ** 2
        time.sleep(objective.pause_s if batch.training else objective.eval_pause_s)
        return {"loss": orchestra.Mean(error.sum(), hidden.sum())}


def traced_rows(directory, training=True):
    """The rows given out at each step, over all workers, repeats included."""
    rows = {}
    for path in Path(directory).iterdir():
        for step, was_training, numbers in map(json.loads, path.read_text().splitlines()):
            if was_training == training:
                rows.setdefault(step, []).extend(numbers)
    return {step: sorted(numbers) for step, numbers in rows.items()}
