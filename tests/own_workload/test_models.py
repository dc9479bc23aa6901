"""Models, settings and hooks as people write them, and the mistakes that they make."""

import enum
import inspect
import pickle
import random
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
from torch import nn

import orchestra
from orchestra import ConfigError, Mean
from orchestra.cluster.shipping import dumps
from orchestra.training.checkpoint import Checkpoint
from orchestra.workloads.audio import AudioData, AudioSource
from orchestra.workloads.expression import ExpressionData, ExpressionSource
from tests.ddp import train_on_processes
from tests.own_workload.helpers import Notebook, Plain, X
from tests.support import final_weights, journal


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.first, self.norm, self.last = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6)
        self.last.weight = self.first.weight
        self.sometimes, self.never = nn.Linear(6, 6), nn.Linear(6, 6)

    def reconstruct(self, x, extra):
        x = self.last(self.norm(self.first(self.frozen(x))))
        return x + self.sometimes(x) if extra else x


class AwkwardWork(Plain):
    def model(self, dataset):
        return Awkward()

    def optimizer(self, groups):
        return torch.optim.RMSprop(groups, lr=0.01, momentum=0.5)

    def step(self, model, batch):
        error = (model.reconstruct(batch["x"], batch.step % 4 == 3) - batch["x"]) ** 2
        return {"loss": Mean(error.sum(), error.numel())}


def test_tied_frozen_unused_and_batch_norm_train_and_resume_on_two_workers(tmp_path):
    settings = {"train.steps": 8, "checkpoint.every": 2, "checkpoint.keep": 9}
    whole = train_on_processes(AwkwardWork(), settings, 2, tmp_path)
    # At step 2 one layer has no optimiser state yet.
    resumed = train_on_processes(
        AwkwardWork(), settings, 2, tmp_path, resume=Checkpoint.all_of(whole.run)[0]
    )
    assert len(resumed.records) < len(whole.records)
    assert final_weights(resumed.run) == final_weights(whole.run)
    torch.manual_seed(0)
    initial, final = Awkward().state_dict(), whole.weights
    unmoved = {name.partition(".")[0] for name in initial if initial[name].equal(final[name])}
    assert unmoved == {"frozen", "never"}
    assert final["first.weight"].equal(final["last.weight"])
    assert final["norm.num_batches_tracked"] == 8


def test_loading_keeps_ties_and_the_callers_random_numbers(train):
    run = train(AwkwardWork())
    assert run.summary["parameters"] == 4 * 42 - 36 + 12

    def draws(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        action()
        return random.random(), np.random.random(), torch.rand(()).item()

    assert draws(lambda: orchestra.load(run.path)) == draws(lambda: None)
    model = orchestra.load(run.path)
    assert model.first.weight is model.last.weight
    assert not model.training


class Shape(enum.Enum):
    WIDE = 1
    DEEP = 2


@dataclass
class Sizes:
    widths: list[int] = field(default_factory=lambda: [4])
    kernel: tuple[int, int] = (3, 3)


@dataclass(frozen=True)
class OwnModel:
    shape: Shape = Shape.WIDE
    activation: Literal["relu", "gelu"] = "relu"
    table: Path | None = None
    sizes: Sizes = field(default_factory=Sizes)


@dataclass(frozen=True)
class OwnData:
    rows: int = orchestra.setting(200, minimum=32)


class Typed(Plain):
    data_settings, model_settings = OwnData, OwnModel

    def source(self):
        return orchestra.ArraySource({"x": X[: self.config.data.rows]})

    def model(self, dataset):
        model = super().model(dataset)
        model.settings = self.config.model
        return model


def test_typed_settings_reach_the_model_and_come_back_from_the_run(train):
    settings = {"shape": "DEEP", "activation": "gelu", "table": Path("/t"), "sizes.widths": [8, 9]}
    run = train(Typed, {"model": settings, "data.rows": "100", "data.valid_fraction": 0.5})
    assert run.summary["valid"]["rows"] == pytest.approx(50, abs=2)
    expected = OwnModel(Shape.DEEP, "gelu", Path("/t"), Sizes([8, 9]))
    assert orchestra.load(run.path).settings == expected
    assert orchestra.pretrain(Path(run.path, "config.yaml")) == run


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.sizes.width", 1, "The nearest is 'model.sizes.widths'"),
        ("model.activation", "tanh", "model.activation=tanh is not allowed"),
        ("model.shape", "ROUND", "model.shape=ROUND is not allowed"),
        ("data.rows", 5, "at least 32"),
    ],
)
def test_a_wrong_value_of_an_own_setting_is_refused(train, key, value, message):
    with pytest.raises(ConfigError, match=message):
        train(Typed, {key: value})


