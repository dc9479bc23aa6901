"""What a killed worker costs: Orchestra beside stock Ray Train and torchrun.

A worker gets SIGKILL 25 steps after a checkpoint.
"""

import os
import signal
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from benchmarks.harness import Row, at_most
from benchmarks.jobs import Job
from benchmarks.restart_launchers import CHECKPOINT_EVERY
from tests.ray_nodes import LocalCluster
from tests.support import journal, wait_until

PEERS = {
    "ray-train": ("Ray Train, with its defaults", at_most(1)),
    "torchrun": ("`torchrun --max-restarts`", None),
}
PHASES = {"checkpoint": "a survivor has saved", "worker_started": "new workers are up"}


def begun_steps(directory):
    path = Path(directory, "steps")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(int(step), int(pid), float(when)) for step, pid, when in map(str.split, lines)]


def kill_one(directory):
    """The time of the kill, the steps lost, and the seconds until a step is completed again."""
    start = wait_until(lambda: begun_steps(directory))[-1][0]
    target = (start // CHECKPOINT_EVERY + 2) * CHECKPOINT_EVERY + CHECKPOINT_EVERY // 2
    wait_until(lambda: begun_steps(directory)[-1][0] >= target)
    before = begun_steps(directory)
    old = {pid for _, pid, _ in before}
    os.kill(before[-1][1], signal.SIGKILL)
    killed = time.time()

    def second_step():
        new = [note for note in begun_steps(directory) if note[1] not in old]
        return next((note for note in new if note[0] > new[0][0]), None)

    step, _, when = wait_until(second_step)
    last_pids = {pid for _, pid, _ in before[-4:]}
    interrupted = max(step for step, pid, _ in begun_steps(directory) if pid in last_pids)
    return killed, interrupted - (step - 1), when - killed


def measure(launcher, kills):
    """The times of the kills, the steps that each lost, its seconds, and Orchestra's events."""
    with (
        tempfile.TemporaryDirectory() as directory,
        nullcontext() if launcher == "torchrun" else LocalCluster(cpus=2) as cluster,
        Job(
            *("-m", "benchmarks.restart_launchers", launcher, directory),
            **({"RAY_ADDRESS": cluster.address} if cluster else {}),
        ) as job,
    ):
        job.wait_for(lambda: begun_steps(directory))
        results = [kill_one(directory) for _ in range(kills)]
        return *zip(*results, strict=True), journal(Path(directory, "run"))


def rows(quick):
    kills = 1 if quick else 2
    killed, lost, seconds, events = measure("orchestra", kills)
    yield Row("Steps lost to a killed worker", "steps", lost, target=at_most(0))
    for name, meaning in PHASES.items():
        times = [event["time"] for event in events if event["event"] == name]
        after = [min(when for when in times if when > kill) - kill for kill in killed]
        yield Row(f"From the kill until {meaning}", "s", after)
    for launcher, (beside, target) in PEERS.items():
        _, their_lost, theirs, _ = measure(launcher, kills)
        yield Row("From the kill to the next completed step", "s", seconds, beside, theirs, target)
        yield Row("Steps lost to it", "steps", lost, beside, their_lost)
