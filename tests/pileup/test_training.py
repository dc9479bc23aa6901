"""PEPPER's model and loss, on simulated pileups."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import orchestra
from orchestra.workloads.pileup import Pileup, PileupModel
from orchestra.workloads.pileup.model import Pepper
from tests.ddp import train_on_processes
from tests.own_workload.helpers import stored
from tests.pileup.simulate import write_corpus, write_region

SMALL = {"model.width": 8, "model.linear_width": 8, "train.batch_size": 7}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return {"data.path": write_corpus(tmp_path_factory.mktemp("in")), "data.valid_contigs": "chr20"}


@pytest.fixture
def in_process(tmp_path):
    return {"cluster.address": "none", "run.storage": tmp_path}


def test_the_published_model_beats_the_commonest_class(data, in_process):
    settings = {"train.steps": 80, "train.batch_size": 32, "optim.schedule": "cosine"}
    run = orchestra.pretrain("pepper", {**data, **in_process, **settings})
    valid = run.summary["valid"]
    assert run.summary["parameters"] == 8_730_655
    assert valid["accuracy"] > valid["baseline_accuracy"] + 0.15
    assert valid["loss"] < valid["baselines"]["class_frequency"]

    blocks = orchestra.prepare("pepper", {**data, **in_process})
    rows = stored(blocks.path, "valid")
    labels = torch.tensor(rows["type_label"])
    with torch.no_grad():
        logits = orchestra.load(run.path)(torch.tensor(rows["images"]).view(-1, 21, 26))
    assert valid["loss"] == pytest.approx(cross_entropy(logits, labels).item(), rel=1e-4)
    said, true = logits.argmax(-1) == 1, labels == 1
    for name, among in (("precision", said), ("recall", true)):
        share = ((said & true).sum() / among.sum()).item()
        assert valid["confusion"][name]["het_alt"] == pytest.approx(share)
    counts = np.bincount(stored(blocks.path)["type_label"])
    assert valid["baseline_accuracy"] == pytest.approx(np.mean(labels.numpy() == counts.argmax()))
    frequency = -np.log(counts / counts.sum())[labels].mean()
    assert valid["baselines"]["class_frequency"] == pytest.approx(frequency, abs=1e-3)


def test_the_second_lstm_starts_where_the_first_ended_and_the_linears_are_linear():
    torch.manual_seed(0)
    model, images = Pepper(21, 26, PileupModel(4, 8)).eval(), torch.randn(3, 21, 26)
    states, final = model.encoder(images)
    assert model.encode(images).equal(model.linears(model.decoder(states, final)[0].flatten(1)))
    a, b = torch.randn(2, 168)
    assert torch.allclose(model.linears((a + b) / 2), model.linears(torch.stack([a, b])).mean(0))
    assert [layer.p for layer in model.linears[::2]] == [0.3, 0.2, 0.2, 0.2, 0.5]


class NoDropout(Pileup):
    def model(self, dataset):
        model = super().model(dataset)
        for layer in model.linears[::2]:
            layer.p = 0
        return model


def test_the_weighted_loss_is_torchs_on_two_uneven_workers(tmp_path, in_process):
    write_region(tmp_path / "a.hdf5", "chr1", 0, 7)
    settings = {**SMALL, "data.path": tmp_path / "a.hdf5", "data.valid_fraction": 0}
    trial = train_on_processes(NoDropout(), {**settings, "train.steps": 2}, 2, tmp_path)
    rows = stored(orchestra.prepare("pepper", {**settings, **in_process}).path)
    assert 0 < (rows["type_label"] == 0).sum() < 7
    torch.manual_seed(0)
    model = Pepper(21, 26, PileupModel(8, 8)).eval()
    logits = model(torch.tensor(rows["images"]).view(-1, 21, 26))
    loss = cross_entropy(logits, torch.tensor(rows["type_label"]), torch.tensor([0.3, 1, 1]))
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    first = trial.records[0]
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-5)
    assert trial.weights["base_head.weight"].equal(model.base_head.weight)


def test_a_run_is_not_continued_on_images_of_another_shape(data, in_process, tmp_path):
    settings = {**in_process, **SMALL, "train.steps": 1, "eval.max_rows": 7}
    run = orchestra.pretrain("pepper", {**data, **settings, "train.precision": "bf16"})
    write_region(tmp_path / "wide.hdf5", "chr1", 0, 9, window=33)
    later = {"data.path": tmp_path / "wide.hdf5", "run.init_from": run.path}
    with pytest.raises(orchestra.InputError, match=r"\[33, 26\], but the run's model takes \[21"):
        orchestra.pretrain("pepper", {**settings, **later})
