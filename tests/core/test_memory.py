"""The rehearsal, the choice of a micro-batch, running out of memory, and `estimate`."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestra
from orchestra.cli import main
from orchestra.commands import estimate as estimating
from orchestra.training import memory
from tests.support import final_weights, journal
from tests.workloads import Toy, traced_rows

MIB = 2**20


@pytest.fixture
def settings(tmp_path):
    return {"cluster.address": "none", "run.storage": tmp_path, "train.steps": 3}


def micro_batches(run):
    return [event["micro_batch_size"] for event in journal(run.path, event="group_started")]


class Hungry(Toy):
    """Its backward pass needs 4 MiB for each row, and 8 MiB whatever the rows."""

    def step(self, model, batch):
        loss = super().step(model, batch)["loss"].arrays
        kept = torch.ones((len(batch.ids) + 2) * MIB)
        return {"loss": orchestra.Mean(loss["total"] * kept[0], loss["count"])}


def test_the_first_micro_batch_is_one_that_fits(settings, monkeypatch, caplog):
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: type("Info", (), {"rss": 0}))
    monkeypatch.setattr(memory, "free_bytes", lambda _: 400 * MIB)
    settings["train.batch_size"] = 512
    with caplog.at_level("INFO", "orchestra"):
        run = orchestra.pretrain(Hungry, settings)
    (measured,) = journal(run.path, event="memory_measured")
    assert measured["per_row_bytes"] == pytest.approx(4 * MIB, rel=0.01)
    assert measured["fixed_bytes"] == pytest.approx(8 * MIB, rel=0.05)
    assert (measured["rows_that_fit"], micro_batches(run), run.summary["faults"]) == (77, [64], [])
    assert "A row takes 4 MiB, and 400 MiB is free: 64 rows at a time" in caplog.text

    monkeypatch.setattr(memory, "free_bytes", lambda _: 40_000 * MIB)
    longer = {**settings, "run.name": Path(run.path).name, "train.steps": 4}
    assert micro_batches(orchestra.pretrain(Hungry, longer)) == [64, 64]
    assert micro_batches(orchestra.pretrain(Hungry, {**settings, "run.name": "roomy"})) == [512]


def test_the_rehearsal_leaves_no_mark_on_a_model_that_is_given_twice(settings, monkeypatch):
    class Kept(Toy):
        def __init__(self):
            torch.manual_seed(0)
            self.net = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8))

        def model(self, dataset):
            return self.net

    rehearsed = orchestra.pretrain(Kept(), {**settings, "run.name": "rehearsed"})
    monkeypatch.setattr("orchestra.nodes.pool.NodePool.rehearse", lambda *_: None)
    plain = orchestra.pretrain(Kept(), {**settings, "run.name": "plain"})
    assert journal(rehearsed.path, event="memory_measured")
    assert final_weights(rehearsed.path) == final_weights(plain.path)


SHIFTS = np.random.default_rng(0)
STEPS = 0


def test_the_rehearsal_leaves_no_mark_on_what_a_step_keeps(settings, monkeypatch):
    def train(name):
        monkeypatch.setitem(globals(), "SHIFTS", np.random.default_rng(0))
        monkeypatch.setitem(globals(), "STEPS", 0)
        torch.manual_seed(0)
        net = torch.nn.Linear(8, 8)

        class Keeping(Toy):
            calls = [0]  # noqa: RUF012

            def __init__(self):
                self.centre, self.lock = torch.zeros(8), threading.Lock()

            def model(self, dataset):
                return net

            def step(self, model, batch):
                global STEPS
                with self.lock, torch.no_grad():
                    STEPS += 1
                    self.calls[0] += 1
                    self.centre.lerp_(batch["x"].mean(0), 0.1)
                    model.bias.mul_(0.9)
                errors = (model(batch["x"]) - self.centre - SHIFTS.normal()).square()
                return {"loss": orchestra.Mean(errors.sum(), errors.numel())}

        run = orchestra.pretrain(Keeping(), {**settings, "run.name": name})
        return run, (final_weights(run.path), STEPS, Keeping.calls)

    rehearsed, marks = train("rehearsed")
    assert journal(rehearsed.path, event="memory_measured")
    monkeypatch.setattr("orchestra.nodes.pool.NodePool.rehearse", lambda *_: None)
    assert marks == train("plain")[1]


class Failing(Toy):
    message, most = "", 0

    def step(self, model, batch):
        if batch.step and len(batch.ids) > self.most:
            raise RuntimeError(self.message)
        return super().step(model, batch)


def test_an_error_that_may_mean_memory_is_worth_one_halving(settings):
    class Tight(Failing):
        message, most = "cuFFT error: CUFFT_INTERNAL_ERROR", 16

    class Broken(Tight):
        most = 0

    assert micro_batches(orchestra.pretrain(Tight, settings)) == [32, 16]
    with pytest.raises(orchestra.TrainingError, match="CUFFT_INTERNAL_ERROR"):
        orchestra.pretrain(Broken, {**settings, "run.name": "broken"})
    groups = journal(settings["run.storage"] / "broken", event="group_started")
    assert [group["micro_batch_size"] for group in groups] == [32, 16]


def test_the_summary_and_the_report_have_the_peak(settings):
    run = orchestra.pretrain(Toy, settings)
    peak = memory.peak_bytes(torch.device("cpu"))
    assert 0.9 * peak < run.summary["peak_memory_bytes"] <= peak
    assert "peak memory" in Path(run.path, "report.html").read_text()


def test_an_estimate_scales_a_part_of_each_step_and_leaves_only_blocks(
    settings, tmp_path, monkeypatch
):
    class Watched(Toy):
        def after_evaluation(self, step, metrics):
            raise AssertionError("This is no run")

    monkeypatch.setattr(estimating._Timer, "seconds_a_step", 0.5)
    (trace := tmp_path / "trace").mkdir()
    settings |= {"run.storage": tmp_path / "runs", "objective.trace": str(trace)}
    settings |= {"train.steps": 17, "train.micro_batch_size": 2, "checkpoint.every": 2}
    found = orchestra.estimate(Watched, settings)
    assert [len(rows) for step, rows in traced_rows(trace).items() if step] == [8] * 17
    assert (found["steps_per_s"], found["hours"]) == (0.5, pytest.approx(34 / 3600))
    assert (found["epochs"], found["micro_batch_size"]) == (1.0, 2)
    assert [path.name for path in settings["run.storage"].iterdir()] == ["blocks"]

    run = orchestra.pretrain(Toy, settings)
    assert found["parameters"] == run.summary["parameters"]
    stored = [*tmp_path.rglob("*.arrow"), *Path(run.path).glob("checkpoints/*/*")]
    kept = sum(path.stat().st_size for path in stored)
    assert kept <= found["disk_bytes"] <= 1.5 * kept


def test_the_command_stops_a_long_run_once_it_has_timed_enough(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(estimating, "_TIMED_S", 0.2)
    words = ["estimate", "demo", "cluster.address=none", f"run.storage={tmp_path}"]
    words += ["train.steps=100000000", "train.batch_size=2"]
    assert main([*words, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["hours"] == pytest.approx(1e8 / found["steps_per_s"] / 3600)
    assert min(found[key] for key in ("peak_memory_bytes", "epochs", "disk_bytes")) > 0
    assert main(words) == 0
    assert "for 100,000,000 steps" in capsys.readouterr().out
