import sys
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import orchestra

X = np.random.default_rng(0).normal(size=(200, 6)).astype("float32")


class Plain(orchestra.Workload):
    def source(self):
        return orchestra.ArraySource({"x": X})

    def model(self, dataset):
        return torch.nn.Linear(6, 6)

    def step(self, model, batch):
        error = (model(batch["x"]) - batch["x"]) ** 2
        return {"loss": orchestra.Mean(error.sum(), error.numel())}


class Given(Plain):
    def __init__(self, source):
        self.given = source

    def source(self):
        return self.given


def stored(blocks, split="train"):
    """A split's columns as plain pyarrow reads them, rows flattened."""
    files = sorted(Path(str(blocks), split).glob("*.arrow"))
    table = pa.concat_tables(pa.ipc.open_file(file).read_all() for file in files)
    return {name: np.array(table[name].to_pylist()) for name in table.column_names}


class Notebook:
    """Cells run as IPython runs them: in a `__main__` that has no file."""

    def __init__(self, monkeypatch):
        main = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main)
        self.names = vars(main)
        self.run("import numpy as np, torch, orchestra")

    def run(self, cell):
        exec(compile(cell, "<cell>", "exec"), self.names)
        return self

    def __getitem__(self, name):
        return self.names[name]
