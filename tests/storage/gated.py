"""Jobs that halt in the middle of their work until a file named `go` is there."""

import os
from pathlib import Path

from tests.support import wait_until
from tests.workloads import Toy, ToySource


def halt(name):
    gates = Path(os.environ["GATES"])
    (gates / name).touch()
    wait_until((gates / "go").exists)


class Training(Toy):
    def step(self, model, batch):
        if batch.step == 3:
            halt("training")
        return super().step(model, batch)


class SpillingSource(ToySource):
    def read(self, piece, metadata):
        spill = self.workspace.spill("key", lambda folder: (folder / "rows").write_text("rows"))
        if piece[-1] == self.rows - 1:
            halt(f"preparing-{self.rows}")
        assert (spill / "rows").read_text() == "rows"
        yield from super().read(piece, metadata)


class Preparing(Toy):
    def source(self):
        return SpillingSource(self.config.data.rows, 3)
