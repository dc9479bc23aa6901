"""Workers on Ray know nothing of the claim, so their driver must not ask them to save."""

import time

from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint
from tests.on_ray.drivers import Driver


def test_workers_save_nothing_into_a_run_that_was_taken_over(ray_address, tmp_path):
    settings = {"cluster.address": ray_address, "checkpoint.every": 0, "train.steps": 10**6}
    with Driver(tmp_path, settings | {"cluster.workers": 1, "eval.every": 0}) as driver:
        driver.training(1)
        run, deadline = Location.of(driver.run), time.monotonic() + 120
        while driver.process.poll() is None and time.monotonic() < deadline:
            (run / ".driver").write_json({"host": "far", "pid": 1, "driver": "another"})
            time.sleep(0.05)
        driver.process.communicate(timeout=1)
    assert driver.process.returncode == 1
    assert "(process 1 on far) has taken over" in driver.errors
    assert Checkpoint.all_of(run) == []
