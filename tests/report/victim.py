"""A genome run that meets a non-finite step and whose driver is killed between checkpoints."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil

import orchestra
from orchestra.workloads.genome.workload import Genome
from tests.support import journal, wait_until

CONTIG = '</script><img/src=x/onerror=alert(1)><b>chr1</b>&amp;"'
STEPS, NOT_FINITE, SAVED, KILLED = 40, 7, 20, 26


class Victim(Genome):
    def step(self, model, batch):
        run = Path(self.config.run.storage, self.config.run.name)
        if batch.training and batch.step == KILLED + 1 and "KILL_DRIVER" in os.environ:
            wait_until(lambda: journal(run, "metrics", step=KILLED))
            for name in self.config.log.trackers:
                wait_until(lambda name=name: f'"train": {KILLED}' in _bookmark(run, name))
            helpers = psutil.Process().children(recursive=True)
            print(*(helper.pid for helper in helpers), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        metrics = super().step(model, batch)
        if batch.training and batch.step == NOT_FINITE:
            return {"loss": orchestra.Mean(metrics["loss"].arrays["total"] * np.nan, 1)}
        return metrics


def _bookmark(run, name):
    path = run / "trackers" / f"{name}.json"
    return path.read_text() if path.exists() else ""


def write_genome(path):
    motif = "".join(np.random.default_rng(0).choice(list("ACGT"), 23))
    path.write_text(f">{CONTIG}\n>chr2\n{motif * 900}\n")


def settings(directory):
    return {
        "run.storage": str(directory),
        "run.name": "victim",
        "data.path": str(directory / "genome.fa"),
        "data.length": 33,
        "data.valid_fraction": 0.1,
        "model.width": 16,
        "model.layers": 1,
        "train.steps": STEPS,
        "train.batch_size": 8,
        "eval.every": 10,
        "log.every": 1,
        "cluster.address": "none",
    }


if __name__ == "__main__":
    orchestra.pretrain(Victim, {**settings(Path(sys.argv[1])), "log.trackers": sys.argv[2:]})
