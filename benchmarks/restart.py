"""What a killed worker costs: Orchestra beside stock Ray Train and torchrun.

`python -m benchmarks.restart [KILLS]`. A worker gets SIGKILL 25 steps after a checkpoint.
"""

import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.restart_launchers import CHECKPOINT_EVERY, LAUNCHERS
from tests.ray_nodes import LocalCluster, keep_ray_local, marked_processes
from tests.support import ROOT, journal, wait_until

PHASES = {
    "checkpoint": "noticed, and saved by a survivor",
    "worker_started": "new workers are up",
    "model_built": "model, optimiser and DDP built",
    "recovered": "first new step",
}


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
    with tempfile.TemporaryDirectory() as directory, LocalCluster(cpus=2) as cluster:
        mark = secrets.token_hex(8)
        job = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.restart_launchers", launcher, directory],
            cwd=ROOT,
            env={**os.environ, "RAY_ADDRESS": cluster.address, "MARK": mark},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            results = [kill_one(directory) for _ in range(kills)]
            if launcher == "orchestra":
                wait_until(lambda: len(journal(Path(directory, "run"), event="recovered")) == kills)
                print_phases(journal(Path(directory, "run")), [killed for killed, *_ in results])
        finally:
            for process in marked_processes("MARK", mark):
                process.kill()
            job.wait()
    return results


def print_phases(events, kills):
    for name, meaning in PHASES.items():
        times = [event["time"] for event in events if event["event"] == name]
        after = [min(when for when in times if when > killed) - killed for killed in kills]
        print(f"orchestra: {statistics.median(after):5.2f} s after the kill, {meaning}")


def main(kills=5):
    keep_ray_local()
    for launcher in LAUNCHERS:
        _, lost, seconds = zip(*measure(launcher, int(kills)), strict=True)
        spread = f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
        print(f"{launcher}: steps lost {list(lost)}; kill to next step {spread}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
