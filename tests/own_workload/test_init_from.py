"""`run.init_from`."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import orchestra
from orchestra import ConfigError
from tests.own_workload.helpers import stored
from tests.support import final_weights

STILL = {"optim.lr": 1e-30, "optim.weight_decay": 0}


class Letters(orchestra.Source):
    """Tokens are numbered by how common they are, so another text would number them otherwise."""

    def __init__(self, path):
        self.path = path

    def files(self):
        return orchestra.find_files(self.path)

    pieces = files

    def statistics(self, piece):
        return Counter(Path(piece.local()).read_text())

    def metadata(self, statistics):
        letters = sorted(statistics, key=statistics.get, reverse=True)
        return {"letters": letters, "counts": np.array([statistics[one] for one in letters])}

    def read(self, piece, metadata):
        text = Path(piece.local()).read_text()
        yield orchestra.Rows({"token": [metadata["letters"].index(letter) for letter in text]})


@dataclass
class Sizes:
    width: int = 4
    tied: bool = True


class Spell(orchestra.Workload):
    model_settings = Sizes

    def source(self):
        return Letters(self.config.data.path)

    def model(self, dataset):
        tokens, sizes = len(dataset.metadata["letters"]), self.config.model
        model = nn.Sequential(nn.Embedding(tokens, sizes.width), nn.Linear(sizes.width, tokens))
        if sizes.tied:
            model[1].weight = model[0].weight
        return model

    def step(self, model, batch):
        loss = nn.functional.cross_entropy(model(batch["token"]), batch["token"], reduction="sum")
        return {"loss": orchestra.Mean(loss, len(batch.ids))}


class NewHead(Spell):
    def model(self, dataset):
        return nn.Sequential(*super().model(dataset), nn.Linear(3, 5))


@pytest.fixture
def first(train, tmp_path):
    (tmp_path / "first.txt").write_text("aaabbc" * 20)
    settings = {"data.path": tmp_path / "first.txt", "model.width": 7, "optim.lr": 0.1}
    return lambda more=None: train(Spell, {**settings, **(more or {})})


@pytest.fixture
def later(first, tmp_path):
    (tmp_path / "later.txt").write_text("cccb" * 30)
    return {"data.path": tmp_path / "later.txt", "run.init_from": first().path, **STILL}


def test_weights_model_settings_vocabulary_and_statistics_carry_over(train, prepare, later):
    run = train(Spell, later)
    assert final_weights(run.path) == final_weights(later["run.init_from"])
    blocks = prepare(Spell, later)
    assert blocks.dataset.metadata["counts"].tolist() == [60, 40, 20]
    assert set(stored(blocks.path)["token"]) == {2, 1}
    alone = prepare(Spell, {"data.path": later["data.path"]})
    assert set(stored(alone.path)["token"]) == {0, 1}


def test_a_class_from_a_script_passes_on_its_vocabulary_when_it_is_imported(prepare, later):
    record = Path(later["run.init_from"], "orchestra.json")
    record.write_text(record.read_text().replace(f"{__name__}:", "__main__:"))
    assert prepare(Spell, later).dataset.metadata["letters"] == list("abc")


def test_another_sources_metadata_is_not_used(prepare, later, caplog):
    class Arrays(Spell):
        def source(self):
            return orchestra.ArraySource({"token": np.arange(40)})

    assert prepare(Arrays, later).dataset.metadata == {}
    assert "metadata is for another source" in caplog.text


def test_a_run_goes_on_and_loads_when_the_earlier_one_is_gone(train, later):
    later |= {"run.name": "later", "optim.lr": 0.1, "optim.decay_steps": 8}
    whole = train(Spell, {**later, "run.name": "whole", "train.steps": 8})
    train(Spell, later)
    shutil.rmtree(later["run.init_from"])
    run = train(Spell, {**later, "train.steps": 8})
    assert final_weights(run.path) == final_weights(whole.path)
    assert orchestra.load(run.path)[0].weight.shape == (3, 7)


def test_weights_that_do_not_fit_are_listed(train, later):
    with pytest.raises(ConfigError, match=r"run.init_partial=true") as caught:
        train(NewHead, {**later, "model.width": 9})
    assert sorted(line.strip() for line in str(caught.value).splitlines()[1:]) == [
        "0.weight: [3, 7] in the file, [3, 9] in the model",
        "1.weight: [3, 7] in the file, [3, 9] in the model",
        "2.bias: only in the model",
        "2.weight: only in the model",
    ]


def test_a_backbone_is_taken_under_a_new_head_when_that_is_allowed(train, later, caplog):
    run = train(NewHead, {**later, "run.init_partial": True})
    assert "3 weights were taken, but not these:\n  2.weight" in caplog.text
    before, after = orchestra.load(later["run.init_from"]), orchestra.load(run.path)
    assert all(map(torch.equal, before.parameters(), after[:2].parameters()))


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda weights: {f"x.{name}": w for name, w in weights.items()}, "All weights"),
        (lambda weights: None, r"import_weights \(.*line \d+\) must return a dict of tensors"),
    ],
)
def test_taking_no_weight_at_all_is_never_allowed(train, later, rename, message):
    class Renaming(Spell):
        def import_weights(self, weights):
            return rename(weights)

    with pytest.raises(ConfigError, match=message):
        train(Renaming, {**later, "run.init_partial": True})


def test_one_name_serves_tied_weights_and_two_must_agree(train, first, later):
    class OneName(Spell):
        def import_weights(self, weights):
            return {name: weight for name, weight in weights.items() if name != "0.weight"}

    assert final_weights(train(OneName, later).path) == final_weights(later["run.init_from"])
    untied = first({"model.tied": False}).path
    with pytest.raises(ConfigError, match=r"1.weight: tied to 0.weight in the model, but not in"):
        train(Spell, {**later, "run.init_from": untied, "model.tied": True})


def test_a_path_that_is_no_run_is_refused(train, later, tmp_path):
    with pytest.raises(orchestra.InputError, match="is not a run's directory"):
        train(Spell, {**later, "run.init_from": tmp_path})
