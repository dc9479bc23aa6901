"""Every model is tuned, in every way, and comes back from its run and from its export."""

import shutil

import anndata
import numpy as np
import pandas as pd
import pytest
import torch

import orchestra
from orchestra.cli.stored import show_summary, with_best
from orchestra.workloads.expression import Expression
from orchestra.workloads.genome import Genome
from tests.audio import sounds
from tests.finetune.helpers import QUICK, labelled, predictions, probabilities, saved, sequences
from tests.results import own
from tests.results.small_runs import HERE, MODELS, embedded, fasta
from tests.support import final_weights, journal


def labelled_input(name, run, folder):
    recipe = MODELS[name][0]
    if recipe == "demo":
        table = labelled(30)
        table["sequence"] = [sequences(1, 3 + 3 * row, row)[0] for row in range(30)]
        return saved(table, folder / "table.csv"), None
    if recipe in ("demo-audio", "wav2vec2"):
        for take in range(14):
            sound = sounds.speech(0.05 + 0.03 * take, take)
            sounds.save(folder / f"takes/{'ab'[take % 2]}/{take}.wav", sound)
        return folder / "takes", None
    return run.input, "kind" if recipe == "demo-expression" else "genotype"


@pytest.mark.parametrize("name", MODELS)
def test_lora_is_merged_on_export_and_padding_changes_nothing(name, tune, small_run, tmp_path):
    path, labels = labelled_input(name, small_run(name), tmp_path)
    run = tune(path, labels, {"finetune.tune": "lora", "optim.lr": 0.05}, name)
    before = orchestra.load(small_run(name).path).state_dict()
    export = orchestra.export(run, tmp_path / "export")
    model = orchestra.load(export.path)
    assert model.classes == orchestra.load_workload(run).classes == run.summary["test"]["classes"]
    assert list(model.heads) == [run.summary["test"]["head"]]
    after = model.backbone.state_dict()
    changed = [key for key in before if not before[key].equal(after[key])]
    assert after.keys() == before.keys()
    assert {before[key].ndim for key in changed} == {2}

    together = predictions(run, path, tmp_path / "a.parquet", {"train.batch_size": 64})
    alone = predictions(export.path, path, tmp_path / "b.parquet", {"train.batch_size": 1})
    assert probabilities(together).std(0).min() > 0
    assert probabilities(alone) == pytest.approx(probabilities(together), abs=1e-5)
    assert str(tmp_path) not in (tmp_path / "export/orchestra-export.json").read_text()


@pytest.fixture
def table(tmp_path):
    return saved(labelled(60), tmp_path / "table.csv")


def test_only_the_chosen_weights_change(tune, small_run, table):
    before = orchestra.load(small_run("hyenadna").path).state_dict()

    def changed(settings, **options):
        run = tune(table, None, settings, **options)
        after = orchestra.load(run, checkpoint="last").backbone.state_dict()
        names = [key for key in before if not before[key].equal(after[key])]
        return {key.split(".")[key.startswith("layers")] for key in names}

    assert changed({}) == {"embeddings", "0", "1", "ln_f"}
    assert changed({"finetune.frozen_layers": 1}) == {"1", "ln_f"}
    assert changed({"finetune.tune": "head"}) == set()
    assert changed({"optim.lr": 1e-30}) == set()
    assert changed({"optim.lr": 1e-30}, from_scratch=True) == {"embeddings", "0", "1", "ln_f"}
    with pytest.raises(orchestra.ConfigError, match="the model has 2 layers"):
        changed({"finetune.frozen_layers": 3})


@pytest.mark.parametrize("head", ["mean", "max", "position"])
def test_each_head_takes_items_of_any_length(head, tune, table, tmp_path):
    run = tune(table, settings={"finetune.head": head})
    new = fasta(tmp_path / "new.fa", [(size, sequences(1, size)[0]) for size in (1, 9, 24, 31, 80)])
    together = probabilities(predictions(run, new, tmp_path / "a.parquet"))
    alone = probabilities(predictions(run, new, tmp_path / "b.parquet", {"train.batch_size": 1}))
    assert alone == pytest.approx(together, abs=1e-6)
    tokens = torch.tensor([["ACGT".index(base) + 7 for base in sequences(1, 24)[0]]])
    by_hand = orchestra.load(run)({"tokens": tokens}).softmax(1)
    assert by_hand[0].tolist() == pytest.approx(together[2], abs=1e-6)


def test_the_same_call_resumes_or_returns_and_a_change_starts_anew(
    tune, small_run, table, tmp_path
):
    model = str(shutil.copytree(small_run("hyenadna").path, tmp_path / "model"))
    usual = {"train.steps": 6}
    whole = tune(table, None, usual | {"run.name": "whole"}, model)
    assert tune(table, None, usual | {"run.name": "whole"}, model) == whole
    assert len(journal(whole.path, event="tested")) == 1

    first = tune(table, None, usual, model)
    for name in "summary.json", "checkpoints/step-6", "checkpoints/step-4":
        target = tmp_path / first.path / name
        shutil.rmtree(target) if target.is_dir() else target.unlink()
    resumed = tune(table, None, usual, model)
    assert (resumed.path, resumed.summary["test"]) == (first.path, whole.summary["test"])
    assert final_weights(resumed.path) == final_weights(whole.path)

    saved(labelled(60, seed=1), table)
    assert tune(table, None, usual, model).path == f"{first.path}-2"
    shutil.rmtree(model)
    other = {"data.path": small_run("hyenadna").input, "run.seed": 1, "run.storage": tmp_path}
    orchestra.pretrain(f"{small_run('hyenadna').path}/config.yaml", other | {"run.name": "model"})
    assert tune(table, None, usual, model).path == f"{first.path}-3"


