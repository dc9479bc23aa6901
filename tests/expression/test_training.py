"""Training, and the evaluation that cost a scBERT user 15.6 hours."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import orchestra
from orchestra import Mean
from orchestra.training.messages import Failed
from orchestra.workloads.expression import Expression
from orchestra.workloads.expression.performer import draw_features
from tests.ddp import train_on_processes
from tests.expression import matrices as save

TINY = {
    "data.min_genes": 1,
    "model.width": 8,
    "model.layers": 1,
    "model.heads": 1,
    "model.head_width": 4,
    "model.feed_forward_width": 8,
    "model.dropout": 0,
    "model.redraw_every": 2,
    "objective.warm_restarts": False,
    "optim.warmup": 0,
    "train.steps": 5,
    "train.batch_size": 7,
    "train.micro_batch_size": 3,
}


def cells(path, count):
    counts = np.random.default_rng(count).poisson(np.geomspace(0.05, 900, 12), (count, 12))
    frame = pd.DataFrame(counts).rename(index="cell{}".format, columns="G{}".format)
    return str(save.h5ad(path, frame))


@pytest.fixture
def tiny(tmp_path):
    paths = cells(tmp_path / "train.h5ad", 50), cells(tmp_path / "valid.h5ad", 101)
    return TINY | dict(zip(("data.path", "data.valid_path"), paths, strict=True))


@pytest.mark.parametrize("recipe", ["scbert", "geneformer"])
def test_what_a_worker_sends_does_not_grow_with_the_cells(tmp_path, tiny, recipe):
    sizes = set()
    for count in (100, 100_000):
        settings = tiny | {
            "data.valid_path": cells(tmp_path / f"{count}.h5ad", count),
            "data.length": 12 if recipe == "geneformer" else None,
            "train.steps": 1,
            "train.micro_batch_size": 10_000,
        }
        for sent in train_on_processes(recipe, settings, 2, tmp_path).measured:
            assert sent.rows == count // 2
            assert len(pickle.dumps(sent)) < 64_000
            # Pickle writes a larger count of rows in more digits; all else must be equal.
            sizes.add(len(pickle.dumps(replace(sent, rows=0))))
    assert len(sizes) == 1


@pytest.mark.parametrize("recipe", ["scbert", "geneformer"])
def test_workers_give_the_result_of_one_process(tmp_path, tiny, recipe):
    one, three = (train_on_processes(recipe, tiny, workers, tmp_path) for workers in (1, 3))
    assert sum(sent.rows for sent in three.measured) == 101
    assert three.valid() == pytest.approx(one.valid(), rel=1e-5)
    for name in one.measured[0].metrics.keys() - {"loss"}:
        np.testing.assert_equal(three.valid(name), one.valid(name))
    for ours, theirs in zip(three.records, one.records, strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)


class ShowsFeatures(Expression):
    def step(self, model, batch):
        return {**super().step(model, batch), "features": Mean(model.layers[0].features.sum(), 1)}


class FailsInEvaluation(Expression):
    def step(self, model, batch):
        if not batch.training:
            raise MemoryError
        return super().step(model, batch)


def test_random_features_are_redrawn_by_step_and_alike_on_all_ranks(tmp_path, tiny):
    settings = tiny | {"data.encoding": "bins", "run.seed": 3}
    trial = train_on_processes(ShowsFeatures, settings, 2, tmp_path)
    expected = draw_features(5, 4, (3, 0, 5 // 2))
    assert torch.equal(trial.weights["layers.0.features"], expected)
    for sent in trial.measured:
        assert sent.metrics["features"].compute() == pytest.approx(float(expected.sum()))


def test_an_evaluation_that_fails_leaves_its_checkpoint_whole(tmp_path, tiny):
    settings = tiny | {"data.encoding": "bins", "eval.every": 3}
    failed = train_on_processes(FailsInEvaluation, settings, 2, tmp_path, may_fail=True)
    assert "MemoryError" in failed.of(Failed)[0].kinds
    assert failed.checkpoint.step == 3
    resumed = train_on_processes(Expression, settings, 2, tmp_path, resume=failed.checkpoint)
    unbroken = train_on_processes(Expression, settings, 2, tmp_path)
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)


@pytest.mark.parametrize("recipe", ["scbert", "geneformer"])
def test_a_run_in_bf16_loads_without_its_input(tmp_path, tiny, recipe):
    place = {"cluster.address": "none", "run.storage": tmp_path / "runs"}
    run = orchestra.pretrain(recipe, tiny | place | {"train.precision": "bf16"})
    for file in tmp_path.glob("*.h5ad"):
        file.unlink()
    assert np.isfinite(run.summary["valid"]["loss"])
    assert orchestra.load(run.path)(torch.ones(2, 13)).shape[:2] == (2, 13)


def test_the_demo_beats_its_baseline_on_ray(tmp_path, ray_address):
    place = {"cluster.address": ray_address, "cluster.workers": 2, "run.storage": tmp_path}
    valid = orchestra.pretrain("demo-expression", place | {"train.steps": 300}).summary["valid"]
    assert valid["loss"] < valid["baselines"]["gene_frequency"] - 0.1
    assert valid["accuracy"] > valid["baseline_accuracy"]
