"""The step on real DDP processes, against plain PyTorch."""

import numpy as np
import pytest
import torch

import orchestra
from orchestra.blocks.loader import Reader, training_order
from orchestra.blocks.manifest import Manifest
from orchestra.config.schema import OptimSettings
from orchestra.runs.settings import configure
from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.guards import Guards
from orchestra.training.messages import Failed, UpdateSkipped
from orchestra.training.schedule import rate_multiplier
from tests.ddp import train_on_processes
from tests.support import final_weights
from tests.workloads import Toy, traced_rows


class Uneven(Toy):
    """Rows have from 0 to 7 targets, and one layer is used only by some of them."""

    def model(self, dataset):
        return torch.nn.ModuleList([torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)])

    def step(self, model, batch):
        x, number = batch["x"], batch["number"]
        targets = torch.arange(8) < (number % 8)[:, None]
        if not targets.any():
            return {"loss": orchestra.Mean(0.0, 0)}
        output, rare = model[0](x), number % 16 == 1
        if rare.any():
            output = output + model[1](x) * rare[:, None]
        return {"loss": orchestra.Mean(((output - x)[targets] ** 2).sum(), targets.sum())}


def plain_loop(settings, storage):
    settings = {**settings, "run.storage": storage, "cluster.address": "none"}
    manifest = Manifest.read(Location.of(orchestra.prepare(Uneven(), settings).path))
    workload = configure(Uneven(), settings)
    torch.manual_seed(0)
    model = workload.model(manifest.dataset)
    groups = workload.parameter_groups(model)
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.01)

    def loss_of(split, rows):
        columns = {k: torch.from_numpy(v) for k, v in Reader(manifest, split).gather(rows).items()}
        sums = workload.step(model, orchestra.Batch(columns, torch.tensor(rows)))["loss"].arrays
        return sums["total"] / sums["count"]

    losses = []
    for rows in training_order(manifest, 0, 8).rows(range(1, 21), range(8)):
        optimizer.zero_grad()
        (loss := loss_of("train", rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, loss_of("valid", np.arange(manifest.dataset.rows["valid"])).item()


@pytest.mark.parametrize(("workers", "micro_batch"), [(1, 8), (1, 3), (3, 3), (3, 1)])
def test_however_a_batch_is_sliced_training_equals_a_plain_loop(tmp_path, workers, micro_batch):
    settings = {"train.steps": 20, "train.batch_size": 8, "train.micro_batch_size": micro_batch}
    settings["optim"] = {"lr": 0.01, "warmup": 0, "schedule": "constant"}
    trial = train_on_processes(Uneven(), settings, workers, tmp_path)
    losses, valid = plain_loop(settings, tmp_path)
    assert [record["loss"] for record in trial.records] == pytest.approx(losses, abs=1e-5)
    assert trial.valid() == pytest.approx(valid, abs=1e-5)


def test_masks_and_rows_are_the_same_on_any_number_of_workers(tmp_path):
    results = []
    for workers in (1, 2, 3):
        (trace := tmp_path / f"trace-{workers}").mkdir()
        settings = {"train.steps": 20, "model.dropout": 0, "objective.trace": str(trace)}
        trial = train_on_processes(Toy(), settings, workers, tmp_path)
        losses = [*(record["loss"] for record in trial.records), trial.valid()]
        results.append((traced_rows(trace), traced_rows(trace, training=False), losses))
    for training, held_out, losses in results:
        assert (training, held_out) == results[0][:2]
        assert losses == pytest.approx(results[0][2], abs=1e-5)
        assert len(held_out[20]) == len(set(held_out[20])) == 31


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resume_on_three_workers_is_bit_identical(tmp_path, precision):
    settings = {"train.steps": 24, "checkpoint.every": 7, "model.batch_norm": True}
    settings |= {"train.precision": precision, "train.micro_batch_size": 6, "eval.every": 10}
    unbroken = train_on_processes(Toy(), settings, 3, tmp_path)
    resumed = train_on_processes(Toy(), settings, 3, tmp_path, Checkpoint.at(unbroken.run, 7))
    assert resumed.records[0]["step"] == 8
    assert final_weights(resumed.run) == final_weights(unbroken.run)
    assert resumed.valid() == unbroken.valid()


class Spoiled(Toy):
    """Step 3 has a NaN in one row, and step 4 has no target."""

    def step(self, model, batch):
        loss = super().step(model, batch)["loss"]
        if batch.training and batch.step == 3 and torch.distributed.get_rank() == 1:
            loss.arrays["total"] = loss.arrays["total"] * torch.nan
        return {"loss": orchestra.Mean(0.0, 0) if batch.step == 4 else loss}


def test_a_skipped_step_advances_and_changes_nothing_else(tmp_path):
    settings = {"train.steps": 5, "checkpoint.every": 1, "model.batch_norm": True}
    trial = train_on_processes(Spoiled(), settings, 2, tmp_path)
    weights = [Checkpoint.at(trial.run, n).read("model.safetensors") for n in range(2, 6)]
    assert weights[0] == weights[1] == weights[2] != weights[3]
    assert [record.get("skipped") for record in trial.records][2:4] == ["non_finite", "no_target"]
    assert trial.of(UpdateSkipped) == [UpdateSkipped(3, "non_finite")]


class Counting(Toy):
    def step(self, model, batch):
        if batch.training and batch.step == 2:
            torch.distributed.all_reduce = lambda tally: None
        return super().step(model, batch)


def test_nothing_advances_when_the_ones_do_not_add_up(tmp_path):
    trial = train_on_processes(Counting(), {"train.steps": 3}, 2, tmp_path, may_fail=True)
    assert [record["step"] for record in trial.records] == [1]
    assert trial.of(Failed)[0].message == "1 of 2 ranks completed the all-reduce"


class Stale(Toy):
    """From step 2 on, the all-reduce adds what the peer sent for step 1, as an aborted one may."""

    def step(self, model, batch):
        if batch.training and batch.step == 1:
            reduce, self.first = torch.distributed.all_reduce, []

            def repeating(tally):
                if self.first:
                    return tally.add_(self.first[0])
                self.first.append(tally.clone())
                return reduce(tally)

            torch.distributed.all_reduce = repeating
        return super().step(model, batch)


def test_an_earlier_steps_confirmation_does_not_count(tmp_path):
    trial = train_on_processes(Stale(), {"train.steps": 3}, 2, tmp_path, may_fail=True)
    assert [record["step"] for record in trial.records] == [1]
    assert "PeerLostError" in trial.of(Failed)[0].kinds


class Collectives(Toy):
    """Reports how many collectives the process group had seen before the evaluation."""

    def step(self, model, batch):
        seen = torch.distributed.group.WORLD._get_sequence_number_for_group()
        return {**super().step(model, batch), "collectives": orchestra.Mean(seen, 1)}


def test_accumulation_adds_no_all_reduce(tmp_path):
    counts = [
        train_on_processes(
            Collectives(), {"train.steps": 5, "train.micro_batch_size": size}, 2, tmp_path
        ).valid("collectives")
        for size in (16, 2)
    ]
    assert counts[0] == counts[1] > 5


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns_as_full_precision_does(tmp_path, precision):
    settings = {"train.steps": 60, "optim.lr": 0.01}
    full = train_on_processes(Toy(), settings, 1, tmp_path)
    half = train_on_processes(Toy(), {**settings, "train.precision": precision}, 1, tmp_path)
    assert half.valid() != full.valid()
    assert half.valid() == pytest.approx(full.valid(), rel=0.1)
    assert not half.of(UpdateSkipped)


def test_an_overflow_lowers_the_loss_scale_and_is_no_fault():
    guards = Guards()
    assert guards.reason_to_skip(10, 1.0, np.inf, scaled=True, skip_spikes=False) == "overflow"
    assert (guards.loss_scale, guards.non_finite_streak) == (2**15, 0)
    assert guards.reason_to_skip(10, np.nan, np.nan, scaled=True, skip_spikes=False) == "non_finite"


def test_a_spike_is_skipped_and_a_lasting_change_is_accepted():
    guards, noise = Guards(), iter(np.random.default_rng(0).normal(0, 0.01, 400))

    def judge(loss, norm):
        return guards.reason_to_skip(10, loss + next(noise), norm, False, skip_spikes=True)

    assert {judge(1, 1) for _ in range(200)} == {None}
    assert [judge(1, 5), judge(0.5, 1), judge(3, 1)] == ["spike", None, "spike"]
    assert [judge(3, 1) for _ in range(10)][-1] is None


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", [0.5, 1, 1, 0.55, 0.1]),
        ("linear", [0.5, 1, 1, 0.55, 0.1]),
        ("constant", [0.5, 1, 1, 1, 1]),
        ("wsd", [0.5, 1, 1, 1, 0.1]),
    ],
)
def test_schedules(schedule, rates):
    settings = OptimSettings(lr=1.0, min_lr=0.1, warmup=0.1, schedule=schedule)
    assert [rate_multiplier(settings, 100, s) for s in (5, 10, 11, 56, 500)] == pytest.approx(rates)
