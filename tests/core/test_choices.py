"""What `auto` comes to, and what becomes of a step that cannot be compiled."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import orchestra
from orchestra.nodes import gather
from orchestra.nodes.facts import Gpu, Needs
from orchestra.runs.settings import configure
from orchestra.storage import Location
from orchestra.supervision.choices import Hardware, choose
from tests.support import ROOT, final_weights, journal, program
from tests.workloads import Toy

AVX2, AMX = Hardware(), Hardware(cpus_have_bf16=True)
A100, T4 = Gpu("A100", (8, 0), 1, 1), Gpu("T4", (7, 5), 1, 1)
GENOME = {"tokens": (1024,), "soft_mask": (128,)}


def chosen(recipe, shapes, hardware, earlier=None, **settings):
    workload = configure(recipe, {k.replace("__", "."): v for k, v in settings.items()})
    workload.dataset = orchestra.Dataset(shapes)
    return choose(workload, workload.config.train.steps, hardware, earlier)


def gist(choices):
    return choices["precision"], choices["compile"], choices["micro_batch_size"]


@pytest.mark.parametrize(
    ("hardware", "long", "short"),
    [
        (AVX2, ("fp32", True, 4), ("fp32", False, 4)),
        (AMX, ("bf16", True, 4), ("fp32", False, 4)),
        (Hardware("A100", [A100], True), ("bf16", True, 256), ("bf16", False, 256)),
        (Hardware("A100, T4", [A100, T4]), ("fp16", False, 256), ("fp16", False, 256)),
        (Hardware("A100", [A100], torch="2.8.0"), ("bf16", False, 256), ("bf16", False, 256)),
        (Hardware(torch="2.8.0"), ("fp32", True, 4), ("fp32", False, 4)),
        (Hardware("A100", [A100], rows_that_fit=100), ("bf16", True, 64), ("bf16", False, 64)),
    ],
)
def test_only_a_long_run_is_tuned(hardware, long, short):
    assert gist(chosen("hyenadna", GENOME, hardware)) == long
    assert gist(chosen("hyenadna", GENOME, hardware, train__steps=100)) == short


@pytest.mark.parametrize(
    ("recipe", "shapes", "steps"),
    [
        ("demo", {"tokens": (257,)}, {"train__steps": 10**9}),
        ("demo-audio", {"features": (100, 80), "length": ()}, {}),
        ("demo-expression", {"tokens": (128,), "length": ()}, {"train__steps": 10**9}),
    ],
)
def test_the_demos_run_alike_on_every_cpu(recipe, shapes, steps):
    assert gist(chosen(recipe, shapes, AMX, **steps)) == ("fp32", False, 16)


def test_frames_are_not_split_for_the_cache():
    choices = chosen("apc", {"features": (1500, 80), "length": ()}, AVX2, train__steps=10**6)
    assert choices["micro_batch_size"] == 32


def test_what_is_asked_for_is_given():
    asked = {"train__precision": "fp32", "train__compile": False, "train__micro_batch_size": 7}
    assert gist(chosen("hyenadna", GENOME, AMX, **asked)) == ("fp32", False, 7)


def test_a_choice_stands_until_the_hardware_or_its_setting_changes():
    first = chosen("hyenadna", GENOME, AMX, train__steps=100) | {"micro_batch_size": 2}
    first = json.loads(json.dumps(first))
    assert chosen("hyenadna", GENOME, AMX, first) == first
    assert gist(chosen("hyenadna", GENOME, AMX, first, train__compile=True)) == ("fp32", True, 2)
    assert gist(chosen("hyenadna", GENOME, AVX2, first)) == ("fp32", True, 4)


@pytest.mark.parametrize(
    ("flags", "found"),
    [("avx2 avx512_bf16", True), ("amx_bf16 amx_tile", True), ("avx2 avx512f f16c", False)],
)
def test_a_node_reports_whether_its_cpu_has_bf16(tmp_path, monkeypatch, flags, found):
    (tmp_path / "cpuinfo").write_text(f"model name\t: Some CPU\nflags\t\t: fpu {flags}\n")
    monkeypatch.setattr(gather, "_CPU_INFO", tmp_path / "cpuinfo")
    assert gather.host(Needs(Location.of(tmp_path))).bf16 is found
    assert gather.processor() == "Some CPU"


@pytest.fixture
def with_backend(monkeypatch):
    """Tracing is real. Generating code takes seconds, so that is left to the slow tests."""
    real = torch.compile

    def install(backend):
        def compile_with(step, dynamic):
            return real(step, dynamic=dynamic, backend=backend)

        monkeypatch.setattr(torch, "compile", compile_with)
        monkeypatch.setattr("orchestra.supervision.choices.is_long", lambda *_: True)
        monkeypatch.setattr("orchestra.training.replica.tune_process", lambda *_: None)
        monkeypatch.setattr(gather, "_BF16_FLAGS", frozenset())

    yield install
    torch.compiler.reset()


def train(workload, storage, name="run", **settings):
    base = {"cluster.address": "none", "run.storage": storage, "run.name": name, "train.steps": 12}
    return orchestra.pretrain(
        workload, base | {k.replace("__", "."): v for k, v in settings.items()}
    )


def compiled_groups(run):
    return [event["compile"] for event in journal(run.path, event="group_started")]


def refuses(graph, inputs):
    raise RuntimeError("No working C++ compiler found")


def test_auto_goes_on_without_a_compiler_and_keeps_to_that(with_backend, tmp_path, caplog):
    with_backend(refuses)
    with caplog.at_level(logging.WARNING):
        run = train(Toy, tmp_path, cluster__max_restarts=0)
    assert "Going on without torch.compile" in caplog.text
    eager = train(Toy, tmp_path, "eager", train__compile=False)
    assert final_weights(run.path) == final_weights(eager.path)
    assert compiled_groups(train(Toy, tmp_path, train__steps=14)) == [True, False, False]
    with pytest.raises(orchestra.TrainingError, match=r"No working C\+\+ compiler"):
        train(Toy, tmp_path, "insists", train__compile=True)


def test_a_first_step_that_fails_eagerly_too_leaves_compilation_on(with_backend, tmp_path):
    class Faulty(Toy):
        @torch.compiler.disable
        def step(self, model, batch):
            if (tmp_path / "broken").exists():
                raise ValueError("Not the compiler's doing")
            return super().step(model, batch)

    with_backend(lambda graph, inputs: graph)
    (tmp_path / "broken").touch()
    with pytest.raises(orchestra.TrainingError, match="Not the compiler's doing"):
        train(Faulty, tmp_path)
    (tmp_path / "broken").unlink()
    assert compiled_groups(train(Faulty, tmp_path)) == [True, False, True]


def test_giving_up_is_recorded_while_the_run_goes_on(with_backend, tmp_path):
    recorded = []

    class Watching(Toy):
        def after_evaluation(self, step, metrics):
            recorded.append(json.loads((tmp_path / "run/orchestra.json").read_text())["choices"])

    with_backend(refuses)
    train(Watching, tmp_path, eval__every=4)
    assert recorded[-1]["compile"] is False


class Numbered(orchestra.Workload):
    def source(self):
        return Toy.source(self)

    def model(self, dataset):
        return torch.nn.Linear(1, 1)

    def step(self, model, batch):
        rows = self.rows(batch)
        return {"loss": orchestra.Mean(model(rows).square().sum() * (batch.step + 1), len(rows))}

    def rows(self, batch):
        return batch.uniform([1])

    data_settings = Toy.data_settings


class Ragged(Numbered):
    @torch.compiler.disable
    def rows(self, batch):
        return torch.ones(batch.step + 1, 1)


@pytest.mark.parametrize(("workload", "groups"), [(Numbered, [True]), (Ragged, [True, False])])
def test_auto_gives_up_only_on_shapes_that_keep_changing(with_backend, tmp_path, workload, groups):
    graphs = []
    with_backend(lambda graph, inputs: graphs.append(graph) or graph)
    run = train(workload, tmp_path)
    assert (run.summary["status"], compiled_groups(run)) == ("finished", groups)
    assert graphs
    assert not any("xor" in graph.code for graph in graphs)  # `Batch.uniform` is left out.


COMPILED_RUN = """
import sys
import orchestra
from orchestra.training import work

