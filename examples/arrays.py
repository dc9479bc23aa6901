"""A model of your own on an array: fill in the hidden parts of spectra.

python examples/arrays.py [data.path=spectra.npy] [model.width=256] [KEY=VALUE ...]
"""

import sys
from dataclasses import dataclass

import numpy as np
from torch import nn

import orchestra


@dataclass
class ModelSettings:
    width: int = orchestra.setting(128, "Units in the hidden layer.", minimum=1)


def simulated_spectra(rows=4000, bins=64):
    peaks = np.random.default_rng(0).uniform(0, bins, (rows, 3, 1))
    return np.exp(-(((np.arange(bins) - peaks) / 4) ** 2)).sum(1)


class FillIn(orchestra.Workload):
    model_settings = ModelSettings

    def source(self):
        return orchestra.ArraySource({"x": self.config.data.path or simulated_spectra()})

    def model(self, dataset):
        bins, width = dataset.shapes["x"][0], self.config.model.width
        return nn.Sequential(nn.Linear(bins, width), nn.GELU(), nn.Linear(width, bins))

    def step(self, model, batch):
        x = batch["x"].float()
        hidden = batch.uniform(x.shape[1:]) < 0.15
        error = (model(x.masked_fill(hidden, 0)) - x) ** 2
        return {"loss": orchestra.Mean((error * hidden).sum(), hidden.sum())}

    def baseline(self, batch):
        x = batch["x"].float()
        hidden = batch.uniform(x.shape[1:]) < 0.15  # The same draw as in step.
        error = (x.mean(1, keepdim=True) - x) ** 2
        return {"row_mean": orchestra.Mean((error * hidden).sum(), hidden.sum())}


if __name__ == "__main__":
    settings = dict(word.split("=", 1) for word in sys.argv[1:])
    run = orchestra.pretrain(FillIn(), {"train.steps": 500, "optim.lr": 3e-3, **settings})
    print(run.path, run.summary["valid"])
