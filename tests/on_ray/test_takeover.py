"""Workers on Ray know nothing of the claim, so their driver must not ask them to save."""

from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint
from tests.on_ray.drivers import Driver
from tests.support import wait_until


def test_workers_save_nothing_into_a_run_that_was_taken_over(ray_address, tmp_path):
    settings = {"cluster.address": ray_address, "cluster.workers": 1, "train.steps": 10**6}
    settings |= {"checkpoint.every": 0, "eval.every": 0}
    with Driver(tmp_path, settings) as driver:
        driver.training(1)
        run = Location.of(driver.run)

        def gives_way():
            (run / ".driver").write_json({"host": "far", "pid": 1, "driver": "another"})
            return driver.process.poll() is not None

        wait_until(gives_way, 120)
        driver.process.communicate(timeout=1)
    assert driver.process.returncode == 1
    assert "(process 1 on far) has taken over" in driver.errors
    assert Checkpoint.all_of(run) == []
