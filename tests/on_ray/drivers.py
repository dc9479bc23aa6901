"""A real `orchestra pretrain` process, and the harm that tests do to it from outside."""

import json
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.ddp import train_on_processes
from tests.support import ROOT, command_line, final_weights, journal, wait_until
from tests.workloads import Toy, ToyModel

STEPS = 300
SETTINGS = {"train.steps": STEPS, "model.batch_norm": True, "log.every": 1}


@dataclass
class Ballasted(ToyModel):
    ballast: int = 0
    """Frozen values, which make a checkpoint take long enough to be interrupted."""


class Paced(Toy):
    """Slow while the file `slow` is in storage, so that a run cannot end before its faults."""

    model_settings = Ballasted

    def model(self, dataset):
        model = super().model(dataset)
        model.ballast = torch.nn.Parameter(torch.zeros(self.config.model.ballast), False)
        return model

    def step(self, model, batch):
        storage = Path(self.config.run.storage)
        if (storage / "slow").exists():
            if not batch.training:
                (storage / "evaluating").touch()
            time.sleep(0.1 if batch.training else 1)
        return super().step(model, batch)


def undisturbed_weights(storage, workers, settings=None):
    trial = train_on_processes(Paced(), {**SETTINGS, **(settings or {})}, workers, storage / "calm")
    return final_weights(trial.run)


class Driver:
    def __init__(self, storage, settings, workload=Paced, env=None, preexec_fn=None, base=SETTINGS):
        self.run = storage / "run"
        self._slow, self._errors = storage / "slow", storage / "stderr"
        name = f"{workload.__module__}:{workload.__name__}"
        given = {
            "workload": name,
            "run.storage": storage,
            "run.name": "run",
            **base,
            **settings,
        }
        self._command = command_line("pretrain", "--json", settings=given)
        self._environment = {**os.environ, **(env or {})}
        self._preexec_fn = preexec_fn
        self._slow.touch()
        self.start()

    def start(self):
        with self._errors.open("a") as errors:
            self.process = subprocess.Popen(
                self._command,
                cwd=ROOT,
                env=self._environment,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
                preexec_fn=self._preexec_fn,
            )

    @property
    def errors(self):
        return self._errors.read_text()

    def events(self, name, **match):
        return journal(self.run, event=name, **match)

    def wait(self, condition):
        def met():
            assert self.process.poll() is None, self.errors
            return condition()

        return wait_until(met)

    def training(self, group, steps=3):
        """Wait until the group of that number has made some steps. Gives its workers by rank."""
        started = self.wait(lambda: self.events("group_started")[group - 1 :])[0]

        def new_steps():
            records = journal(self.run, "metrics", split="train")
            return sum(record["time"] > started["time"] for record in records)

        def workers():
            return [e for e in self.events("worker_started") if e["time"] > started["time"]]

        self.wait(lambda: len(workers()) >= started["workers"] and new_steps() >= steps)
        return sorted(workers()[: started["workers"]], key=lambda worker: worker["rank"])

    def kill_driver(self):
        self.process.kill()
        self.process.communicate()

    def finish(self, status=0):
        self._slow.unlink(missing_ok=True)
        output, _ = self.process.communicate(timeout=300)
        assert self.process.returncode == status, self.errors
        return json.loads(output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.kill_driver()


def kill(*workers, number=signal.SIGKILL):
    for worker in workers:
        os.kill(worker["pid"], number)


def flip_a_byte(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        (byte,) = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def logged_steps(run, split="train"):
    return [record["step"] for record in journal(run, "metrics", split=split)]
