"""What of a user's code and values makes blocks and results stale, and what does not."""

import importlib
import os
import subprocess
import sys
import time

import pytest

import orchestra
from orchestra.blocks.fingerprint import code_digest
from tests.own_workload.helpers import Given, Notebook, Plain, X, stored

CELL = """
import argparse, dataclasses, enum, functools, re

TABLE, STEPS, LETTERS = {"a": [1]}, np.array([1]), {"a", "b", "c"}
WEIGHT, PATTERN = torch.tensor(1.0), re.compile("a{1}")
ARGS = argparse.Namespace(gain=1)
SEEN, CACHE, CALLS = [], {}, 0

@dataclasses.dataclass
class Options:
    gain: int = 1

@functools.cache
def helper(by=1):
    return by * 1

def scaler(by):
    return lambda: by

captured, bound = scaler(1), functools.partial(int, 1)

class Mixin:
    @property
    def gain(self):
        return 1 + 0

class Numbers(orchestra.Source, Mixin):
    factor = 1

    def identity(self):
        return "numbers"

    def pieces(self):
        return [0]

    def read(self, piece, metadata):
        global CALLS
        CALLS += 1
        SEEN.append(piece)
        CACHE[CALLS] = piece
        value = TABLE["a"][0] * STEPS[0] * WEIGHT.item() * ARGS.gain * Options().gain * helper()
        value *= captured() * bound() * self.gain * self.factor * len(LETTERS) / 3
        yield orchestra.Rows({"x": np.full((40, 1), value * int(PATTERN.pattern[2]), "f4")})

class Work(orchestra.Workload):
    def source(self):
        return Numbers()

    def model(self, dataset):
        return torch.nn.Linear(1, 1)

    def step(self, model, batch):
        return {"loss": orchestra.Mean(model(batch["x"]).square().sum(), len(batch.ids))}
"""


@pytest.mark.parametrize(
    "line",
    [
        '{"a": [1]}',
        "np.array([1])",
        "tensor(1.0)",
        "a{1}",
        "Namespace(gain=1)",
        "gain: int = 1",
        "by=1",
        "by * 1",
        "scaler(1)",
        "partial(int, 1)",
        "return 1 + 0",
        "factor = 1",
    ],
)
def test_whatever_a_cells_source_uses_gives_new_blocks_when_it_changes(prepare, monkeypatch, line):
    notebook = Notebook(monkeypatch).run(CELL)
    assert stored(prepare(notebook["Work"]).path)["x"].max() == 1
    notebook.run(CELL.replace(line, line.replace("1", "2")))
    assert stored(prepare(notebook["Work"]).path)["x"].max() == 2


def test_running_comments_and_the_rest_of_a_notebook_make_nothing_stale(train, monkeypatch):
    notebook = Notebook(monkeypatch).run(CELL)
    first = train(notebook["Work"])
    notebook.run("pattern = item = square = 3; model = orchestra.load(%r)" % first.path)  # noqa: UP031
    assert train(notebook["Work"]) == first
    assert notebook["CALLS"] == 1
    notebook.run("\n\n" + CELL.replace("        global CALLS", "        global CALLS  # Counted."))
    assert train(notebook["Work"]) == first
    notebook.run(CELL.replace("square", "abs"))
    with pytest.raises(orchestra.ConfigError, match="the source of Work has changed"):
        train(notebook["Work"])


def test_a_cells_digest_is_the_same_in_another_process(monkeypatch):
    here = code_digest(Notebook(monkeypatch).run(CELL)["Work"]())
    program = f"import numpy as np, torch, orchestra\n{CELL}\n"
    program += "from orchestra.blocks.fingerprint import code_digest; print(code_digest(Work()))"
    cells = program.split("\n", 1)
    command = [sys.executable, "-c", f"{cells[0]}\nexec({cells[1]!r})"]
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    assert subprocess.check_output(command, env=environment, text=True).strip() == here


@pytest.mark.parametrize("place", ["project", "site-packages"])
@pytest.mark.parametrize("where", ["top", "method"])
def test_a_change_in_another_module_of_the_users_is_seen(tmp_path, monkeypatch, place, where):
    package = tmp_path / place / "lab"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    top, inside = ("from . import layers", "") if where == "top" else ("", "from . import layers")
    (package / "work.py").write_text(
        f"from tests.own_workload.helpers import Plain\n{top}\nclass Work(Plain):\n"
        f"    def model(self, dataset):\n        {inside}\n        return layers.make()\n"
    )
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    digests = []
    for width in (8, 8, 16):
        (package / "layers.py").write_text(f"def make():\n    return {width}\n")
        importlib.invalidate_caches()
        digests.append(code_digest(importlib.import_module("lab.work").Work()))
        for name in ("lab", "lab.work", "lab.layers"):
            sys.modules.pop(name, None)
    assert digests[0] == digests[1] != digests[2]


class Renamed(Plain):
    def __init__(self, gain):
        self.g, self.losses, self.best = gain, [], None

    def after_evaluation(self, step, metrics):
        self.losses.append(metrics["loss"])
        self.best = min(self.losses)


class Timed(Plain):
    def __init__(self, activation):
        self.activation, self.made = activation, time.time()


def test_other_arguments_make_another_run_and_what_a_run_notes_does_not(train):
    workload = Renamed(1)
    first = train(workload)
    assert workload.losses == [workload.best] == [first.summary["valid"]["loss"]]
    assert train(workload) == train(Renamed(1)) == first != train(Renamed(2))
    assert train(Timed(lambda x: x)) == train(Timed(lambda x: x)) != train(Timed(lambda x: -x))
    adjusted = Plain()
    adjusted.gain = 3
    assert train(adjusted).path != train(Plain()).path


def test_a_long_chain_of_calls_and_a_large_corpus_are_followed_to_their_ends(monkeypatch):
    chain = "".join(f"def f{i}(): return f{i + 1}()\n" for i in range(1500))
    notebook = Notebook(monkeypatch).run(f"{CELL}\n{chain}def f1500(): return CORPUS")
    notebook.run("helper = f0; CORPUS = [[i] * 9 for i in range(5000)]")
    before = code_digest(notebook["Work"]())
    notebook.run("CORPUS = [list(map(int, map(str, row))) for row in CORPUS]")
    assert code_digest(notebook["Work"]()) == before
    notebook.run("CORPUS[-1][-1] = 0")
    assert code_digest(notebook["Work"]()) != before


def test_a_finished_run_says_that_input_with_no_identity_was_not_read(train, caplog):
    class Unknown(orchestra.Source):
        def pieces(self):
            return [0]

        def read(self, piece, metadata):
            yield orchestra.Rows({"x": X})

    assert train(Given(Unknown())) == train(Given(Unknown()))
    assert caplog.text.count("The input is not read again") == 1
