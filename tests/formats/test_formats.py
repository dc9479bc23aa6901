"""What a release has stored must open in every later one. Never regenerate `version-1/`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestra
from orchestra.cli import main
from tests.formats.frozen import edit_json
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


def test_a_run_goes_on_from_a_checkpoint_of_several_files(stored):
    frozen = Path(__file__).with_name("version-2") / "checkpoints"
    shutil.copytree(frozen, stored / "run/checkpoints", dirs_exist_ok=True)
    run = orchestra.pretrain(
        Frozen(), {**SETTINGS, "run.storage": stored, "train.steps": 5, "optim.min_lr": 5e-4}
    )
    assert journal(run.path, event="group_started")[-1]["step"] == 4
    assert run.summary["train"]["loss"] == pytest.approx(0.6888677, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "file", "unaffected"),
    [
        ("run", "orchestra.json", ()),
        ("run", "checkpoints/step-4/checkpoint.json", ("status", "report")),
        ("export", "orchestra-export.json", ()),
    ],
)
def test_a_newer_format_is_refused_and_left_alone(cli, commands, genome, kind, file, unaffected):
    directory = getattr(genome, kind)
    edit_json(directory / file, format_version=3)
    before = (directory / file).read_bytes()
    for name, words in commands(directory).items():
        if name not in unaffected:
            status, printed = cli(*words, *(["train.steps=5"] if name == "resume" else []))
            assert status == 2, (name, printed)
            assert re.search(rf"{file} has format 3.*Upgrade", printed["error"])
    assert (directory / file).read_bytes() == before


def test_newer_blocks_and_a_newer_order_are_refused(cli, commands, genome):
    resume = [*commands(genome.run)["resume"], "train.steps=5"]
    edit_json(genome.blocks / "manifest.json", format_version=3)
    for words in (
        ["inspect", genome.blocks],
        ["evaluate", genome.run, "cluster.address=none"],
        resume,
    ):
        assert re.search("format 3.*Upgrade", cli(*words)[1]["error"])
    edit_json(genome.run / "orchestra.json", order_version=3)
    assert "orders its rows" in cli(*resume)[1]["error"]


def test_what_a_later_release_adds_is_ignored(cli, commands, genome):
    for path in genome.run.parent.parent.rglob("*.json"):
        if path.name not in ("state.json", "config.json"):  # One is checksummed, one not ours.
            edit_json(path, added_later={"by": 2})
    edit_json(genome.run / "orchestra.json", settings={"train.added_later": 1})
    with (genome.run / "events.jsonl").open("a") as events:
        events.write('{"time": 1900000000, "event": "added_later"}\n')
    assert cli("inspect", genome.blocks)[0] == 0
    assert orchestra.load(genome.export).training is False
    for name in ("status", "report", "export", "resume"):
        assert cli(*commands(genome.run)[name])[0] == 0
