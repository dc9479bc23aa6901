"""Three genomes on real Ray, through a kill and a change of weights."""

import pytest

from tests.ddp import train_on_processes
from tests.mix.helpers import TINY, PacedGenome
from tests.on_ray.drivers import Driver, kill, logged_steps
from tests.support import final_weights


@pytest.mark.slow
def test_a_kill_and_a_change_of_weights_leave_those_of_the_history(ray_address, tmp_path, genomes):
    def start(**weights):
        settings = {"cluster.address": ray_address, "cluster.workers": 2, "train.steps": 200}
        for name, weight in weights.items():
            settings |= {f"mix.{name}.path": genomes[name], f"mix.{name}.weight": weight}
        return Driver(tmp_path, settings, PacedGenome, base=TINY)

    with start(a=5, b=3, c=2) as driver:
        kill(driver.training(1)[1])
        driver.training(2)
        driver.process.terminate()
        stopped = driver.finish(status=4)
    with start(a=1, b=1, c=8) as driver:
        summary = driver.finish()
    assert (summary["restarts"], summary["steps_lost"]) == (1, 0)
    assert [event["step"] for event in driver.events("mix_changed")] == [stopped["step"] + 1]
    assert summary["mix"]["c"]["rows"] == 2 * stopped["step"] + 8 * (200 - stopped["step"])
    assert logged_steps(driver.run) == list(range(1, 201))
    calm = train_on_processes(driver.run / "config.yaml", {}, 2, tmp_path / "calm")
    assert final_weights(driver.run) == final_weights(calm.run)
