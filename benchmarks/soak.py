"""Random faults must end in the weights of an undisturbed run, and leave no process.

`python -m benchmarks.soak [SEED [FAULTS [WORKERS]]]`. Each worker has a node of its own. About one
fault in four comes while the run is still recovering from the one before.
"""

import random
import secrets
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.on_ray.drivers import Driver, kill, logged_steps, undisturbed_weights
from tests.ray_nodes import Nodes, keep_ray_local, kill_marked, marked_processes
from tests.support import final_weights, wait_until

ODDS = {
    "kill a job": 60,
    "kill every job": 8,
    "freeze a job": 12,
    "kill a host": 12,
    "freeze a host": 2,
    "lose a node": 3,
    "kill the driver": 3,
}
_MARK = "SOAK_NODE"


class Soak:
    def __init__(self, cluster, workers, dice):
        self._cluster, self._dice, self.marks = cluster, dice, {}
        self._head, *_ = [self._add_node() for _ in range(workers)]

    def strike(self, driver):
        """Wait for a new attempt, and harm it."""
        dice, attempt = self._dice, len(driver.events("group_started"))
        (kind,) = dice.choices(list(ODDS), list(ODDS.values()))
        jobs = driver.training(attempt, steps=0 if dice.random() < 0.25 else 1)
        time.sleep(dice.uniform(0, 0.5))
        job = dice.choice([j for j in jobs if kind != "lose a node" or j["node"] != self._head])
        number = signal.SIGSTOP if kind.startswith("freeze") else signal.SIGKILL
        with suppress(ProcessLookupError):
            if kind == "kill the driver":
                driver.kill_driver()
                driver.start()
            elif kind == "lose a node":
                kill_marked(_MARK, self.marks[job["node"]])
                self._add_node()
            elif kind.endswith("host"):
                for host in self.processes(job["node"], "ray::RayTrainWorker"):
                    host.send_signal(number)
            else:
                kill(*(jobs if kind == "kill every job" else [job]), number=number)
        driver.wait(lambda: len(driver.events("group_started")) > attempt)
        return kind

    def processes(self, node, *names):
        found = []
        for process in marked_processes(_MARK, self.marks[node]):
            with suppress(psutil.Error):
                found += [process] * any(name in " ".join(process.cmdline()) for name in names)
        return found

    def left_behind(self):
        names = "orchestra.cluster", "ray::RayTrainWorker", "ray::_serve", "ray::Mailbox"
        return [process for node in self.marks for process in self.processes(node, *names)]

    def _add_node(self):
        node = self._cluster.add(**{_MARK: (mark := secrets.token_hex(8))})
        self.marks[node] = mark
        return node


def main(seed=0, faults=30, workers=3):
    keep_ray_local()
    steps = 300 + 20 * faults
    with tempfile.TemporaryDirectory() as directory, Nodes() as cluster:
        soak = Soak(cluster, workers, random.Random(seed))
        storage, shaping = Path(directory), {"train.steps": steps}
        settings = {"cluster.address": cluster.address, "cluster.workers": workers, **shaping}
        settings |= {"cluster.stall_timeout_s": 3, "cluster.max_restarts": 20}
        settings |= {"checkpoint.every": 15, "eval.every": 50}
        with Driver(storage, settings) as driver:
            driver.wait(lambda: driver.events("group_started"))
            dealt = Counter(soak.strike(driver) for _ in range(faults))
            summary = driver.finish()
        wait_until(lambda: not soak.left_behind(), 30)
        same = final_weights(driver.run) == undisturbed_weights(storage, workers, shaping)
        once = logged_steps(driver.run) == list(range(1, steps + 1))
    lost = Counter()
    for fault in summary["faults"]:
        lost[fault.get("lost_because")] += fault.get("steps_lost", 0)
    print("dealt:", dict(dealt))
    print("reported:", dict(Counter(fault["kind"] for fault in summary["faults"])))
    print(f"steps lost: {summary['steps_lost']}, because", dict(+lost))
    print(f"each step once: {once}; same weights: {same}; no process is left")
    return 0 if same and once else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
