"""Whole commands, as a user gives them."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import orchestra
from benchmarks.accept import models
from benchmarks.accept.lines import SKIPPED, Line, require
from orchestra.runs.progress import size

_SMALL = {"model.width": 32, "model.layers": 1, "data.length": 64, "train.batch_size": 16}
RESUMED = {
    "hyenadna": {"model.dropout": 0.1, "train.steps": 400},
    "caduceus": {
        "model.architecture": "caduceus-ps",
        "train.micro_batch_size": 8,
        "train.steps": 150,
    },
}
_GENOME_STEPS = {"hyenadna": 600, "caduceus": 40}


def records(run, name, **match):
    path = Path(run, f"{name}.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [one for one in map(json.loads, lines) if match.items() <= one.items()]


def final_weights(run):
    summary = json.loads(Path(run, "summary.json").read_text())
    return Path(run, f"checkpoints/step-{summary['step']}/model.safetensors").read_bytes()


@contextmanager
def started(settings):
    """`orchestra pretrain demo`, once it has made some steps. Gives its process and its run."""
    words = [f"{key}={value}" for key, value in settings.items()]
    run = Path(settings["run.storage"], settings["run.name"])
    command = [sys.executable, "-m", "orchestra", "pretrain", "demo", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            while not records(run, "metrics"):
                require(process.poll() is None, process.poll() and process.stdout.read()[-2000:])
                time.sleep(0.02)
            yield process, run
        finally:
            process.kill()


def node_checks(machine):
    found = orchestra.doctor(None, machine.settings("doctor"))
    checks = [check for node in found["nodes"] for check in node["checks"]]
    troubles = [f"{one['name']}: {one['detail']}" for one in checks if one["status"] != "pass"]
    require(found["ok"], troubles)
    yield Line("Node checks", "; ".join([f"{len(checks) - len(troubles)} pass", *troubles]))


def demos(machine):
    """The loop, the loader and the evaluation of each kind of data. Dropout would differ."""
    exact = {"train.steps": 20 if machine.gpus else 3, "train.precision": "fp32", "log.every": 1}
    exact |= {"model.dropout": 0, "eval.max_rows": 16}
    for recipe in ("demo", "demo-audio", "demo-expression"):
        losses = []
        for number, device in enumerate((machine.device.type, "cpu")):
            place = machine.settings(f"{recipe} {number}") | {"cluster.device": device}
            run = orchestra.pretrain(recipe, place | exact)
            losses.append(torch.tensor([one["loss"] for one in records(run, "metrics")]))
        error = float((losses[0] / losses[1] - 1).abs().max())
        require(error <= 1e-3, f"{recipe}'s losses are off by {error:.0e}")
        yield Line(f"Training {recipe} against the CPU", f"losses off by {error:.0e}")


def resume(machine, name):
    settings = _SMALL | RESUMED[name] | {"train.deterministic": True, "eval.max_rows": 16}
    settings |= {"log.every": 1}
    broken = machine.settings(f"stopped {name}") | settings
    with started(broken) as (process, run):
        process.send_signal(signal.SIGINT)
        output = process.communicate()[0]
        require(process.returncode == 4, output[-2000:])
    step = records(run, "events", event="ended")[-1]["step"]
    resumed = orchestra.pretrain("demo", broken)
    whole = orchestra.pretrain("demo", machine.settings(f"whole {name}") | settings)
    require(step > 0 and resumed.summary["steps_lost"] == 0, "steps were lost")
    require(final_weights(resumed) == final_weights(whole), "the weights differ")
    yield Line(f"Ctrl-C and resume, {name}", f"stopped at step {step}; identical weights")


def on_ray(machine):
    if not find_spec("ray"):
        yield Line("On Ray", "Ray is not installed", SKIPPED)
        return
    workers = min(2, machine.gpus or 2)
    settings = machine.settings("on ray") | _SMALL | {"train.steps": 600, "checkpoint.every": 10}
    settings |= {"cluster.address": "local", "cluster.workers": workers, "log.every": 20}
    with started(settings) as (process, run):
        os.kill(records(run, "events", event="worker_started", rank=0)[0]["pid"], signal.SIGKILL)
        output = process.communicate()[0]
        require(process.returncode == 0, output[-2000:])
    summary = json.loads((run / "summary.json").read_text())
    kinds, lost = [fault["kind"] for fault in summary["faults"]], summary["steps_lost"]
    require(kinds == ["worker_died"] and (workers == 1 or not lost), f"{kinds}, {lost} steps lost")
    cost = f"{summary['faults'][0]['cost_s']:.0f} s, steps lost: {lost}"
    yield Line(f"On Ray, 1 of {workers} workers killed", cost)
    if workers == 1:
        yield Line("On Ray, with two GPUs", "there is only one", SKIPPED)


class Greedy(orchestra.Workload):
    """Each row takes a fifth of the device; on a CPU, more than three take all there could be."""

    def source(self):
        return orchestra.ArraySource({"x": np.random.default_rng(0).random((200, 4), "float32")})

    def model(self, dataset):
        return torch.nn.Linear(4, 4)

    def step(self, model, batch):
        x = batch["x"]
        if x.is_cuda:
            x.new_empty(len(x), torch.cuda.mem_get_info()[1] // 5 // x.itemsize)
        elif len(x) > 3:
            x.new_empty(1 << 50)
        return {"loss": orchestra.Mean((model(x) - x).square().sum(), x.numel())}


def out_of_memory(machine):
    sizes = {}
    for asked in (16, "auto"):
        settings = {"train.steps": 3, "train.batch_size": 16, "train.micro_batch_size": asked}
        run = orchestra.pretrain(Greedy(), machine.settings(f"greedy {asked}") | settings)
        groups = records(run, "events", event="group_started")
        sizes[asked] = [group["micro_batch_size"] for group in groups]
        kinds = {fault["kind"] for fault in run.summary["faults"]}
        require(run.summary["status"] == "finished" and kinds <= {"out_of_memory"}, kinds)
    require(len(sizes[16]) > 1, "memory never ran out")
    # On a CPU nothing foretells it.
    require(len(sizes["auto"]) == 1 or not machine.gpus, f"auto tried {sizes['auto']}")
    tried = ", ".join(map(str, sizes[16]))
    yield Line("Out of memory", f"halved: {tried}; auto began with {sizes['auto'][0]}")


def genome(machine, recipe):
    """The published recipe, cut short, and compiled as `auto` has it for the whole run."""
    settings = machine.settings(recipe) | {"data.path": machine.genome, "eval.max_rows": 512}
    settings |= {"train.steps": _GENOME_STEPS[recipe], "train.compile": True}
    settings |= {"log.every": _GENOME_STEPS[recipe] // 10}
    if not machine.gpus:
        settings |= _SMALL | {"train.steps": 200, "optim.lr": 5e-3, "train.compile": False}
    expected = orchestra.estimate(recipe, settings)
    torch.compiler.reset()
    run = orchestra.pretrain(recipe, settings)
    summary, timed = run.summary, records(run, "metrics", split="train")[1:]
    loss, baseline = summary["valid"]["loss"], summary["valid"]["baselines"]["markov_0"]
    require(loss < baseline, f"the held-out loss {loss:.4f} is no better than {baseline:.4f}")
    require(not summary["faults"], summary["faults"])

    def median(name):
        return statistics.median(one[name] for one in timed) if name in timed[0] else None

    peak, rows = summary["peak_memory_bytes"], expected["micro_batch_size"]
    detail = f"loss {loss:.4f}, markov_0 {baseline:.4f}; {rows} rows at a time, {size(peak)}"
    plain = models.speed(machine, recipe, ["plain"])
    what = f"{recipe}, {summary['step']} steps"
    yield Line(what, detail, tokens_per_s=median("tokens_per_s"), mfu=median("mfu"), **plain)
    steps_per_s = median("rows_per_s") / orchestra.load_workload(run).config.train.batch_size
    ratios = expected["peak_memory_bytes"] / peak, expected["steps_per_s"] / steps_per_s
    yield Line(f"estimate {recipe}", "{:.2f}× the memory, {:.2f}× the speed".format(*ratios))