def test_the_defaults_follow_the_data_and_hold_on_a_resume(small_run, tmp_path):
    path, here = saved(labelled(24), tmp_path / "t.csv"), HERE | {"run.storage": tmp_path}
    run = orchestra.finetune(small_run("hyenadna").path, path, settings=here)
    config = orchestra.load_workload(run).config
    assert (config.train.batch_size, config.train.steps, config.eval.every) == (16, 60, 3)
    assert orchestra.finetune(small_run("hyenadna").path, path, settings=here) == run


def test_a_tuned_model_is_tuned_again_and_embeds(tune, table, tmp_path):
    first = tune(table, settings={"finetune.tune": "lora", "optim.lr": 0.05})
    second = tune(table, "gc", {"finetune.tune": "head"}, first.path)
    one, other = (embedded(run, table, tmp_path / "e.parquet") for run in (first, second))
    assert np.allclose([r["embedding"] for r in one], [r["embedding"] for r in other], atol=1e-6)


def test_cells_get_their_predictions_in_a_copy(tune, small_run, tmp_path):
    cells = anndata.read_h5ad(small_run("bert").input)
    cells.obs["kind"] = ["B", "CD4+/CD25"] * 30
    cells.obs["donor"] = [f"d{row // 10}" for row in range(60)]
    cells.write_h5ad(path := tmp_path / "cells.h5ad")
    run = tune(path, "kind", model="bert")
    assert (run.summary["test"]["groups"], run.summary["test"]["items"]) == ("donor", 10)
    orchestra.predict(run, path, tmp_path / "out.h5ad", HERE)
    out, table = anndata.read_h5ad(tmp_path / "out.h5ad"), predictions(run, path, tmp_path / "p.pq")
    assert list(out.obs.prediction) == list(table.prediction)
    assert list(out.obs["probability.CD4+|CD25"]) == list(table["probability.CD4+/CD25"])
    assert list(out.obs.kind) == list(cells.obs.kind)


def test_a_workload_of_ones_own_needs_only_embed(tmp_path, capsys):
    pretrained = own.trained(own.Embeds, tmp_path)
    np.save(tmp_path / "new.npy", x := own.points(300))
    labels = saved(pd.DataFrame({"id": range(300), "label": x[:, 0] > 0}), tmp_path / "labels.csv")
    settings = QUICK | {"train.steps": 100, "eval.every": 50, "optim.lr": 0.05}
    run = orchestra.finetune(pretrained, tmp_path / "new.npy", labels, settings)
    assert run.summary["test"]["accuracy"] > 0.9
    assert list(run.summary["test"]["baselines"]) == ["constant"]
    test = run.summary["test"]
    for step in (50, 100):
        orchestra.export(run, tmp_path / str(step), checkpoint=step)
        card = (tmp_path / str(step) / "README.md").read_text()
        assert (f"| Tuned model | {test['mcc']:.3f} |" in card) == (step == test["step"])
        assert (f"Tested on {test['items']} items" in card) == (step == test["step"])
        assert "## Validation results" in card
    show_summary(with_best(run.summary | {"path": run.path}))
    assert f"step {test['step']}, with a held-out MCC of" in capsys.readouterr().out
    export = orchestra.export(run, tmp_path / "export").path
    found = predictions(export, tmp_path / "new.npy", tmp_path / "p.parquet", workload=own.Embeds)
    assert np.mean((found.prediction == "True") == (x[:, 0] > 0)) > 0.9
    with pytest.raises(orchestra.ConfigError, match="define Workload"):
        orchestra.finetune(
            pretrained, tmp_path / "new.npy", labels, HERE | {"finetune.head": "max"}
        )


class OtherModel(Genome):
    def model(self, dataset):
        return torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16))

    def embed(self, model, batch):
        return model[0](batch["tokens"].long()).mean(1)


class OtherSource(Genome):
    def source(self):
        tokens = np.random.default_rng(0).integers(7, 11, (60, 32), np.uint8)
        return orchestra.ArraySource({"tokens": tokens})


class OtherCells(Expression):
    def source(self):
        return _Ranks()


class _Ranks(orchestra.Source):
    def pieces(self):
        return [0]

    def metadata(self, statistics):
        return {"genes": list("abcdefgh")}

    def read(self, piece, metadata):
        tokens = np.random.default_rng(0).integers(2, 10, (60, 32))
        yield orchestra.Rows({"tokens": tokens, "length": np.full(60, 32)})


@pytest.mark.parametrize("kind", [OtherModel, OtherSource, OtherCells])
def test_a_built_in_workload_takes_another_model_or_source(kind, small_run, table, tmp_path):
    settings = QUICK | {"run.storage": tmp_path, "data.length": 32, "train.batch_size": 4}
    settings |= {"model.width": 8, "model.layers": 1, "data.valid_fraction": 0.3}
    settings |= {"data.path": small_run("hyenadna").input} if kind is OtherModel else {}
    settings |= {"data.encoding": "ranks", "model.heads": 2} if kind is OtherCells else {}
    run = orchestra.pretrain(kind, settings)
    assert run.summary["valid"]["loss"] > 0
    assert bool(run.summary["valid"].get("baselines")) == (kind is OtherModel)
    orchestra.export(run, tmp_path / "export")
    assert ("model_type" in (tmp_path / "export/config.json").read_text()) == (
        kind is not OtherModel
    )
    labels = saved(pd.DataFrame({"id": range(60), "label": [0, 1] * 30}), tmp_path / "labels.csv")
    given = (table, None) if kind is OtherModel else (None, labels)
    assert orchestra.finetune(run, *given, QUICK).summary["test"]["items"] > 5
