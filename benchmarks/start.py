"""From a command to its first step on two workers, with the blocks ready and no Ray running."""

import secrets
import tempfile
from functools import partial
from pathlib import Path

import orchestra
from benchmarks.harness import Row, alternate, at_most
from benchmarks.jobs import Job
from tests.support import journal


def orchestra_s(module, storage):
    run = storage / secrets.token_hex(4)
    settings = [f"run.storage={storage}", f"run.name={run.name}", "log.every=1"]
    with Job("-m", module, "pretrain", "demo", *settings) as job:
        first = job.wait_for(lambda: journal(run, "metrics", split="train"))[0]
    if bool(journal(run, event="node_checked")) != (module == "orchestra"):
        raise RuntimeError(f"{module} did not do with the node checks what it is meant to")
    return first["time"] - job.started


def ray_train_s(storage):
    file = storage / secrets.token_hex(4)
    with Job("-m", "benchmarks.minimal_ray_train", file) as job:
        return float(job.wait_for(lambda: file.exists() and file.read_text())) - job.started


def rows(quick):
    with tempfile.TemporaryDirectory() as scratch:
        storage = Path(scratch)
        orchestra.prepare("demo", {"run.storage": storage, "cluster.address": "none"})
        contenders = {
            "unchecked": partial(orchestra_s, "benchmarks.unchecked", storage),
            "ours": partial(orchestra_s, "orchestra", storage),
            "peer": partial(ray_train_s, storage),
        }
        times = alternate(contenders, 1 if quick else 3)
    what = "Command to first step of `demo`, checks on"
    yield Row(what, "s", times["ours"], "A minimal Ray Train script", times["peer"], at_most(0.6))
    added = [on - off for on, off in zip(times["ours"], times["unchecked"], strict=True)]
    yield Row("What the node checks add to that", "s", added, target=at_most(5))
