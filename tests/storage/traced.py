"""The genome workload, noting each row that it trains on where the test can see it."""

import json
import socket
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

from orchestra.workloads.genome.settings import GenomeObjective
from orchestra.workloads.genome.workload import Genome


@dataclass
class Tracing(GenomeObjective):
    trace: str = ""


class Traced(Genome):
    """Slow while the file `slow` is there, so that the run cannot end before its faults."""

    objective_settings = Tracing

    def step(self, model, batch):
        directory = Path(self.config.objective.trace)
        if batch.training and batch.step:
            rows = [zlib.crc32(row.numpy().tobytes()) for row in batch["tokens"]]
            with (directory / f"{socket.gethostname()}.jsonl").open("a") as file:
                file.write(json.dumps([batch.step, rows]) + "\n")
            time.sleep(0.5 * (directory / "slow").exists())
        return super().step(model, batch)


def notes(directory, host="*"):
    for path in Path(directory).glob(f"{host}.jsonl"):
        yield from map(json.loads, path.read_text().split("\n")[:-1])


def batches(directory):
    """Every row that any worker saw at each step, in any attempt."""
    seen = {}
    for step, rows in notes(directory):
        seen.setdefault(step, set()).update(rows)
    return seen
