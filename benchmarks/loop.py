"""Steps a second on two workers and on one, beside torchrun, Ray Train and Lightning.

All are started, and then take turns of a second or so while the others' processes are stopped.
So each meets the same machine, and pays for its own daemons.
"""

import json
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import orchestra
from benchmarks.harness import Row, above, alternate, at_least, below
from benchmarks.jobs import Job
from benchmarks.trainers import LOG_EVERY, NOTES, WORKER_COUNT, WORKERS
from orchestra.blocks.loader import Reader
from orchestra.blocks.manifest import Manifest
from orchestra.storage import Location
from tests.support import journal

ROUNDS, TURN_S, ALONE_S, WARM_STEPS = 16, 1.0, 10.0, 5
SETTINGS = {
    "workload": "benchmarks.trainers:Timed",
    "data.path": "sample:genome/NC_008253.fna.gz",
    "data.valid_fraction": 0,
    "train.steps": 1_000_000,
    "train.precision": "fp32",
    "train.compile": False,
    "optim.name": "adamw",
    "optim.lr": 1e-3,
    "optim.warmup": 100,
    "optim.schedule": "constant",
    "cluster.device": "cpu",
    "log.every": LOG_EVERY,
}
# A recipe, the rows of a batch, and the steps between checkpoints: about five seconds' worth.
MODELS = {"HyenaDNA tiny": ("hyenadna", 8, 20), "the demo's model": ("demo", 16, 150)}
PEERS = {
    "torchrun": ("Bare torchrun DDP, data in RAM", None),
    "bare-ray-train": ("Bare DDP, started by Ray Train", at_least(0.98)),
    "lightning": ("Lightning", above(1)),
    "ray-train": ("Ray Train and Ray Data", above(1)),
}


class Contender:
    def __init__(self, job, notes):
        self.job, self._notes = job, notes
        job.wait_for(lambda: len(self._times()) > WARM_STEPS)
        job.pause()

    def turn(self):
        """Steps a second, over the whole steps of one turn, less the first."""
        before = len(self._times()) + 1
        self.job.resume()
        time.sleep(TURN_S)
        times = self.job.wait_for(lambda: len(new := self._times()[before:]) > 2 and new)
        self.job.pause()
        return (len(times) - 1) / (times[-1] - times[0])

    def _times(self):
        lines = self._notes.read_text().split("\n")[:-1] if self._notes.exists() else []
        return list(map(float, lines))


def start(folder, recipe, settings, peers, stack):
    prepared = orchestra.prepare(recipe, {**settings, "cluster.address": "none"})
    reader = Reader(Manifest.read(Location.of(prepared.path)), "train")
    rows = np.arange(prepared.dataset.rows["train"])
    np.save(folder / "tokens.npy", reader.gather(rows)["tokens"])
    (folder / "job.json").write_text(json.dumps([recipe, settings]))
    commands = {name: ["benchmarks.trainers", name, folder] for name in peers}
    commands["orchestra"] = ["orchestra", "pretrain", recipe]
    commands["orchestra"] += [f"{key}={value}" for key, value in settings.items()]
    contenders = {}
    for name, words in commands.items():
        notes = folder / f"{name}.steps"
        variables = {NOTES: str(notes), WORKER_COUNT: str(settings["cluster.workers"])}
        job = stack.enter_context(Job("-m", *words, **variables))
        contenders[name] = Contender(job, notes)
    return contenders


def workers_of(run):
    return {event["pid"] for event in journal(run, event="worker_started")}


def overhead_s(job, run):
    """The CPU time so far of the driver and of Ray: of everything but the workers."""
    workers = workers_of(run)
    return sum(sum(one.cpu_times()[:2]) for one in job.processes() if one.pid not in workers)


def costs(model, job, run):
    """Over a stretch that is not interrupted, and holds a checkpoint."""
    before, since = overhead_s(job, run), time.time()
    job.resume()
    time.sleep(ALONE_S)

    def stretch():
        records = [r for r in journal(run, "metrics", split="train") if r["time"] > since]
        return any(record["save_wait_s"] for record in records[1:]) and records

    first, *records = job.wait_for(stretch)
    seconds = records[-1]["time"] - first["time"]
    overhead = 100 * (overhead_s(job, run) - before) / (time.time() - since)
    yield Row(f"The driver and Ray's daemons, {model}", "% of a core", [overhead])
    for what, key in {"data": "data_wait_s", "checkpoints": "save_wait_s"}.items():
        share = 100 * sum(record[key] for record in records) / seconds
        yield Row(f"Waiting for {what}, {model}", "% of the time", [share], target=below(1))


@contextmanager
def contending(model, workers, peers):
    recipe, batch_size, every = MODELS[model]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        settings = {**SETTINGS, "run.storage": scratch, "run.name": "run"}
        settings |= {"train.batch_size": batch_size, "checkpoint.every": every}
        settings |= {"train.micro_batch_size": batch_size // workers, "cluster.workers": workers}
        yield start(Path(scratch), recipe, settings, peers, stack), (run := Path(scratch, "run"))
        if faults := journal(run, event="fault"):
            raise RuntimeError(f"Orchestra's run was not undisturbed: {faults[0]}")


def compare(model, rounds):
    with contending(model, WORKERS, PEERS) as (contenders, run):
        rates = alternate({name: one.turn for name, one in contenders.items()}, rounds)
        for name, (beside, target) in PEERS.items():
            yield Row(
                f"Training {model}", "steps/s", rates["orchestra"], beside, rates[name], target
            )
        yield from costs(model, contenders["orchestra"].job, run)
    with contending(model, 1, ["torchrun"]) as (contenders, _):
        rates = alternate({name: one.turn for name, one in contenders.items()}, rounds)
    what, beside = f"Training {model} on one worker, with a core to spare", PEERS["torchrun"][0]
    yield Row(what, "steps/s", rates["orchestra"], beside, rates["torchrun"], at_least(0.98))


def rows(quick):
    for model in list(MODELS)[-1:] if quick else MODELS:
        yield from compare(model, 1 if quick else ROUNDS)
