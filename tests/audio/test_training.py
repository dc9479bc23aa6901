import numpy as np
import pytest
import torch

import orchestra
from orchestra.workloads.audio import Audio, AudioModel
from orchestra.workloads.audio.model import APC
from tests.audio.nan_padding import NanPadded
from tests.audio.sounds import save, speech
from tests.ddp import train_on_processes


def pretrain(recipe, storage, settings):
    here = {"cluster.address": "none", "run.storage": storage}
    return orchestra.pretrain(recipe, {**here, **settings})


@pytest.mark.parametrize("codes", [None, 16], ids=["apc", "vq-apc"])
def test_mixed_lengths_give_the_same_loss_and_gradient_on_1_2_and_4_workers(tmp_path, codes):
    """In s3prl the features were split across devices, and the list of their lengths was not."""
    # On four workers, at least one gets only rows that are too short to have a target.
    for split, lengths in {"train": [60, 37, 9, 5, 4, 3, 1], "valid": [50, 2, 21]}.items():
        for length in lengths:
            save(tmp_path / f"{split}/{length}.wav", speech(1, skip=length)[: 240 + 160 * length])
    settings = {
        "data.path": tmp_path / "train",
        "data.valid_path": tmp_path / "valid",
        "data.length": 64,
        "model": {"width": 24, "dropout": 0.0, "codes": codes},
        "train": {"steps": 1, "batch_size": 7},
        # One such step moves each weight by exactly its gradient.
        "optim": {"name": "sgd", "lr": 1, "clip": 0, "weight_decay": 0},
        "optim.warmup": 0,
        "optim.schedule": "constant",
    }
    one = train_on_processes(Audio(), settings, 1, tmp_path / "runs")
    torch.manual_seed(0)
    initial = APC(80, AudioModel(**settings["model"])).state_dict()

    def gradient(trial):
        weights = trial.weights
        return torch.cat([(initial[name] - weights[name]).flatten() for name in initial])

    assert gradient(one).norm().item() == pytest.approx(one.records[0]["grad_norm"], rel=1e-4)
    assert gradient(one).abs().max() > 1e-3
    for workload, workers in [(Audio(), 2), (Audio(), 4), (NanPadded(), 1), (NanPadded(), 4)]:
        trial = train_on_processes(workload, settings, workers, tmp_path / "runs")
        assert trial.records[0]["loss"] == pytest.approx(one.records[0]["loss"], rel=1e-6)
        torch.testing.assert_close(gradient(trial), gradient(one), rtol=0, atol=1e-7)
        for name in ["loss", "codebook"] if codes else ["loss"]:
            assert trial.valid(name) == pytest.approx(one.valid(name), rel=1e-6)


@pytest.mark.parametrize(("recipe", "parameters"), [("apc", 4_105_296), ("vq-apc", 4_630_096)])
def test_published_recipes_train_and_load(tmp_path, recipe, parameters):
    for index in range(40):
        save(tmp_path / f"audio/{index}.wav", speech(0.2)[: 1200 + 40 * index])
    run = pretrain(recipe, tmp_path / "runs", {"data.path": tmp_path / "audio", "train.steps": 1})
    assert run.summary["parameters"] == parameters
    assert ("codebook" in run.summary["valid"]) == (recipe == "vq-apc")
    output = orchestra.load(run.path)(torch.zeros(2, 7, 80))
    assert (output.prediction.shape, output.embedding.shape) == ((2, 7, 80), (2, 7, 512))


def test_the_demo_is_a_quarter_below_the_copy_baseline_after_200_steps(tmp_path):
    valid = pretrain("demo-audio", tmp_path, {"train.steps": 200}).summary["valid"]
    assert valid["loss"] < 0.75 * valid["baselines"]["copy"]
    assert valid["loss"] < 0.85 * valid["baselines"]["zero"]


def test_a_run_on_silence_warns_that_its_codebook_has_collapsed(tmp_path, caplog):
    for seconds in (17, 18):
        save(tmp_path / f"audio/{seconds}.wav", np.zeros(16000 * seconds))
    small = {"model.codes": 64, "model.width": 16, "train.steps": 2}
    run = pretrain("demo-audio", tmp_path / "runs", {"data.path": tmp_path / "audio", **small})
    assert run.summary["valid"]["codebook"]["size"] == 64
    assert "The codebook has collapsed at step 2" in caplog.text
