"""What of a user's code and values makes blocks and results stale, and what does not."""

import importlib
import json
import os
import subprocess
import sys
import threading
import time
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
import torch

import orchestra
from orchestra.blocks.user_code import workload_state
from tests.own_workload.helpers import Given, Notebook, Plain, X, stored
from tests.workloads import Toy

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


def code_digest(workload):
    return workload_state(workload).digest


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


def test_running_comments_and_the_rest_of_a_notebook_make_nothing_stale(train, monkeypatch, caplog):
    notebook = Notebook(monkeypatch).run(CELL)
    first = train(notebook["Work"])
    notebook.run("pattern = item = square = 3; model = orchestra.load(%r)" % first.path)  # noqa: UP031
    assert train(notebook["Work"]) == first
    assert notebook["CALLS"] == 1
    notebook.run("\n\n" + CELL.replace("        global CALLS", "        global CALLS  # Counted."))
    assert train(notebook["Work"]) == first
    notebook.run(CELL.replace("square", "abs"))
    assert train(notebook["Work"]).path == f"{first.path}-2"
    assert "the source of Work has changed (Work.step)" in caplog.text
    notebook.run(CELL)
    assert train(notebook["Work"]) == first


LIBRARIES = """
import logging, pandas, scipy.sparse, sklearn.preprocessing, threading, typing

class Side(enum.Enum):
    LEFT = 1

class Pair(typing.NamedTuple):
    a: int = 1

THINGS = [
    torch.nn.HuberLoss(delta=1), torch.distributions.Normal(0.0, 1.0), torch.eye(2).to_sparse(),
    torch.ones(2, dtype=torch.bfloat16), torch.Generator().manual_seed(1), torch.nn.functional.gelu,
    sklearn.preprocessing.StandardScaler().fit(np.eye(2)), scipy.sparse.eye(3, format="csr"),
    pandas.DataFrame({"a": ["x", "y"], "b": [1, 2]}), np.random.default_rng(1), np.log1p,
    {("a", "b"), ("c", "d"), Side.LEFT}, Pair(), logging.getLogger("mine"), threading.Lock(),
    functools.cache(helper), torch.no_grad()(helper),
    torch.device("cpu"), np.ma.masked_less(np.arange(3), 1),
]

class Rich(Work):
    def step(self, model, batch):
        return THINGS, Options
"""
SHOW = """
from orchestra.blocks.user_code import source_state, workload_state
states = workload_state(Rich()), source_state(Numbers(), 1)
assert not states[0].unknown + states[1].unknown, states[0].unknown
shown = states[0].digest + states[1].digest
"""


def test_a_cells_digest_is_the_same_in_another_process(monkeypatch):
    cell = CELL + LIBRARIES + SHOW
    here = Notebook(monkeypatch).run(cell)["shown"]
    program = f"import numpy as np, torch, orchestra\n{cell}\nprint(shown)"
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
    (package / "layers.py").write_text("from .sizes import WIDTH\ndef make():\n    return WIDTH\n")
    for width in (8, 8, 16):
        (package / "sizes.py").write_text(f"WIDTH = {width}\n")
        importlib.invalidate_caches()
        digests.append(code_digest(importlib.import_module("lab.work").Work()))
        for name in ("lab", "lab.work", "lab.layers", "lab.sizes"):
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
    notebook.run("Work.step = f0; CORPUS = [[i] * 9 for i in range(5000)]")
    before = code_digest(notebook["Work"]())
    notebook.run("CORPUS = [list(map(int, map(str, row))) for row in CORPUS]")
    assert code_digest(notebook["Work"]()) == before
    notebook.run("CORPUS[-1][-1] = 0")
    assert code_digest(notebook["Work"]()) != before


def test_input_with_no_identity_is_read_again_to_tell_whether_it_has_changed(train, tmp_path):
    class Unknown(orchestra.Source):
        def pieces(self):
            return [0]

        def read(self, piece, metadata):
            yield orchestra.Rows({"x": X * float((tmp_path / "gain").read_text())})

    (tmp_path / "gain").write_text("1")
    first = train(Given(Unknown()))
    assert train(Given(Unknown())) == first
    (tmp_path / "gain").write_text("2")
    assert train(Given(Unknown())).summary["valid"]["loss"] > first.summary["valid"]["loss"] * 2
    (tmp_path / "gain").write_text("1")
    assert train(Given(Unknown())) == first


