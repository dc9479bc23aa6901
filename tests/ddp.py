"""The real training loop on plain `torch.distributed`, which starts in a fraction of Ray's time."""

import math
import multiprocessing
import operator
import pickle
import queue
import tempfile
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import cloudpickle

import orchestra
from orchestra.runs.settings import configure
from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.messages import (
    Beat,
    Begin,
    Evaluated,
    Failed,
    Measured,
    Plan,
    Quit,
    Trained,
)

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["orchestra.training.loop", "torch._dynamo"])


@dataclass
class Trial:
    run: Location
    reports: list
    """Each rank's reports."""

    def of(self, kind, rank=0):
        return [report for report in self.reports[rank] if isinstance(report, kind)]

    @property
    def records(self):
        """A record for each step, with its "loss" and "grad_norm"."""
        return [report.record for report in self.of(Trained)]

    @property
    def measured(self):
        """What each rank sent for the last evaluation."""
        return [self.of(Measured, rank)[-1] for rank in range(len(self.reports))]

    def valid(self, name="loss"):
        states = [part.metrics[name] for part in self.measured if part.rows]
        return reduce(operator.add, states).compute()

    @property
    def checkpoint(self):
        return Checkpoint.all_of(self.run)[-1]

    @property
    def weights(self):
        import safetensors.torch

        return safetensors.torch.load(self.checkpoint.read("model.safetensors"))


def train_on_processes(recipe, settings, workers, storage, resume=None, may_fail=False):
    """`settings` must give train.steps. `resume` is a Checkpoint. A failure ends every rank."""
    settings = {"log.every": 1, **settings, "run.storage": str(storage), "cluster.address": "none"}
    prepared = orchestra.prepare(recipe, settings)
    workload = configure(recipe, settings)
    workload.dataset, config = prepared.dataset, workload.config
    run = Path(tempfile.mkdtemp(dir=storage))
    size = config.train.micro_batch_size
    size = math.ceil(config.train.batch_size / workers) if size == "auto" else size
    plan = Plan(
        workload=workload,
        blocks=Location.of(prepared.path),
        run=Location.of(run),
        steps=config.train.steps,
        decay_steps=config.optim.decay_steps or config.train.steps,
        micro_batch_size=size,
        eval_micro_batch_size=size,
        precision="fp32" if config.train.precision == "auto" else config.train.precision,
        checkpoint=resume and resume.directory,
        evaluated_step=resume.step if resume else 0,
    )
    packed = cloudpickle.dumps(plan)
    ranks = [_CONTEXT.Process(target=_rank, args=(r, workers, packed)) for r in range(workers)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(300)
        process.kill()
    reports = [pickle.loads((run / f"reports-{rank}").read_bytes()) for rank in range(workers)]
    failures = [report.traceback for sent in reports for report in sent if type(report) is Failed]
    assert may_fail or not failures, "\n".join(failures)
    return Trial(plan.run, reports)


def _rank(rank, workers, packed):
    import torch.distributed as dist

    from orchestra.training.loop import work

    plan = pickle.loads(packed)
    sent, commands = [], queue.SimpleQueue()
    commands.put(Begin(plan))

    def answer(reports):
        sent.extend(report for report in reports if not isinstance(report, Beat))
        for report in reports:
            if isinstance(report, Measured):
                commands.put(Evaluated(report.step, report.step == plan.steps))
            elif isinstance(report, Failed):
                commands.put(Quit())

    dist.init_process_group("gloo", f"file://{plan.run}/store", rank=rank, world_size=workers)
    work(rank, workers, "cpu", "local", answer, commands.get)
    (plan.run / f"reports-{rank}").write_bytes(cloudpickle.dumps(sent))
