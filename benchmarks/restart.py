"""What a killed worker and a lost node cost: beside stock Ray Train, torchrun and torchft.

The harm comes 25 steps after a checkpoint.
"""

import os
import signal
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.harness import Row, at_least, at_most, below
from benchmarks.jobs import Job
from benchmarks.restart_launchers import CHECKPOINT_EVERY
from tests.ray_nodes import LocalCluster, Nodes, kill_marked
from tests.support import wait_until

PEERS = {
    "ray-train": ("Ray Train, with its defaults", at_most(1)),
    "torchrun": ("`torchrun --max-restarts`", at_most(0.25)),
    "torchft": ("torchft, until its group is whole", None),
}
KILL_EVERY_S = 30.0
_NODE = "BENCHMARK_NODE"


def begun_steps(directory):
    path = Path(directory, "steps")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(int(step), int(pid), float(when)) for step, pid, when in map(str.split, lines)]


@contextmanager
def training(launcher, nodes=0):
    """With `nodes`, on so many of one CPU each. Gives the job's directory."""
    with ExitStack() as stack:
        directory, variables = stack.enter_context(tempfile.TemporaryDirectory()), {}
        if launcher in ("orchestra", "ray-train"):
            cluster = stack.enter_context(Nodes() if nodes else LocalCluster(cpus=2))
            for number in range(nodes):
                cluster.add(**{_NODE: f"{directory}/{number}"} if number else {})
            variables["RAY_ADDRESS"] = cluster.address
        words = "-m", "benchmarks.restart_launchers", launcher, directory
        stack.enter_context(Job(*words, **variables)).wait_for(lambda: begun_steps(directory))
        yield directory


def kill_process(pids):
    os.kill(pids[-1], signal.SIGKILL)


def kill_node(pids):
    """Not the head."""
    kill_marked(_NODE, max(psutil.Process(pid).environ().get(_NODE, "") for pid in pids))


def strike(directory, harm):
    """The steps lost, the seconds until a new process has made a step, and the longest pause."""
    start = begun_steps(directory)[-1][0]
    target = (start // CHECKPOINT_EVERY + 2) * CHECKPOINT_EVERY + CHECKPOINT_EVERY // 2
    wait_until(lambda: begun_steps(directory)[-1][0] >= target)
    before = begun_steps(directory)
    old, current = ({pid for _, pid, _ in notes} for notes in (before, before[-6:]))
    killed = time.time()
    harm(sorted(current))

    def second_step():
        # Step 0 is a rehearsal, or torchft's before it has caught up.
        new = [note for note in begun_steps(directory) if note[0] and note[1] not in old]
        return next((note for note in new if note[0] > new[0][0]), None)

    step, _, when = wait_until(second_step, 600)
    notes = begun_steps(directory)[len(before) - 1 :]
    interrupted = max(step for step, pid, _ in notes if pid in current)
    pause = max(later[2] - earlier[2] for earlier, later in pairwise(notes))
    return interrupted - (step - 1), when - killed, pause


def kept_percent(directory, kills):
    """The share of the time that is not spent getting back to the step at which a kill came."""
    started, lost_s = time.time(), 0.0
    for _ in range(kills):
        step, pid, began = begun_steps(directory)[-1]
        kill_process([pid])
        time.sleep(KILL_EVERY_S)
        notes = begun_steps(directory)
        old = {pid for _, pid, when in notes if when <= began}
        lost_s += min(when for at, pid, when in notes if at > step and pid not in old) - began
    return 100 * (1 - lost_s / (time.time() - started))


def rows(quick):
    def measure(launcher, directory):
        kills = 1 if quick else 5 if launcher == "orchestra" else 3
        return zip(*(strike(directory, kill_process) for _ in range(kills)), strict=True)

    with training("orchestra") as directory:
        lost, seconds, _ = measure("orchestra", directory)
        kept = kept_percent(directory, 1 if quick else 2)
    yield Row("Steps lost to a killed worker", "steps", lost, target=at_most(0))
    what = f"Time kept, with a kill every {KILL_EVERY_S:g} s"
    yield Row(what, "%", [kept], target=at_least(95))
    for launcher, (beside, target) in PEERS.items():
        with training(launcher) as directory:
            their_lost, theirs, pauses = measure(launcher, directory)
        what = "From the kill to the next completed step"
        yield Row(what, "s", seconds, beside, theirs, target)
        if launcher == "torchft":
            yield Row(what, "s", seconds, "torchft's survivor alone, with half the batch", pauses)
        else:
            yield Row("Steps lost to it", "steps", lost, beside, their_lost)

    results = {}
    for launcher in ("orchestra", "ray-train"):
        with training(launcher, nodes=3) as directory:
            results[launcher] = strike(directory, kill_node)
    (lost, seconds, _), (_, theirs, _) = results.values()
    yield Row("Steps lost with a node", "steps", [lost], target=at_most(0))
    what = "From a node's loss to the next completed step, on a spare"
    yield Row(what, "s", [seconds], PEERS["ray-train"][0], [theirs], below(1))