LOSS = """
from tests.own_workload.helpers import Plain

class Work(Plain):
    def __init__(self):
        {made}

    def step(self, model, batch):
        x, y = batch["x"], model(batch["x"])
        losses = {loss}
        return {{"loss": orchestra.Mean(losses.sum(), losses.numel())}}

    def use(self, gain):
        self.gain = gain

work = Work()
{after}
"""


@pytest.mark.parametrize(
    ("made", "loss", "after"),
    [
        ("self.loss = torch.nn.HuberLoss(delta=N)", "self.loss(y, x)", ""),
        ("self.noise = torch.distributions.Normal(0.0, N)", "-self.noise.log_prob(y - x)", ""),
        ("self.gain = 5", "(y - x) ** 2 * self.gain", "work.gain = N"),
        ("self.gain = 5", "(y - x) ** 2 * self.gain", "work.use(N)"),
        ("self.gain = 5", "(y - x) ** 2 * getattr(self, 'ga' + str('in'))", "work.gain = N"),
        ("self.gain = 5; self.f = lambda: self.gain", "(y - x) ** 2 * self.f()", "work.gain = N"),
        ("self.net = torch.nn.PReLU(init=N)", "(self.net(y) - x) ** 2", ""),
        ("pass", "LOSS(y, x)", "LOSS = torch.nn.HuberLoss(delta=N)"),
    ],
)
def test_any_changed_value_gives_a_new_run(train, monkeypatch, made, loss, after):
    def run(number):
        cell = LOSS.format(made=made, loss=loss, after=after)
        # Not as a constant in the code: only the values differ.
        cell = cell.replace("N)", "float(os.environ['N']))").replace("= N", f"= {number}")
        monkeypatch.setenv("N", str(number))
        return train(Notebook(monkeypatch).run("import os").run(cell)["work"])

    first, second = run(1.0), run(0.01)
    assert first.summary["valid"]["loss"] != second.summary["valid"]["loss"]
    assert run(1.0) == first


def test_a_librarys_object_in_a_module_that_a_source_uses_is_seen(prepare, monkeypatch):
    cell = CELL.replace(
        "np.full((40, 1),", "SCALE.transform(np.full((40, 1), 9.0)) * np.full((1,),"
    )
    notebook = Notebook(monkeypatch).run("from sklearn.preprocessing import FunctionTransformer")
    for function, value in (("log1p", 2.302585), ("sqrt", 3)):
        notebook.run(f"SCALE = FunctionTransformer(np.{function})\n{cell}")
        assert stored(prepare(notebook["Work"]).path)["x"].max() == pytest.approx(value)


def test_what_a_subclass_adds_to_a_built_in_source_is_seen(prepare):
    from orchestra.workloads.genome import Genome, GenomeSource

    class Marked(GenomeSource):
        pass

    def blocks(mark):
        class Work(Genome):
            def source(self):
                source = Marked(self.config.data)
                source.mark = mark
                return source

        return prepare(Work, {"data.path": "sample:genome/NC_008253.fna.gz"}).path

    assert blocks(1) != blocks(2)