class Spread(orchestra.MetricState):
    def __init__(self, x):
        super().__init__(rows=len(x), total=x.sum(0), squares=x.square().sum(0))

    def compute(self):
        rows, total, squares = self.arrays.values()
        return np.sqrt(squares / rows - (total / rows) ** 2)


class Hooked(Plain):
    def source(self):
        return orchestra.ArraySource({"x": X}, valid={"x": X[:77]})

    def parameter_groups(self, model):
        return [{"params": [model.weight]}, {"params": model.bias, "lr": 0.0}]

    def optimizer(self, groups):
        return torch.optim.Adagrad(groups, lr=0.5)

    def schedule(self, step):
        return 1 / step

    def step(self, model, batch):
        return {**super().step(model, batch), "spread": Spread(batch["x"])}


def test_an_own_optimiser_schedule_groups_and_metric_are_used(train):
    run = train(Hooked(), {"log.every": 1})
    rates = [record["lr"] for record in journal(run.path, "metrics", split="train")]
    assert rates == pytest.approx([0.5 / step for step in range(1, 5)])
    torch.manual_seed(0)
    initial, final = nn.Linear(6, 6), orchestra.load(run.path)
    assert final.bias.equal(initial.bias)
    assert not final.weight.equal(initial.weight)
    assert run.summary["valid"]["spread"] == pytest.approx(X[:77].std(0), rel=1e-5)


def test_an_own_check_that_fails_stops_the_run_with_its_remedy(train):
    class Checked(Plain):
        def checks(self):
            return [orchestra.Check("my kernel", lambda device: 1 / 0, "Build it again.")]

    with pytest.raises(orchestra.NodeCheckError, match=r"(?s)my kernel.*Build it again"):
        train(Checked())


class Forgetful(orchestra.MetricState):
    def __init__(self):
        pass

    def compute(self):
        return 0


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda error: error.mean(), "returned Tensor"),
        (lambda error: None, "returned NoneType"),
        (lambda error: {"mse": Mean(error.sum(), 1)}, "no usable 'loss'"),
        (lambda error: {"loss": error.mean()}, "a bare Tensor for 'loss'"),
        (lambda error: {"loss": Mean(error.sum(), 1), "top": 0.5}, "a bare float for 'top'"),
        (lambda error: {"loss": Mean(error, 1)}, r"shapes \[\d+, 6\] and \[\] for 'loss'"),
        (lambda error: {"loss": Mean(error.sum(), 1), "e": Mean(error, 1)}, "shapes .* for 'e'"),
        (lambda error: {"loss": Mean(error.sum().item(), error.numel())}, "has no gradient"),
        (lambda error: {"loss": Mean(error.sum(), 1), "rows": Mean(1, 1)}, "called 'rows'"),
        (lambda error: {"loss": Mean(error.sum(), 1), "f": Forgetful()}, r"super\(\).__init__"),
    ],
)
def test_a_wrong_result_of_step_is_refused_at_once_with_its_line(train, tmp_path, result, message):
    class Wrong(Plain):
        def step(self, model, batch):
            return result(model(batch["x"]) ** 2)

    with pytest.raises(ConfigError, match=message) as caught:
        train(Wrong(), {"log.every": 1, "run.name": "wrong"})
    method = Forgetful.__init__ if "super" in message else Wrong.step
    assert f"({__file__}, line {inspect.getsourcelines(method)[1]})" in str(caught.value)
    assert not journal(tmp_path / "runs/wrong", "metrics")


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"version": 1}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "returned NoneType"),
        (lambda: nn.LazyLinear(6), "'weight' has no shape yet"),
        (lambda: nn.Sequential(nn.Embedding(3, 3, sparse=True)), "'0' has sparse gradients"),
        (lambda: WithExtraState(6, 6), "'_extra_state' is not a tensor"),
        (lambda: nn.Linear(6, 6).requires_grad_(False), "no trainable parameter"),
    ],
)
def test_a_model_that_cannot_be_trained_or_saved_is_refused(train, make, message):
    class Wrong(Plain):
        def model(self, dataset):
            return make()

    with pytest.raises(ConfigError, match=message):
        train(Wrong())


def test_an_attribute_that_hides_the_model_method_is_named(train):
    workload = Plain()
    workload.model = nn.Linear(6, 6)
    with pytest.raises(ConfigError, match=r"Plain.model .* hidden by the attribute self.model"):
        train(workload)


