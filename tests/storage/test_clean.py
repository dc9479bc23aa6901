"""`clean` deletes what nothing needs, and nothing else. `runs` lists what is there."""

import json
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import orchestra
from orchestra.blocks.format import open_block
from orchestra.blocks.manifest import Manifest
from orchestra.cli import main
from orchestra.commands import clean as cleaning
from orchestra.runs import in_use
from orchestra.runs.in_use import hold, holding
from orchestra.storage import Location, disk
from orchestra.training.checkpoint import Checkpoint
from tests.support import ROOT, command_line, final_weights, tree_bytes, wait_until
from tests.workloads import Toy

HERE = {"cluster.address": "none", "train.steps": 6}
PARTIAL = ".partial-0123456789ab"
on_disk_and_in_s3 = pytest.mark.parametrize("root", ["disk", "bucket"], indirect=True)


def prepared(storage, rows):
    settings = {**HERE, "run.storage": str(storage), "data.rows": rows}
    return Location(orchestra.prepare(Toy(), settings).path)


def trained(storage, name="run", **settings):
    return orchestra.pretrain(Toy(), {**HERE, "run.storage": storage, "run.name": name, **settings})


def deleted(storage):
    return {item["path"]: item["kind"] for item in orchestra.clean(str(storage), yes=True)["items"]}


def assert_whole(directory):
    manifest = Manifest.read(directory)
    blocks = [block for split in manifest.blocks.values() for block in split]
    assert sum(open_block(directory, block).num_rows for block in blocks) > 0


