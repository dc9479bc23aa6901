import os
import signal
from pathlib import Path

import pytest

from orchestra.workloads.genome import Genome
from tests.finetune.helpers import labelled, predictions, probabilities, saved
from tests.finetune.test_scores import class_scores, figures
from tests.support import final_weights, journal


class Killed(Genome):
    """A worker dies at step 7, if there is a file `kill` beside the input."""

    def embed_positions(self, model, batch):
        if batch.training and batch.step == 7 and os.environ.get("RANK") == "1":
            mark = Path(self.config.data.path).with_name("kill")
            if mark.exists():
                mark.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().embed_positions(model, batch)


@pytest.mark.slow
def test_three_workers_score_as_one_does_and_a_kill_changes_no_weight(tune, ray_address, tmp_path):
    for seed, name in enumerate(["train", "dev", "test"]):
        saved(labelled(100, seed=seed), tmp_path / f"task/{name}.csv")
    settings = {"train.steps": 12, "eval.every": 6, "optim.lr": 0.02}
    on_ray = {"cluster.address": ray_address, "cluster.workers": 3}

    def run(name, where):
        return tune(tmp_path / "task", None, settings | where | {"run.name": name}, workload=Killed)

    one, three = run("one", {}), run("three", on_ray)
    (tmp_path / "kill").touch()
    killed = run("killed", on_ray)
    assert (killed.summary["restarts"], killed.summary["steps_lost"]) == (1, 0)
    assert final_weights(killed.path) == final_weights(three.path)
    assert killed.summary["test"] == three.summary["test"]
    assert three.summary["valid"]["loss"] == pytest.approx(one.summary["valid"]["loss"], abs=1e-4)

    found = predictions(three, tmp_path / "task", tmp_path / "a.pq", on_ray, workload=Killed)
    alone = predictions(three, tmp_path / "task", tmp_path / "b.pq", workload=Killed)
    assert probabilities(found) == pytest.approx(probabilities(alone), abs=1e-5)
    test = three.summary["test"]
    (valid,) = journal(three.path, "metrics", split="valid", step=test["step"])
    for seed, (name, record) in enumerate({"dev": valid["task"], "test": test}.items(), 1):
        own = found[found.file == f"{name}.csv"].prediction
        assert figures(record) == class_scores(labelled(100, seed=seed).label, own)