@pytest.mark.parametrize("method", ["source", "model", "step", "schedule", "after_evaluation"])
@pytest.mark.parametrize("fault", [lambda: {}["oops"], lambda: sys.exit("oops")])
def test_an_error_in_any_method_is_typed_and_never_exits(train, method, fault):
    def broken(self, *arguments):
        fault()

    with pytest.raises(orchestra.OrchestraError, match="oops") as caught:
        train(type("Broken", (Plain,), {method: broken})())
    assert f'{__file__}", line {inspect.getsourcelines(broken)[1] + 1}' in str(caught.value)


def test_a_breakpoint_stops_in_step_on_the_callers_thread_with_no_watchdog(train, monkeypatch):
    stops = []

    def debugger():
        stops.append((threading.current_thread(), sys._getframe(1).f_locals["batch"].step))
        threading.Event().wait(0.5)

    class Debugged(Plain):
        def step(self, model, batch):
            if batch.step == 2:
                breakpoint()
            return super().step(model, batch)

    monkeypatch.setattr(sys, "breakpointhook", debugger)
    run = train(Debugged(), {"cluster.stall_timeout_s": 0.01})
    assert stops == [(threading.current_thread(), 2)]
    assert (run.summary["status"], run.summary["restarts"]) == ("finished", 0)


CELL = """\
import threading
CORPUS, LOCK = np.zeros((100_000, 6)), threading.Lock()

def scale(x):
    return x * 2 if torch.backends.cudnn else torch.distributed.config

class Work(orchestra.Workload):
    def __init__(self):
        self.x, self.gain = np.ones((100_000, 6)), 3
        self.log = threading.Lock()

    def _rows(self):
        return CORPUS + self.x

    def source(self):
        return orchestra.ArraySource({"x": self._rows()})

    def model(self, dataset):
        return torch.nn.Linear(6, 6)

    def step(self, model, batch):
        return scale(batch["x"]) * self.gain

    def after_evaluation(self, step, metrics):
        with LOCK, self.log:
            pass
"""


def test_what_only_the_driver_uses_stays_there(monkeypatch):
    workload = Notebook(monkeypatch).run(CELL)["Work"]()
    packed = dumps(workload)
    assert len(packed) < 10_000
    assert workload.source().identity()
    assert pickle.loads(packed).step(None, {"x": 1}) == 6


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x * 2", "LOCK", r"'LOCK', which scale uses \(<cell>, line 5\), cannot be sent"),
        ("* self.gain", "* self.log", r"Work.log \(<cell>, line 10\) cannot be sent"),
        ("* self.gain", "* getattr(self, 'log')", r"Work.log \(<cell>, line 10\) cannot be sent"),
    ],
)
def test_what_cannot_be_pickled_is_named_before_ray_starts(train, monkeypatch, old, new, message):
    workload = Notebook(monkeypatch).run(CELL.replace(old, new))["Work"]
    monkeypatch.setattr("orchestra.commands.pretrain.open_cluster", None)
    with pytest.raises(ConfigError, match=message):
        train(workload, {"cluster.address": "local"})


class Frames(orchestra.Workload):
    data_settings = AudioData

    def source(self):
        return AudioSource(self.config.data)

    def model(self, dataset):
        return nn.Linear(*dataset.shapes["features"][-1:] * 2)

    def step(self, model, batch):
        frames = batch["features"].float()
        real = torch.arange(1, frames.shape[1]) < batch["length"][:, None]
        error = (model(frames[:, :-1]) - frames[:, 1:]).abs().mean(-1)
        return {"loss": Mean(error[real].sum(), real.sum())}


class Genes(orchestra.Workload):
    data_settings = ExpressionData

    def source(self):
        return ExpressionSource(self.config.data)

    def model(self, dataset):
        tokens = len(dataset.metadata["genes"]) + 2
        return nn.Sequential(nn.Embedding(tokens, 8), nn.Linear(8, tokens))

    def step(self, model, batch):
        tokens = batch["tokens"].long()
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], reduction="sum")
        return {"loss": Mean(loss, tokens[:, 1:].numel())}


@pytest.mark.parametrize(
    ("workload", "data"),
    [
        (Frames, {"path": "sample:audio/prompts/vm-n*", "length": 20, "valid_fraction": 0.3}),
        (Genes, {"path": "sample:expression/pbmc68k_counts.h5ad", "length": 8, "min_genes": 9}),
    ],
)
def test_an_own_model_learns_on_a_built_in_source(train, workload, data):
    settings = {"data": data, "train.steps": 40, "train.batch_size": 16, "optim.lr": 0.03}
    run = train(workload, {**settings, "log.every": 1})
    first = journal(run.path, "metrics", split="train")[0]["loss"]
    assert run.summary["valid"]["loss"] < 0.95 * first
