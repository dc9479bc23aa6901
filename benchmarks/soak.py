"""Random kills, freezes and driver deaths must end in the weights of an undisturbed run.

`python -m benchmarks.soak [SEED [FAULTS [WORKERS]]]`. About one fault in four comes while the run
is still recovering from the one before.
"""

import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.on_ray.drivers import Driver, kill, logged_steps, undisturbed_weights
from tests.ray_nodes import LocalCluster, keep_ray_local
from tests.support import final_weights

STEPS = 1500


def strike(driver, dice):
    """Wait for a new group of workers, and harm it."""
    group = len(driver.events("group_started"))
    kind = dice.choice(["kill", "kill", "kill", "freeze", "freeze", "kill all", "driver"])
    workers = driver.training(group, steps=0 if dice.random() < 0.25 else 1)
    time.sleep(dice.uniform(0, 2))
    victims = workers if kind == "kill all" else [dice.choice(workers)]
    if kind == "driver":
        driver.kill_driver()
        driver.start()
    else:
        with suppress(ProcessLookupError):
            kill(*victims, number=signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)
    driver.wait(lambda: len(driver.events("group_started")) > group)
    return kind


def main(seed=0, faults=30, workers=3):
    keep_ray_local()
    dice = random.Random(seed)
    with tempfile.TemporaryDirectory() as directory, LocalCluster(cpus=workers) as cluster:
        storage, shaping = Path(directory), {"train.steps": STEPS}
        settings = {"cluster.address": cluster.address, "cluster.workers": workers, **shaping}
        settings |= {"cluster.stall_timeout_s": 3, "checkpoint.every": 15, "eval.every": 50}
        with Driver(storage, settings) as driver:
            driver.wait(lambda: driver.events("group_started"))
            dealt = Counter(strike(driver, dice) for _ in range(faults))
            summary = driver.finish()
        same = final_weights(driver.run) == undisturbed_weights(storage, workers, shaping)
        once = logged_steps(driver.run) == list(range(1, STEPS + 1))
    print("dealt:", dict(dealt))
    print("reported:", dict(Counter(fault["kind"] for fault in summary["faults"])))
    print(f"steps lost: {summary['steps_lost']}; each step once: {once}; same weights: {same}")
    return 0 if same and once else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