def test_code_counts_as_it_was_imported_though_its_file_is_edited(tmp_path, monkeypatch):
    text = "from tests.own_workload.helpers import Plain\nclass Work(Plain):\n"
    (tmp_path / "edited.py").write_text(text + "    def schedule(self, step): return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    kind = importlib.import_module("edited").Work
    before = code_digest(kind())
    (tmp_path / "edited.py").write_text(text + "    def schedule(self, step): return 0.5\n")
    assert (
        code_digest(kind()) == before != code_digest(importlib.reload(sys.modules["edited"]).Work())
    )
    del sys.modules["edited"]


class Drawing(Plain):
    def __init__(self):
        self.gains = (gain for gain in [1] * 99)
        self.lock = threading.Lock()

    def step(self, model, batch):
        with self.lock:
            return super().step(model, batch) | {"gain": orchestra.Mean(next(self.gains), 1)}


def test_a_result_is_refused_where_sameness_cannot_be_known(train):
    train(Drawing)
    with pytest.raises(orchestra.ConfigError, match=r"whether Drawing\.gains \(a generator\)"):
        train(Drawing)


def test_what_only_the_input_or_a_silent_callback_uses_need_not_tell_its_state(train):
    class Logging(Plain):
        def __init__(self):
            self.began, self.rows = time.time(), (row for row in X)

        def source(self):
            return orchestra.ArraySource({"x": list(self.rows)})

        def after_evaluation(self, step, metrics):
            print(time.time() - self.began)

    assert train(Logging) == train(Logging)


def test_a_callback_that_may_end_the_run_counts(train):
    class Patient(Plain):
        def __init__(self):
            self.limit = 2

        def after_evaluation(self, step, metrics):
            return step >= self.limit

    later = Patient()
    later.limit = 3
    assert [train(w, {"eval.every": 1}).summary["step"] for w in (Patient(), later)] == [2, 3]


def test_a_model_that_is_trained_in_place_is_still_the_same_workload(train):
    class Holding(Plain):
        def __init__(self, net):
            self.net = net

        def model(self, dataset):
            return self.net

    torch.manual_seed(1)
    workload, other = Holding(torch.nn.Linear(6, 6)), Holding(torch.nn.Linear(6, 6))
    first = train(workload)
    assert train(workload) == first
    assert train(other).path == f"{first.path}-2"


def test_an_unfinished_run_resumes_and_records_each_version_of_its_code(train, monkeypatch, caplog):
    cell = CELL.replace(
        '        return {"loss"', '        assert batch.step < 3\n        return {"loss"'
    )
    for text in (cell, cell.replace("< 3", "< 2"), cell.replace("< 3", "< 4")):
        with pytest.raises(orchestra.TrainingError):
            train(Notebook(monkeypatch).run(text)["Work"])
    run = train(Notebook(monkeypatch).run(CELL)["Work"])
    versions = json.loads(Path(run.path, "orchestra.json").read_text())["code_versions"]
    assert [version["from_step"] for version in versions] == [1, 3, 4]
    assert len({version["code"] for version in versions}) == 3
    assert "goes on from step 4, though the state or the source of Work has" in caplog.text


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("optimiser", "optimizer"),
        ("configure_optimizers", "optimizer"),
        ("lr_scheduler", "schedule"),
        ("scheduler", "schedule"),
        ("param_groups", "parameter_groups"),
        ("baselines", "baseline"),
        ("on_validation_epoch_end", "after_evaluation"),
        ("validation_step", "step"),
    ],
)
def test_a_hook_under_another_name_is_refused(train, name, hook):
    with pytest.raises(orchestra.ConfigError, match=rf"Mine\.{name} would never .* '{hook}'"):
        train(type("Mine", (Plain,), {name: lambda self, *_: None}))


def test_a_sources_hook_under_another_name_is_refused(prepare):
    source = type("Mine", (orchestra.ArraySource,), {"statistic": lambda self, piece: {}})
    with pytest.raises(orchestra.ConfigError, match=r"Mine\.statistic would never"):
        prepare(Given(source({"x": X})))


def test_a_helper_with_a_hooks_like_name_passes(prepare):
    class Mine(Plain):
        steps = 3

        def optimizer(self, groups):
            return self.make_optimizer(groups)

        def make_optimizer(self, groups): ...

        def build_model(self): ...

        def embedding(self): ...

        def plot(self): ...

    assert sum(prepare(Mine).dataset.rows.values()) == len(X)


def test_a_hook_may_import_a_library_whose_search_path_is_a_path_object(tmp_path, monkeypatch):
    """As that of `transformers` is, once it has been imported."""
    library = types.ModuleType("lazy_library")
    library.__spec__ = ModuleSpec("lazy_library", None, is_package=True)
    library.__spec__.submodule_search_locations.append(tmp_path / "site-packages" / "lazy_library")
    monkeypatch.setitem(sys.modules, "lazy_library", library)

    class Importing(Toy):
        def model(self, dataset):
            import lazy_library  # noqa: F401

            return super().model(dataset)

    settings = {"cluster.address": "none", "run.storage": tmp_path, "train.steps": 1}
    assert orchestra.pretrain(Importing, settings).summary["status"] == "finished"
