"""What a release has stored must open in every later one. Never regenerate `version-1/`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestra
from orchestra.cli import main
from tests.support import journal

SETTINGS = {"run.name": "run", "train.batch_size": 4, "log.every": 1, "cluster.address": "none"}


class Pairs(orchestra.Source):
    def pieces(self):
        return [0]

    def metadata(self, statistics):
        return {"names": ["a", "b"], "scale": np.float32([0.5, 2.0])}

    def read(self, piece, metadata):
        x = np.arange(24, dtype="float32").reshape(12, 2) * metadata["scale"] / 10
        yield orchestra.Rows({"x": x}, np.arange(12) >= 9, {"file": "pairs"})
        yield orchestra.Skipped("odd values", 1)


class Frozen(orchestra.Workload):
    def source(self):
        return Pairs()

    def model(self, dataset):
        return torch.nn.Linear(len(dataset.metadata["scale"]), 1)

    def step(self, model, batch):
        error = (model(batch["x"]) - batch.uniform((1,))) ** 2
        return {"loss": orchestra.Mean(error.sum(), len(error))}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "storage")


def test_blocks_open(stored, capsys):
    (blocks,) = (stored / "blocks").iterdir()
    assert main(["inspect", str(blocks), "--rows", "1", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["splits"] == {"train": {"rows": 9, "blocks": 1}, "valid": {"rows": 3, "blocks": 1}}
    assert shown["skipped"] == {"odd values": 1}
    assert shown["rows"] == [{"file": "pairs", "x": pytest.approx([0, 0.2])}]


def test_a_run_loads_and_reports(stored, capsys):
    assert orchestra.load(stored / "run").weight.tolist() == [
        [-0.0028568473644554615, 0.38177916407585144]
    ]
    assert main(["status", str(stored / "run"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 3


def test_a_run_goes_on_as_it_would_have(stored):
    run = orchestra.pretrain(
        Frozen(), {**SETTINGS, "run.storage": stored, "train.steps": 5, "optim.min_lr": 5e-4}
    )
    losses = [record["loss"] for record in journal(run.path, "metrics", split="train")]
    assert losses == pytest.approx(
        [0.6261491, 0.1285674, 0.2567872, 0.4332874, 0.6888677], rel=1e-5
    )


@pytest.mark.parametrize("file", ["orchestra.json", "checkpoints/step-3/checkpoint.json"])
def test_a_newer_format_is_refused_and_left_alone(stored, file):
    path = stored / "run" / file
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 2}))
    with pytest.raises(orchestra.ConfigError, match=r"format 2.*Upgrade"):
        orchestra.load(stored / "run")
    assert path.exists()
