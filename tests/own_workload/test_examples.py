"""The scripts in examples/, and the public surface that they rely on."""

import ast
import math
import re
import runpy
import sys

import numpy as np
import pytest

import orchestra
from tests.own_workload.helpers import Given, Notebook, X
from tests.support import ROOT


@pytest.fixture
def example(in_process, monkeypatch):
    names = {}  # Keeps the script's classes alive, for `load`.

    def run(name, settings):
        words = [f"{key}={value}" for key, value in {**in_process, **settings}.items()]
        monkeypatch.setattr(sys, "argv", [name, *words])
        names.update(runpy.run_path(str(ROOT / "examples" / name), run_name="__main__"))
        return names["run"]

    return run


def test_the_array_model_beats_its_baseline(example):
    valid = example("arrays.py", {"train.steps": 200, "model.width": 64}).summary["valid"]
    assert valid["loss"] < valid["baselines"]["row_mean"] / 4


def test_the_model_on_the_genome_source_beats_a_uniform_guess(example):
    settings = {"train.steps": 100, "train.batch_size": 16, "eval.max_rows": 256}
    assert example("genome_model.py", settings).summary["valid"]["loss"] < math.log(4) - 0.005


def test_the_example_with_a_loss_of_its_own_learns_which_halves_belong_together(example, train):
    small = {"data.length": 129, "model.width": 16, "eval.max_rows": 512}
    pretrained = train("demo", small | {"train.steps": 5, "cluster.workers": 1})
    run = example("fine_tune.py", small | {"run.init_from": pretrained.path, "train.steps": 80})
    valid = run.summary["valid"]
    assert valid["loss"] < valid["baselines"]["chance"] - 0.05


def test_the_transformers_example_is_under_fifty_lines():
    assert len((ROOT / "examples/language_model.py").read_text().splitlines()) < 50


def test_workloads_and_examples_use_no_private_name_of_the_core():
    files = [*(ROOT / "orchestra/workloads").rglob("*.py"), *(ROOT / "examples").glob("*.py")]
    used = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            used.add(f"{node.value.id}.{node.attr}")
    ours = {name.split(".")[1] for name in used if name.startswith("orchestra.")}
    assert {"Workload"} < ours <= {*orchestra.__all__, "workloads"}
    assert not [name for name in used if name.startswith("orchestra.") and "._" in name]


def test_the_manuals_source_and_metric_work(train, tmp_path, monkeypatch):
    manual, notebook = (ROOT / "docs/your-own-workload.md").read_text(), Notebook(monkeypatch)
    for cell in re.findall(r"```python\n(class .*?)```", manual, re.DOTALL):
        notebook.run(cell)
    for number, part in enumerate(np.split(X + 5, 10)):
        np.save(tmp_path / f"{number}.npy", part)

    class Measured(Given):
        def step(self, model, batch):
            return {**super().step(model, batch), "rms": notebook["RootMeanSquare"](batch["x"])}

    run = train(Measured(notebook["Spectra"](tmp_path / "*.npy")), {"data.valid_fraction": 0.5})
    assert run.summary["valid"]["rms"] == pytest.approx([1] * 6, abs=0.25)
