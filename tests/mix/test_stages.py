"""A run that starts from another's checkpoint, and a `wsd` run that is made longer."""

import logging
import shutil
from pathlib import Path

import pytest

import orchestra
from tests.mix.helpers import Numbers, mix_of, write_numbers
from tests.support import final_weights, journal
from tests.workloads import Toy

WSD = {"optim.schedule": "wsd", "optim.warmup": 10, "checkpoint.keep": 1, "eval.every": 50}


def train(storage, name, steps, settings=WSD, workload=Toy):
    own = {"run.storage": str(storage), "run.name": name, "train.steps": steps}
    return orchestra.pretrain(workload(), {"cluster.address": "none", **settings, **own})


def rates(run):
    return {one["step"]: one["lr"] for one in journal(run, "metrics", split="train")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    storage = tmp_path_factory.mktemp("stages")
    return train(storage, "short", 200), train(storage, "long", 400)


@pytest.fixture
def storage(runs, tmp_path):
    return shutil.copytree(Path(runs[0]).parent, tmp_path / "runs")


def test_a_wsd_run_made_longer_has_the_weights_of_one_that_always_was(runs, storage, caplog):
    short, long = runs
    with caplog.at_level(logging.INFO):
        longer = train(storage, "short", 400)
    assert final_weights(longer) == final_weights(long)
    assert rates(longer) == rates(long)
    assert longer.summary["steps_lost"] == 0
    assert (
        "stays at 0.001 until step 320, then falls from 0.001 to 0.0001 by step 400" in caplog.text
    )
    kept = Path(longer, "length-200")
    assert final_weights(kept) == final_weights(short)
    assert rates(kept) == rates(short)
    loss = orchestra.evaluate(kept, {"cluster.address": "none"}, workload=Toy)["loss"]
    assert loss == pytest.approx(short.summary["valid"]["loss"])
    assert train(storage, "short", 400) == longer


def test_the_warm_up_keeps_its_steps_and_the_config_gives_the_run_again(tmp_path):
    settings = {"optim.schedule": "wsd", "optim.warmup": 0.25, "optim.decay_share": 0.5}
    train(tmp_path, "run", 20, settings)
    config = tmp_path / "run/config.yaml"
    orchestra.pretrain(config, {"train.steps": 30})
    run = train(tmp_path, "run", 60, settings | {"log.every": 1})
    again = orchestra.pretrain(config, {"run.name": "again"})
    assert final_weights(again) == final_weights(run)
    assert [step for step, rate in rates(again).items() if rate == 1e-3] == list(range(5, 32))
    assert {one.name for one in Path(run).glob("length-*")} == {"length-20", "length-30"}


def test_without_that_checkpoint_it_goes_on_at_the_lowest_rate_and_says_so(storage, caplog):
    shutil.rmtree(storage / "short/checkpoints/step-160")
    run = train(storage, "short", 220)
    assert "no checkpoint of step 160" in caplog.text
    assert rates(run)[220] == pytest.approx(1e-4)
    assert not list(Path(run).glob("length-*"))


def test_a_stage_with_the_optimiser_goes_on_exactly(runs, storage, caplog):
    settings = {
        "run.init_from": runs[0].path,
        "run.init_checkpoint": 160,
        "run.init_optimizer": True,
    }
    with caplog.at_level(logging.INFO):
        stage = train(storage, "stage", 400, settings)
    assert "the weights and the optimiser of" in caplog.text
    assert "step 160" in caplog.text
    assert final_weights(stage) == final_weights(runs[1])
    assert min(rates(stage)) == 170
    assert stage.summary["steps_lost"] == 0
    assert rates(
        train(storage, "cooler", 170, settings | {"optim.lr": 5e-4, "optim.schedule": "constant"})
    ) == {170: 5e-4}
    with pytest.raises(orchestra.ConfigError, match=r"count on from .*160, so a length of 100"):
        train(storage, "none", 100, settings)
    with pytest.raises(orchestra.ConfigError, match=r"trained with optim\.name=adamw"):
        train(storage, "other", 400, settings | {"optim.name": "sgd"})


def test_the_checkpoint_is_chosen(runs, storage):
    still = {"run.init_from": runs[0].path, "optim.lr": 1e-30, "optim.weight_decay": 0}
    for which, step in {160: 160, "last": 200}.items():
        run = train(storage, f"from-{which}", 1, still | {"run.init_checkpoint": which})
        assert (
            final_weights(run)
            == Path(runs[0], f"checkpoints/step-{step}/model.safetensors").read_bytes()
        )
    with pytest.raises(orchestra.ConfigError, match="has no checkpoint '7'"):
        train(storage, "none", 1, still | {"run.init_checkpoint": 7})
    orchestra.export(runs[0], storage / "export", workload=Toy)
    with pytest.raises(orchestra.ConfigError, match="has weights but no optimiser"):
        train(
            storage, "none", 999, {"run.init_from": storage / "export", "run.init_optimizer": True}
        )


def test_a_stage_with_other_weights_keeps_each_sources_place(tmp_path):
    paths = {
        name: write_numbers(tmp_path / f"{name}.npy", range(at, at + 300))
        for name, at in (("a", 0), ("b", 500))
    }
    level = {"optim.schedule": "constant", "optim.warmup": 0}
    first = train(tmp_path, "first", 8, level | {"mix": mix_of(paths, a=3, b=1)}, Numbers)
    settings = {
        "run.init_from": first.path,
        "run.init_optimizer": True,
        "mix": mix_of(paths, a=1, b=1),
    }
    whole = train(
        tmp_path, "whole", 16, level | {"mix": mix_of(paths, a={0: 3, 9: 1}, b=1)}, Numbers
    )
    assert final_weights(train(tmp_path, "stage", 16, settings, Numbers)) == final_weights(whole)


def test_an_anneal_falls_from_the_rate_at_which_it_branches(runs, storage, caplog):
    settings = {"run.init_from": storage / "short", "run.init_optimizer": True, "log.every": 1}
    settings |= {"run.init_checkpoint": 160}
    assert list(rates(train(storage, "anneal", 163, settings)).values()) == pytest.approx(
        [1e-3, 7e-4, 4e-4]
    )
    # It has no checkpoint of its own from before its decay, and its origin may be gone.
    shutil.rmtree(storage / "short")
    assert rates(train(storage, "anneal", 165, settings))[165] == pytest.approx(1e-4)
    assert "no checkpoint of step 160" in caplog.text


def test_a_stage_is_stale_once_its_origin_has_gone_on(tmp_path):
    settings = {"run.init_from": train(tmp_path, "first", 2, {}).path}
    assert train(tmp_path, "stage", 1, settings) == train(tmp_path, "stage", 1, settings)
    train(tmp_path, "first", 3, {})
    with pytest.raises(orchestra.ConfigError, match="first has gone on since it gave its weights"):
        train(tmp_path, "stage", 1, settings)
