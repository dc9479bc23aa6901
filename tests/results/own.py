"""Workloads of a user's own, for `evaluate`, `embed` and `probe`."""

import os
import signal
from pathlib import Path

import numpy as np
import torch

import orchestra


class Plain(orchestra.Workload):
    def source(self):
        return orchestra.ArraySource({"x": self.config.data.path})

    def model(self, dataset):
        return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 4))

    def step(self, model, batch):
        error = (model(batch["x"]) - batch["x"]) ** 2
        return {"loss": orchestra.Mean(error.sum(), error.numel())}


class Embeds(Plain):
    def embed(self, model, batch):
        return model[0](batch["x"])


class FindsItsOwn(Embeds):
    def source(self):
        return orchestra.ArraySource({"x": points(30)})


class Unpooled(Plain):
    def embed(self, model, batch):
        return model[0](batch["x"])[:, None]


class FitsTwoRows(Embeds):
    def embed(self, model, batch):
        if len(batch.ids) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().embed(model, batch)


class LosesAWorker(Embeds):
    """The first worker to reach row 20 is killed. Each vector ends in its worker's process id."""

    def embed(self, model, batch):
        mark = Path(self.config.data.path).with_suffix(".killed")
        if 20 in batch.ids and not mark.exists():
            mark.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        vectors = super().embed(model, batch)
        return torch.nn.functional.pad(vectors, (0, 1), value=os.getpid())


def points(count):
    return np.random.default_rng(count).normal(size=(count, 4)).astype(np.float32)


def trained(kind, folder):
    np.save(folder / "x.npy", points(40))
    settings = {"run.storage": folder / "runs", "cluster.address": "none", "train.steps": 2}
    path = {} if kind is FindsItsOwn else {"data.path": folder / "x.npy"}
    return orchestra.pretrain(kind(), settings | path | {"train.batch_size": 8}).path
