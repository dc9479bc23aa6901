import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestra
from orchestra.cli import main
from tests.expression import matrices
from tests.results import own
from tests.results.small_runs import HERE, MODELS, bases, cells, fasta
from tests.support import journal, tree_bytes


def assert_same_figures(found, expected):
    assert found["rows"] == expected["rows"]
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert found["baselines"] == pytest.approx(expected["baselines"], abs=1e-5)
    assert found.get("confusion") == expected.get("confusion")


@pytest.fixture
def copied(small_run, tmp_path):
    run = Path(small_run("hyenadna").path)
    return shutil.copytree(run.parent, tmp_path / "runs") / run.name


@pytest.mark.parametrize("name", MODELS)
def test_it_repeats_the_runs_own_evaluation(small_run, name):
    run = small_run(name)
    before = tree_bytes(run.path)
    found = orchestra.evaluate(run.path, HERE | {"train.batch_size": 3})
    assert_same_figures(found, run.summary["valid"])
    assert tree_bytes(run.path) == before


@pytest.mark.slow
def test_any_worker_count_gives_the_same_figures(small_run, ray_address):
    run = small_run("performer")
    settings = {"cluster.address": ray_address, "cluster.workers": 2, "train.batch_size": 1}
    assert_same_figures(orchestra.evaluate(run.path, settings), run.summary["valid"])


def test_the_command_takes_a_checkpoint(small_run, capsys):
    run = small_run("hyenadna")
    records = journal(run.path, "metrics", split="valid")
    for choice, record in (("2", records[0]), ("best", min(records, key=lambda r: r["loss"]))):
        words = ["evaluate", run.path, "--checkpoint", choice, "cluster.address=none"]
        assert main([*words, "--json"]) == 0
        assert_same_figures(json.loads(capsys.readouterr().out), record)
    assert main(words) == 0
    assert f"{record['loss']:.4f}" in capsys.readouterr().out


def test_new_data_is_evaluated_whole_unless_a_split_is_named(small_run, tmp_path):
    run = small_run("hyenadna")
    path = fasta(tmp_path / "new.fa", [("a", bases(320)), ("b", bases(64))])
    for settings, rows in (
        ({"data.path": path}, 12),
        ({"data.valid_path": path}, 12),
        ({"data.path": path, "data.valid_fraction": 0}, 12),
        ({"data.path": path, "eval.max_rows": 5}, 5),
        ({"data.path": path, "data.valid_contigs": ["b"]}, 2),
    ):
        assert orchestra.evaluate(run.path, HERE | settings)["rows"] == rows


def test_the_split_of_the_runs_input_does_not_apply_to_another(small_run):
    run = small_run("pepper")
    assert orchestra.evaluate(run.path, HERE | {"data.path": run.input})["rows"] == 30


def test_new_data_is_read_with_the_runs_genes(small_run, tmp_path):
    run = small_run("bert")
    wider = cells().iloc[:, ::-1].assign(AAA=0)
    found = orchestra.evaluate(
        run.path, HERE | {"data.path": matrices.h5ad(tmp_path / "a.h5ad", wider)}
    )
    assert found["skipped"]["genes of a file that the vocabulary lacks"] == 1
    assert_same_figures(found, orchestra.evaluate(run.path, HERE | {"data.path": run.input}))


def test_the_loss_on_new_data_is_the_direct_one(tmp_path):
    run, x = own.trained(own.Plain, tmp_path), torch.from_numpy(own.points(21))
    np.save(tmp_path / "new.npy", x)
    found = orchestra.evaluate(run, HERE | {"data.path": tmp_path / "new.npy"})
    direct = (orchestra.load(run)(x) - x).square().mean().item()
    assert (found["rows"], found["loss"]) == (21, pytest.approx(direct))


def test_blocks_that_are_damaged_or_gone_are_made_again(small_run, copied):
    expected = small_run("hyenadna").summary["valid"]
    for block in copied.parent.glob("blocks/*/valid/*.arrow"):
        block.write_bytes(b"damaged")
    assert_same_figures(orchestra.evaluate(copied, HERE), expected)
    shutil.rmtree(copied.parent / "blocks")
    assert_same_figures(orchestra.evaluate(copied, HERE), expected)


def test_a_live_run_may_clear_its_checkpoint_meanwhile(small_run, copied, monkeypatch):
    from orchestra.nodes.pool import NodePool

    (copied / "summary.json").unlink()
    admit = NodePool.admit

    def prune_and_admit(*arguments, **options):
        shutil.rmtree(copied / "checkpoints")
        admit(*arguments, **options)

    monkeypatch.setattr(NodePool, "admit", prune_and_admit)
    assert_same_figures(orchestra.evaluate(copied, HERE), small_run("hyenadna").summary["valid"])
    assert not list(copied.parent.glob("blocks/.temporary*"))


def test_a_runs_files_choose_neither_the_cluster_nor_the_storage(copied, tmp_path):
    from orchestra.inference.load import open_saved
    from orchestra.inference.settings import reconfigure

    record = json.loads((copied / "orchestra.json").read_text())
    theirs = str(tmp_path / "theirs")
    record["settings"] |= {"run.storage": theirs, "cluster.scratch_dir": theirs}
    (copied / "orchestra.json").write_text(json.dumps(record))
    saved = open_saved(copied)
    reconfigure(saved, [], new_input=False)
    config = saved.workload.config
    assert (config.cluster.address, config.cluster.scratch_dir) == (None, None)
    assert config.run.storage == str(copied.parent)


@pytest.mark.parametrize(
    ("choices", "rows"), [({"eval_micro_batch_size": 3}, 3), ({"share": 2}, 2), ({}, 4)]
)
def test_a_run_and_its_export_take_the_rows_that_one_worker_took(copied, tmp_path, choices, rows):
    from orchestra.inference.load import open_saved
    from orchestra.inference.settings import reconfigure

    record = json.loads((copied / "orchestra.json").read_text())
    assert record["choices"]["share"] == 4
    record["choices"] = record["choices"] | choices if choices else {}
    (copied / "orchestra.json").write_text(json.dumps(record))
    for path in (copied, orchestra.export(copied, tmp_path / "export").path):
        assert reconfigure(open_saved(path), [], new_input=True) == rows
