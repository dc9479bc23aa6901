"""A mixture whose run and blocks are in a bucket."""

from pathlib import Path

import orchestra
from orchestra.training.checkpoint import Checkpoint
from tests.mix.helpers import Numbers, mix_of, write_numbers
from tests.support import final_weights

WEIGHTS = "model.safetensors"


def test_a_mixture_grows_and_is_made_longer_as_on_a_disk(bucket, tmp_path):
    paths = {
        n: write_numbers(tmp_path / f"{n}.npy", range(at, at + 99)) for at, n in enumerate("abc")
    }
    settings = {"run.name": "run", "cluster.address": "none", "optim.schedule": "wsd"}
    settings |= {"cluster.scratch_dir": str(tmp_path / "scratch")}
    for storage in str(bucket), str(tmp_path):
        for steps, weights in (10, {"a": 1, "b": 2}), (20, {"a": 1, "b": 1, "c": 1}):
            own = {"run.storage": storage, "train.steps": steps, "mix": mix_of(paths, **weights)}
            run = orchestra.pretrain(Numbers(), settings | own)
    assert Checkpoint.at(bucket / "run", 20).read(WEIGHTS) == final_weights(run)
    shorter = Checkpoint.at(bucket / "run/length-10", 10).read(WEIGHTS)
    assert shorter == final_weights(Path(run, "length-10"))
