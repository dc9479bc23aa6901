"""A loss that would be reported wrongly, or is not finite at the end, fails the run."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import orchestra
from orchestra import Mean
from tests.support import journal
from tests.workloads import Toy


@pytest.fixture
def train(tmp_path):
    def run(step, **settings):
        workload = type("Work", (Toy,), {"step": lambda self, model, batch: step(model, batch)})
        base = {"cluster.address": "none", "run.storage": tmp_path, "run.name": "run"}
        base |= {"train.steps": 3, "model.batch_norm": True, "model.dropout": 0.5}
        return orchestra.pretrain(
            workload, base | {k.replace("__", "."): v for k, v in settings.items()}
        )

    return run


def errors(model, batch):
    return (model(batch["x"]) - batch["x"]).square()


def summed(values):
    return Mean(values.sum(), values.numel())


def a_mean_as_the_total(model, batch):
    return {"loss": Mean(errors(model, batch).mean(), batch["x"].numel())}


def a_mean_of_random_targets(model, batch):
    targets = torch.rand(len(batch.ids), 500) < 0.15
    losses = (5 + errors(model, batch)[:, :1].tanh() / 10).expand_as(targets)[targets]
    return {"loss": Mean(losses.mean(), targets.sum())}


def a_mean_of_few_random_targets(model, batch):
    targets = torch.rand(len(batch.ids), 32) < 0.15
    losses = (5 + errors(model, batch)[:, :1].tanh()).expand_as(targets)[targets]
    return {"loss": Mean(losses.mean(), targets.sum())}


def another_metrics_mean(model, batch):
    found = errors(model, batch)
    return {"loss": summed(found), "error": Mean(found.mean(), found.numel())}


def a_sum_over_one(model, batch):
    return {"loss": Mean(errors(model, batch).sum(), 1)}


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (a_mean_as_the_total, r"'loss' whose total stays.*Mean\(mean \* count, count\)"),
        (a_mean_of_random_targets, "'loss' whose total stays"),
        (a_mean_of_few_random_targets, "'loss' whose total stays"),
        (another_metrics_mean, "'error' whose total stays"),
        (a_sum_over_one, "'loss' whose count stays.*number of targets"),
    ],
)
def test_parts_that_do_not_add_up_are_refused_before_any_step(train, tmp_path, step, words):
    with pytest.raises(orchestra.ConfigError, match=words):
        train(step)
    assert not journal(tmp_path / "run", event="group_started")


def contrastive(model, batch):
    logits = model(batch["x"]) @ model(batch["x"] + 0.1).T
    return {"loss": summed(cross_entropy(logits, torch.arange(len(logits)), reduction="none"))}


def retrieval(model, batch):
    logits = model(batch["x"]) @ model(batch["x"] + 0.1).T
    hits = logits.argmax(1) == torch.arange(len(logits))
    ranks = (logits >= logits.diagonal()[:, None]).sum(1)
    return {**contrastive(model, batch), "top": summed(hits.float()), "mrr": summed(1 / ranks)}


def few_random_targets(model, batch):
    return {"loss": summed(errors(model, batch)[torch.rand(batch["x"].shape) < 0.15])}


def a_mean_of_means(model, batch):
    return {"loss": Mean(errors(model, batch).mean(), 1)}


@pytest.mark.parametrize("step", [retrieval, few_random_targets, a_mean_of_means])
@pytest.mark.parametrize("seed", range(3))
def test_sound_losses_pass_with_dropout_and_batch_norm(train, step, seed):
    assert train(step, run__seed=seed).summary["status"] == "finished"


def spoiled_when(condition):
    def step(model, batch):
        return {"loss": summed(errors(model, batch) * (torch.nan if condition(batch) else 1))}

    return step


@pytest.mark.parametrize(
    ("condition", "held_out", "what"),
    [
        (lambda batch: not batch.training, 0.05, "held-out loss"),
        (lambda batch: batch.training and batch.step > 1, 0.05, "training loss"),
        (lambda batch: batch.step == 3, 0, "training loss"),
    ],
)
def test_a_run_that_ends_on_nan_has_failed_however_often_it_is_asked(
    train, tmp_path, condition, held_out, what
):
    for _ in range(2):
        with pytest.raises(orchestra.TrainingError, match=f"The {what} .*not finite at the last"):
            train(spoiled_when(condition), data__valid_fraction=held_out)
        assert journal(tmp_path / "run", event="ended")[-1]["status"] == "failed"


def test_one_bad_batch_at_the_end_is_forgiven_if_the_held_out_loss_is_finite(train):
    run = train(spoiled_when(lambda batch: batch.training and batch.step == 3))
    assert (run.summary["status"], run.summary["faults"][0]["kind"]) == ("finished", "non_finite")
