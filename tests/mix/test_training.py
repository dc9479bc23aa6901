"""Training on several sources, and changing them while a run goes on."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import orchestra
from orchestra.blocks.manifest import Manifest
from orchestra.cli.stored import show_blocks
from orchestra.runs.journal import mix_changes, read_events
from orchestra.storage import Location
from tests.ddp import train_on_processes
from tests.mix.helpers import TINY, Numbers, mix_of, write_fasta, write_numbers
from tests.support import final_weights, journal, tree_bytes
from tests.workloads import traced_rows


def train(storage, steps, name="run", **more):
    own = {"run.storage": str(storage), "run.name": name, "train.steps": steps}
    return orchestra.pretrain(
        "demo", TINY | own | {k.replace("__", "."): v for k, v in more.items()}
    )


def from_nothing(run, storage):
    return orchestra.pretrain(Path(run, "config.yaml"), {"run.storage": str(storage)})


@pytest.fixture(scope="module")
def run(genomes, tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs"), 23, mix=mix_of(genomes, a=5, b=3, c=2))


def test_three_genomes_get_their_shares_at_every_step(run):
    for record in journal(run, "metrics", split="train"):
        rows = [record["mix"][name]["rows"] for name in "abc"]
        assert rows == [share * record["step"] for share in (5, 3, 2)]
    assert [run.summary["mix"][name]["rows"] for name in "abc"] == [115, 69, 46]
    assert run.summary["mix"]["c"]["passes"] == pytest.approx(46 * 33 / 8100, rel=0.02)


def test_each_sources_loss_is_that_of_evaluate_on_it_alone(run, genomes):
    own = {name: one["valid"] for name, one in run.summary["mix"].items()}
    for name, path in genomes.items():
        settings = {"cluster.address": "none", "data.path": path, "data.valid_fraction": 0.1}
        alone = orchestra.evaluate(run, settings)
        assert alone["loss"] == pytest.approx(own[name]["loss"], rel=1e-6)
        assert not alone["includes_training_rows"]
    mean = 0.5 * own["a"]["loss"] + 0.3 * own["b"]["loss"] + 0.2 * own["c"]["loss"]
    assert run.summary["valid"]["loss"] == pytest.approx(mean)
    again = orchestra.evaluate(run, {"cluster.address": "none"})
    assert again["loss"] == pytest.approx(mean, rel=1e-6)
    assert again["mix"].keys() == own.keys()
    whole = orchestra.evaluate(run, {"cluster.address": "none", "data.path": genomes["b"]})
    assert whole["includes_training_rows"]


def test_each_source_has_baselines_from_its_own_rows(run):
    entropy = -(0.3 * np.log(0.15) + 0.7 * np.log(0.35))
    for name, expected in {"a": entropy, "b": np.log(4), "c": entropy}.items():
        found = run.summary["mix"][name]["valid"]["baselines"]["markov_0"]
        assert found == pytest.approx(expected, abs=0.03)


def test_a_source_shares_its_blocks_with_a_run_on_it_alone(run, genomes):
    storage = Path(run).parent
    before = tree_bytes(storage / "blocks")
    orchestra.prepare("demo", TINY | {"run.storage": str(storage), "data.path": genomes["b"]})
    assert tree_bytes(storage / "blocks") == before


def test_an_export_names_no_source(run, genomes, tmp_path):
    orchestra.export(run, tmp_path / "export")
    folder = str(Path(genomes["a"]).parent).encode()
    assert not any(folder in content for content in tree_bytes(tmp_path / "export").values())


def test_the_rows_are_the_same_on_one_worker_and_on_three(tmp_path):
    sizes = {"a": range(200), "b": range(1000, 1100), "c": range(2000, 2013)}
    paths = {name: write_numbers(tmp_path / f"{name}.npy", own) for name, own in sizes.items()}
    seen, losses = [], []
    for workers in (1, 3):
        (trace := tmp_path / f"trace-{workers}").mkdir()
        settings = {"mix": mix_of(paths, a=5, b=3, c=2), "train.steps": 30, "train.batch_size": 7}
        settings |= {"objective.trace": str(trace), "model.dropout": 0.0}
        losses.append(train_on_processes(Numbers(), settings, workers, tmp_path).valid())
        seen.append(traced_rows(trace))
    assert seen[0] == seen[1]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    counts = np.cumsum(
        [np.bincount(np.array(seen[0][s]) // 1000, minlength=3) for s in range(1, 31)], 0
    )
    assert np.abs(counts - np.outer(np.arange(1, 31), [3.5, 2.1, 1.4])).max() < 1


def test_a_growing_mixture_has_the_weights_of_its_history_run_from_nothing(
    genomes, tmp_path, caplog
):
    storage = tmp_path / "grown"
    train(storage, 6, mix=mix_of(genomes, b=1, c=1))
    blocks = {path: path.stat().st_mtime_ns for path in storage.glob("blocks/*/*/*.arrow")}
    train(storage, 12, mix=mix_of(genomes, a=2, b=1, c=1))
    assert (
        blocks.items()
        < {p: p.stat().st_mtime_ns for p in storage.glob("blocks/*/*/*.arrow")}.items()
    )
    run = train(storage, 18, mix=mix_of(genomes, a=1, b=4))
    changes = [(e["step"], e["added"], e["weights"]) for e in journal(run, event="mix_changed")]
    assert changes == [
        (7, ["a"], {"a": 0.5, "b": 0.25, "c": 0.25}),
        (13, [], {"a": 0.2, "b": 0.8, "c": 0.0}),
    ]
    assert [one["step"] for one in journal(run, "metrics", split="train")] == list(range(1, 19))
    assert run.summary["steps_lost"] == 0
    assert run.summary["mix"]["c"]["valid"]["loss"]
    assert final_weights(from_nothing(run, tmp_path / "fresh")) == final_weights(run)
    with caplog.at_level(logging.INFO):
        assert train(storage, 18, mix=mix_of(genomes, a=1, b=4)).summary == run.summary
    assert "already finished" in caplog.text
    with pytest.raises(orchestra.ConfigError, match="no step is left for the change"):
        train(storage, 18, mix=mix_of(genomes, a=1, b=1))
    with pytest.raises(orchestra.ConfigError, match=r"mix\.a\.path: .*a\.fa.* -> .*c\.fa"):
        train(storage, 30, mix={"a": genomes["c"]})


def test_counts_of_rows_say_whether_they_hold_a_source_that_joins_later(
    run, genomes, tmp_path, capsys
):
    late = train(tmp_path, 4, mix=mix_of(genomes, a=1, b={3: 1}))
    label = "Training rows of the first sources"
    for number, (one, is_late) in enumerate([(run, False), (late, True)]):
        card = Path(orchestra.export(one, tmp_path / f"out-{number}").path, "README.md")
        assert (label in card.read_text()) == is_late
        assert (label in Path(one, "report.html").read_text()) == is_late
    manifest = Manifest.read(Location.of(orchestra.prepare(Path(late, "config.yaml")).path))
    show_blocks(manifest)
    assert f"rows: {sum(manifest.source_rows('train')):,}," in capsys.readouterr().out


def test_a_model_card_has_each_sources_weights_and_not_its_path(genomes, tmp_path):
    run = train(tmp_path, 4, mix=mix_of(genomes, a="size", b={3: 2}, c=0))
    card = Path(orchestra.export(run, tmp_path / "out").path, "README.md").read_text()
    assert [line for line in card.splitlines() if line.startswith("| `mix")] == [
        '| `mix.a.weight` | `"size"` |',
        '| `mix.b.weight` | `{"0": 0, "3": 2}` |',
        "| `mix.c.weight` | `0` |",
    ]
    assert str(Path(genomes["a"]).parent) not in card


@pytest.mark.parametrize(("later", "marks"), [({0: 1}, []), ({0: 1, 19: 4}, [19])])
def test_a_change_of_weights_is_marked_only_if_the_longer_run_has_it(
    genomes, tmp_path, later, marks
):
    wsd = {"optim__schedule": "wsd", "optim__decay_share": 0.2}
    train(tmp_path, 20, mix=mix_of(genomes, a=1, b={0: 1, 19: 4}), **wsd)
    run = train(tmp_path, 30, mix=mix_of(genomes, a=1, b=later), **wsd)
    assert [one["step"] for one in mix_changes(read_events(Location.of(run.path)))] == marks
    assert ("Shares: b 80.0%" in Path(run, "report.html").read_text()) == bool(marks)


def test_a_run_on_one_input_becomes_a_mixture(genomes, tmp_path):
    masked = {"model__architecture": "encoder", "train__batch_size": 100}
    train(tmp_path / "grown", 5, data__path=genomes["c"], **masked)
    run = train(tmp_path / "grown", 9, mix=mix_of(genomes, c=1, a=1), **masked)
    assert [run.summary["mix"][name]["rows"] for name in "ac"] == [200, 700]
    assert final_weights(from_nothing(run, tmp_path / "fresh")) == final_weights(run)
    assert train(tmp_path / "grown", 9, mix=mix_of(genomes, c=1, a=1), **masked) == run


@pytest.mark.parametrize("lost", ["block", "source", "mixture"])
def test_lost_blocks_of_a_mixture_are_made_again(genomes, tmp_path, run, lost):
    mix = mix_of(genomes, a=5, b=3, c=2)
    short = train(tmp_path, 5, mix=mix)
    name = json.loads(Path(short, "orchestra.json").read_text())["blocks"]
    manifest = Manifest.read(Location.of(tmp_path / "blocks" / name))
    if lost == "block":
        manifest.blocks["train"][1].place(manifest.directory).write_bytes(b"damaged")
    else:
        (
            manifest.directory.parent / (name if lost == "mixture" else manifest.mix[0].fingerprint)
        ).remove()
    assert final_weights(train(tmp_path, 23, mix=mix)) == final_weights(run)


def test_a_small_source_that_will_be_repeated_is_warned_of(tmp_path, caplog):
    sizes = {"large": range(5000), "small": range(9000, 9010)}
    paths = {name: write_numbers(tmp_path / f"{name}.npy", own) for name, own in sizes.items()}
    settings = {"run.storage": str(tmp_path), "cluster.address": "none", "train.steps": 9}
    orchestra.pretrain(Numbers(), settings | {"mix": mix_of(paths, large=1, small=1)})
    assert "repeated many times: small 16 passes." in caplog.text
    caplog.clear()
    run = orchestra.pretrain(Numbers(), settings | {"mix": paths})
    assert "repeated" not in caplog.text
    assert run.summary["mix"]["small"]["rows"] == 1


def test_a_refused_source_leaves_the_run_finished_and_changed_input_does_not_hinder(
    genomes, tmp_path
):
    (folder := tmp_path / "input").mkdir()
    shutil.copy(genomes["a"], folder)
    run = train(tmp_path, 2, data__path=str(folder))
    shutil.copy(genomes["b"], folder)
    unknown = write_fasta(tmp_path / "unknown.fa", {"x": "N" * 5000})
    with pytest.raises(orchestra.InputError, match=r"raise mix\.new\.max_n_fraction"):
        train(tmp_path, 4, mix={"old": str(folder), "new": unknown})
    assert json.loads(Path(run, "summary.json").read_text())["status"] == "finished"
    assert train(tmp_path, 4, mix={"old": str(folder), "new": genomes["c"]}).summary["step"] == 4
