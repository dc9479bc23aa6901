"""The command that made a run in the first release finds it, whatever has changed since."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest

import orchestra
from orchestra.config import first_release, recipes
from orchestra.workloads.audio import AudioData, AudioSource
from tests.formats.frozen import HERE, edit_json, thaw
from tests.formats.test_formats import Frozen
from tests.formats.test_models import FIRST_MODELS
from tests.results.small_runs import MODELS
from tests.support import final_weights, journal

GIVEN = {"data.valid_fraction": 0.3, "train.steps": 4, "train.batch_size": 4, "optim.warmup": 0}
# As that release named runs of `Scaled`, by their arguments.
NAMES = {"1": "scaled-4fd4ed1d", "2": "scaled-443da279", "code": "scaled-8f96441b"}


@pytest.fixture
def changed_defaults(tmp_path, monkeypatch):
    folder = shutil.copytree(recipes.RECIPES, tmp_path / "recipes")
    for file in folder.iterdir():
        text = file.read_text()
        file.write_text(text + "run.seed: 7\n")
    for module in (recipes, first_release):
        monkeypatch.setattr(module, "RECIPES", folder)
    field = next(f for f in dataclasses.fields(AudioData) if f.name == "max_skipped_fraction")
    monkeypatch.setattr(field, "default", 0.125)
    monkeypatch.setattr(AudioSource, "version", AudioSource.version + 1)


def command(name, stored):
    """Its input is gone from the place that the command names."""
    recipe, own = MODELS[name]
    path = json.loads((stored.run / "orchestra.json").read_text())["settings"]["data.path"]
    return recipe, HERE | GIVEN | own | {"data.path": path, "run.storage": stored.run.parent}


@pytest.mark.parametrize("name", FIRST_MODELS)
def test_a_finished_run_is_returned_with_a_notice(name, tmp_path, changed_defaults, caplog):
    stored = thaw(name, tmp_path)
    assert orchestra.pretrain(*command(name, stored)).path == str(stored.run)
    assert "An earlier release made it" in caplog.text


def test_an_unfinished_run_resumes_with_its_own_settings_and_blocks(tmp_path, changed_defaults):
    stored = thaw("apc", tmp_path)
    (stored.run / "summary.json").unlink()
    recipe, settings = command("apc", stored)
    assert orchestra.pretrain(recipe, settings).path == str(stored.run)
    longer = settings | {"run.name": stored.run.name, "train.steps": 5}
    assert orchestra.pretrain(recipe, longer).summary["step"] == 5
    record = json.loads((stored.run / "orchestra.json").read_text())
    assert record["blocks"] == stored.blocks.name
    assert [record["settings"][k] for k in ("run.seed", "data.max_skipped_fraction")] == [0, 0.25]


def test_a_new_default_that_is_given_outright_means_another_run(tmp_path, changed_defaults):
    recipe, settings = command("apc", thaw("apc", tmp_path))
    with pytest.raises(orchestra.InputError, match="does not exist"):
        orchestra.pretrain(recipe, settings | {"run.seed": 0, "data.max_skipped_fraction": 0.125})


@pytest.mark.parametrize("name", ["apc", "hyenadna", "bert"])
def test_input_is_known_again_though_it_has_moved_and_has_a_newer_reader(
    name, tmp_path, changed_defaults
):
    stored = thaw(name, tmp_path)
    edit_json(stored.run / "orchestra.json", settings={"data.path": str(stored.input)})
    recipe, settings = command(name, stored)
    settings |= {"run.name": stored.run.name}
    assert orchestra.pretrain(recipe, settings).summary["step"] == 4
    assert len(journal(stored.run, event="started")) == 1
    if name == "apc":
        os.remove(stored.input / "0.wav")
        with pytest.raises(orchestra.ConfigError, match="its input has changed"):
            orchestra.pretrain(recipe, settings)


class Scaled(Frozen):
    def __init__(self, gain):
        self.given, self.losses = gain, []

    def after_evaluation(self, step, metrics):
        self.losses.append(metrics["loss"])


@pytest.fixture
def train(tmp_path):
    storage = shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "storage")
    name = f"{__name__}:Scaled"
    edit_json(storage / "run/orchestra.json", workload=name, settings={"workload": name})
    settings = {"train.steps": 3, "train.batch_size": 4, "optim.min_lr": 5e-4}

    def run(workload, *stored):
        for name in stored:
            shutil.copytree(storage / "run", storage / NAMES[name])
        return Path(orchestra.pretrain(workload, HERE | settings | {"run.storage": storage}))

    return run


def test_runs_are_told_apart_by_their_arguments(train):
    assert train(Scaled(2), "1", "2").name == NAMES["2"]
    assert train(Scaled(1)).name == NAMES["1"]
    assert train(Scaled(3)).name not in NAMES.values()


def test_a_change_after_the_first_meeting_is_seen(train, monkeypatch):
    first = train(Scaled(1), "1")
    monkeypatch.setattr(Scaled, "schedule", lambda self, step: 9.0)
    assert final_weights(train(Scaled(1))) != final_weights(first)


def test_a_lone_run_whose_arguments_were_code_is_found_once(train):
    assert train(Scaled(lambda x: x), "code").name == NAMES["code"]
    assert train(Scaled(lambda x: -x)).name != NAMES["code"]


def test_of_several_such_runs_none_is_guessed(train):
    with pytest.raises(orchestra.ConfigError, match=r"cannot be told\. Give its run\.name"):
        train(Scaled(lambda x: x), "code", "1")
