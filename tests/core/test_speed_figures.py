"""What a run says of its own speed: waits, utilisation and traces."""

import json
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import orchestra
from orchestra.runs.settings import configure
from orchestra.training import replica
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.feed import Share
from orchestra.training.flops import flops_per_row, peak_flops
from orchestra.training.recorder import DATA_WAIT, SAVE_WAIT, Meter, tokens_in_a_row
from tests.ddp import train_on_processes
from tests.support import final_weights, journal
from tests.workloads import Toy


def train_here(workload, storage, settings):
    settings = {"cluster.address": "none", "run.storage": storage, "log.every": 1, **settings}
    return orchestra.pretrain(workload, settings).path


def test_a_reading_covers_the_time_since_the_last():
    clock = SimpleNamespace(now=0.0)
    meter = Meter(10, batch_size=8, length=100, peak_rows_per_s=32, clock=lambda: clock.now)
    for kind, seconds in [(DATA_WAIT, 1), (SAVE_WAIT, 2), (DATA_WAIT, 2)]:
        with meter.waiting(kind):
            clock.now += seconds
    rates = {"rows_per_s": 8, "tokens_per_s": 800, "mfu": 0.25}
    assert meter.read(15) == {**rates, "data_wait_s": 3, "save_wait_s": 2}
    with meter.waiting(SAVE_WAIT):
        clock.now += 7
    meter.restart(15)
    clock.now += 1
    assert meter.read(16) == {**rates, "data_wait_s": 0, "save_wait_s": 7}


@pytest.mark.parametrize(
    ("name", "shape", "kind", "tokens"),
    [
        ("tokens", (9,), "uint8", 9),
        ("x", (9,), "int64", None),
        ("tokens", (9,), "float32", None),
        ("tokens", (9, 2), "int32", None),
    ],
)
def test_only_tokens_are_counted_as_tokens(name, shape, kind, tokens):
    assert tokens_in_a_row(orchestra.Dataset({name: shape}, {name: kind})) == tokens


def test_waits_are_journalled_with_the_step_that_they_held_up(tmp_path, monkeypatch):
    prefetch = replica.prefetch

    def late_third(*arguments, **options):
        for number, share in enumerate(prefetch(*arguments, **options), 1):
            time.sleep(0.05 * (number == 3))
            yield share

    monkeypatch.setattr(replica, "prefetch", late_third)
    run = train_here(Toy(), tmp_path, {"train.steps": 4, "checkpoint.every": 2})
    records = journal(run, "metrics", split="train")
    assert records[2]["data_wait_s"] >= 0.05
    assert [record["save_wait_s"] > 0 for record in records] == [False, False, True, False]
    assert "mfu" not in records[0]


def test_training_goes_on_while_a_timed_checkpoint_is_being_written(tmp_path, monkeypatch):
    write, reached, in_time = Checkpoint.write, threading.Event(), []

    def held_up(self, files):
        in_time.append(reached.wait(20))
        write(self, files)

    class Signalling(Toy):
        def step(self, model, batch):
            if batch.step == 5:
                reached.set()
            return super().step(model, batch)

    monkeypatch.setattr(Checkpoint, "write", held_up)
    run = train_here(Signalling(), tmp_path, {"train.steps": 5, "checkpoint.every_s": 1e-6})
    assert in_time == [True, True]
    assert [event["step"] for event in journal(run, event="checkpoint")] == [1, 5]


def test_each_rank_traces_the_chosen_steps_and_learns_the_same(tmp_path):
    plain = train_on_processes(Toy(), {"train.steps": 4}, 2, tmp_path)
    traced = train_on_processes(Toy(), {"train.steps": 4, "log.profile": [1, 3]}, 2, tmp_path)
    traces = sorted(Path(str(traced.run), "profiles").iterdir())
    assert [t.name for t in traces] == [f"step-{s}-rank-{r}.json" for s in (1, 3) for r in (0, 1)]
    for trace in traces:
        names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
        assert names.count("aten::linear") == 5
        assert "Optimizer.step#AdamW.step" in names
    assert final_weights(traced.run) == final_weights(plain.run)


def test_a_trace_that_cannot_be_made_is_only_a_warning(tmp_path, caplog):
    class Blocking(Toy):
        def step(self, model, batch):
            (tmp_path / "run/profiles").touch()
            return super().step(model, batch)

    settings = {"run.name": "run", "train.steps": 2, "log.profile": [1, 9]}
    assert journal(train_here(Blocking(), tmp_path, settings), event="ended", status="finished")
    assert "could not write its trace of step 1" in caplog.text
    assert "log.profile has [9], but the run ends at step 2" in caplog.text


def test_a_rows_flops_are_six_times_the_weights_that_multiply_it():
    workload = configure(Toy(), {})
    workload.dataset = None
    share = Share(torch.arange(4), {"x": torch.ones(4, 8)})
    weights = 8 * 32 + 3 * 32 * 32 + 32 * 8
    assert flops_per_row(workload, share, "fp32", torch.device("cpu")) == 6 * weights


@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989e12),
        ("NVIDIA H100 PCIe", "bf16", 756e12),
        ("NVIDIA A100-SXM4-80GB", "fp16", 312e12),
        ("NVIDIA A100-SXM4-80GB", "fp32", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
        ("NVIDIA L40", "bf16", None),
    ],
)
def test_a_peak_is_given_only_for_a_device_that_is_known(name, precision, peak):
    assert peak_flops(name, precision) == peak