def put(path, age_s=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("something")
    os.utime(path, (time.time() - age_s,) * 2)
    return path


@on_disk_and_in_s3
def test_it_harms_neither_a_job_that_trains_nor_one_that_prepares(root, tmp_path):
    storage, gates, scratch = root / "storage", tmp_path / "gates", tmp_path / "scratch"
    gates.mkdir()
    unused = prepared(storage, 100)
    shared = {**HERE, "run.storage": storage, "cluster.scratch_dir": scratch, "run.name": "run"}
    with ExitStack() as stack:

        def start(verb, workload, rows=600):
            settings = {"workload": f"tests.storage.gated:{workload}", "data.rows": rows, **shared}
            job = subprocess.Popen(
                command_line(verb, "--json", settings=settings),
                cwd=ROOT,
                env={**os.environ, "GATES": str(gates)},
                stdout=subprocess.PIPE,
            )
            stack.callback(stack.enter_context(job).kill)
            return job

        training, preparing = start("pretrain", "Training"), start("prepare", "Preparing", 300)
        killed = start("prepare", "Preparing", 200)
        wait_until(lambda: len(list(gates.iterdir())) == 3)
        assert [item["path"] for item in orchestra.clean(storage.uri)["items"]] == [unused.uri]
        killed.kill()
        killed.wait()

        assert sorted(deleted(storage).values()) == [
            "lease of a killed command",
            "spill",
            "unfinished blocks",
            "unused blocks",
        ]
        assert not unused.exists()
        assert len(list(scratch.glob("orchestra-spill-*"))) == 1
        (gates / "go").touch()
        summary, blocks = (json.loads(job.communicate()[0]) for job in (training, preparing))

    assert (summary["status"], summary["faults"]) == ("finished", [])
    weights = Checkpoint.at(storage / "run", 6).read("model.safetensors")
    assert weights == final_weights(trained(tmp_path / "calm").path)
    assert_whole(Location(blocks["path"]))
    (storage / "run/checkpoints/step-9/model.safetensors").write_bytes(b"its writer died")
    unsealed = {f"{storage}/run": "partial files"} if storage.is_remote else {}
    assert deleted(storage) == {blocks["path"]: "unused blocks", **unsealed}
    assert orchestra.evaluate(summary["path"], {"cluster.address": "none"}, workload=Toy)["rows"]


def test_without_yes_nothing_changes_and_with_it_only_orchestras_own_files_go(tmp_path, capsys):
    storage, outside = tmp_path / "my runs", put(tmp_path / "elsewhere/train/000000-0000.arrow")
    run, unused = Path(trained(storage).path), Path(prepared(storage, 100).uri)
    before = tree_bytes(storage)
    (used,) = {*storage.glob("blocks/[0-9a-f]*")} - {unused}
    theirs = [
        put(unused / "train/notes.txt"),
        put(storage / "blocks/mine/manifest.json"),
        put(storage / "notes.txt"),
        put(storage / "papers" / PARTIAL, age_s=1e6),
        put(run / "length-3/model.safetensors"),
        put(run / PARTIAL),  # A report may be being written.
        put(storage / ".estimate-0123456789ab/events.jsonl"),
    ]
    links = {
        unused / "valid/000009-0000.arrow": outside,
        unused / "pieces": outside.parent,
        storage / "blocks" / ("a" * 20): outside.parent.parent,
    }
    for link, target in links.items():
        link.symlink_to(target)
    left = [
        put(run / "checkpoints" / PARTIAL / "model.safetensors"),
        put(used / "train" / PARTIAL),
        put(storage / "blocks/.temporary-0123456789ab/train/000000-0000.arrow"),
        put(storage / ".estimate-ba9876543210/events.jsonl", age_s=1e6),
    ]
    all_of_it = tree_bytes(storage)
    assert main(["clean", str(storage)]) == 0
    assert f"orchestra clean '{storage}' --yes" in capsys.readouterr().out
    assert tree_bytes(storage) == all_of_it

    shown = orchestra.clean(storage)
    assert orchestra.clean(storage, yes=True) == {**shown, "deleted": True}
    after = tree_bytes(storage)
    gone = {name: content for name, content in all_of_it.items() if name not in after}
    own = {name for name in before if unused.name in name}
    assert gone.keys() == own | {str(path.relative_to(storage)) for path in left}
    assert shown["bytes"] == sum(map(len, gone.values()))
    assert all(path.exists() for path in [*theirs, *links, outside])
    assert orchestra.clean(storage)["items"] == []


@pytest.mark.parametrize("harm", ["record", "no record", "manifest", "dead link", "linked blocks"])
def test_no_blocks_go_while_it_is_not_known_which_are_needed(tmp_path, harm):
    storage = tmp_path / "storage"
    run = Path(trained(storage).path)
    (used,) = storage.glob("blocks/[0-9a-f]*")
    unused = prepared(storage, 100)
    {
        "record": lambda: (run / "orchestra.json").write_text('{"format_version": 99}'),
        "no record": (run / "orchestra.json").unlink,
        "manifest": lambda: (used / "manifest.json").write_text("{"),
        "dead link": lambda: (storage / "unmounted").symlink_to(tmp_path / "absent"),
        "linked blocks": lambda: (storage / "blocks").symlink_to(
            (storage / "blocks").rename(tmp_path / "shared")
        ),
    }[harm]()
    result = orchestra.clean(storage, yes=True)
    assert (result["items"], len(result["doubts"])) == ([], 1)
    assert_whole(unused)


@on_disk_and_in_s3
def test_blocks_that_are_found_after_its_first_look_stay(root, monkeypatch):
    blocks, lease = prepared(root, 100), cleaning.Lease

    def late(*arguments):
        assert prepared(root, 100) == blocks
        return lease(*arguments)

    monkeypatch.setattr(cleaning, "Lease", late)
    with holding():  # As a run that has yet to write its record.
        assert deleted(root) == {}
    assert_whole(blocks)


@on_disk_and_in_s3
def test_a_command_that_comes_too_late_waits_and_prepares_again(root, monkeypatch, caplog):
    caplog.set_level("INFO")
    blocks, delete, decided = prepared(root, 100), cleaning._delete, threading.Event()

    def slowly(leftovers):
        decided.set()
        wait_until(lambda: "Waiting for `orchestra clean`" in caplog.text, 30)
        delete(leftovers)

    monkeypatch.setattr(cleaning, "_delete", slowly)
    with ThreadPoolExecutor(1) as pool:
        gone = pool.submit(deleted, root)
        assert decided.wait(30)
        assert prepared(root, 100) == blocks
    assert gone.result() == {blocks.uri: "unused blocks"}
    assert_whole(blocks)


def test_another_machines_lease_holds_until_it_has_long_been_silent(tmp_path, monkeypatch):
    blocks = prepared(tmp_path, 100)
    with holding():
        with monkeypatch.context() as patch:
            patch.setattr(in_use, "_machine", lambda: "another")
            hold(blocks)
        assert deleted(tmp_path) == {}
        for file in tmp_path.glob("blocks/.in-use/*/*"):
            os.utime(file, (time.time() - in_use.SILENT_S - 1,) * 2)
        assert blocks.uri in deleted(tmp_path)


def test_a_mixture_keeps_the_blocks_of_its_sources(tmp_path):
    mix = {}
    for name in ("a", "b"):
        bases = np.random.default_rng(ord(name)).choice(list("ACGT"), 3000)
        (tmp_path / f"{name}.fa").write_text(f">{name}\n{''.join(bases)}\n")
        mix[name] = {"path": str(tmp_path / f"{name}.fa")}
    settings = {**HERE, "run.storage": tmp_path, "data.length": 16, "train.steps": 1, "mix": mix}
    run = orchestra.pretrain("demo", settings)
    assert deleted(tmp_path) == {}
    shutil.rmtree(run.path)
    assert list(deleted(tmp_path).values()) == ["unused blocks"] * 3
    assert not list(tmp_path.glob("blocks/[!.]*"))


def test_a_block_with_a_hard_link_that_stays_frees_nothing(tmp_path):
    block = next(prepared(tmp_path, 100).local().glob("train/*"))
    alone = orchestra.clean(tmp_path)["bytes"]
    os.link(block, tmp_path / "link")
    assert orchestra.clean(tmp_path)["bytes"] == alone - block.stat().st_size


def test_it_works_on_a_disk_that_is_full(tmp_path, monkeypatch):
    both, write = [prepared(tmp_path, rows) for rows in (100, 200)], disk.Disk.write

    def write_if_there_is_room(*arguments):
        if all(one.exists() for one in both):
            raise OSError(28, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(disk, "RETRY_DELAYS_S", ())
    monkeypatch.setattr(disk.Disk, "write", write_if_there_is_room)
    assert deleted(tmp_path).keys() == {one.uri for one in both}


def test_runs_are_listed_with_the_settings_in_which_they_differ(tmp_path, capsys):
    rates = {"a": 0.01, "[b]": 0.02}
    runs = {name: trained(tmp_path, name, **{"optim.lr": lr}) for name, lr in rates.items()}
    put(tmp_path / "broken/orchestra.json")
    put(tmp_path / "notes.txt")
    listed = {run["name"]: run for run in orchestra.list_runs(tmp_path)["runs"]}
    assert listed.pop("broken")["status"] == "unreadable"
    assert listed.keys() == runs.keys()
    for name, run in listed.items():
        assert (run["status"], run["step"]) == ("finished", 6)
        assert run["settings"]["optim.lr"] == rates[name]
        assert run["settings"].keys() <= {"optim.lr", "optim.min_lr"}
        assert run["best_loss"] == runs[name].summary["valid"]["loss"]
        assert run["bytes"] == sum(map(len, tree_bytes(tmp_path / name).values()))
    assert main(["runs", str(tmp_path)]) == 0
    assert "optim.lr=0.02" in capsys.readouterr().out


@pytest.mark.parametrize("verb", ["runs", "clean"])
def test_what_is_no_storage_is_refused(verb, tmp_path, capsys):
    put(tmp_path / "run/orchestra.json")
    for place, message in [("absent", "no directory"), ("run", "is a run")]:
        assert main([verb, str(tmp_path / place)]) == 2
        assert message in capsys.readouterr().err