work._LONG_RUN["cpu"] = work._LARGE_STEP = 1
storage, *runs = sys.argv[1:]
for name, steps in (run.split(":") for run in runs):
    settings = {"cluster.address": "none", "run.storage": storage, "run.name": name}
    settings |= {"cluster.scratch_dir": f"{storage}/scratch", "train.precision": "fp32"}
    settings |= {"train.steps": int(steps), "optim.decay_steps": 6, "eval.max_rows": 16}
    settings |= {"model.layers": 1, "data.length": 65, "objective.reverse_complement": True}
    orchestra.pretrain("demo", settings | ({"train.compile": False} if name == "eager" else {}))
"""


@pytest.mark.slow
def test_a_compiled_run_learns_as_an_eager_one_and_resumes_exactly_from_its_cache(tmp_path):
    program("g++")
    environment = {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_CACHE_DIR"}

    def run(*runs):
        command = [sys.executable, "-c", COMPILED_RUN, tmp_path, *runs]
        subprocess.run(command, cwd=ROOT, env=environment, check=True)

    def loss(name):
        return json.loads(Path(tmp_path, name, "summary.json").read_text())["valid"]["loss"]

    def built():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "scratch").rglob("*.so")}

    run("eager:6", "broken:3", "whole:6")
    cache = built()
    run("broken:6")
    assert [e["compile"] for e in journal(tmp_path / "broken", event="group_started")] == [True] * 2
    assert final_weights(tmp_path / "broken") == final_weights(tmp_path / "whole")
    assert cache
    assert built() == cache
    assert loss("whole") == pytest.approx(loss("eager"), abs=1e-4)
