"""Whole runs in this process: files, resuming, loading, and faults that need no second process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import orchestra
from orchestra.blocks import loader
from orchestra.runs import claim as claims
from orchestra.storage import Location
from orchestra.storage import disk as disk_storage
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.saver import Saver
from tests.support import final_weights, journal, require
from tests.workloads import Toy, ToySource, traced_rows


@pytest.fixture
def train(tmp_path):
    def run(workload=Toy, **settings):
        base = {"cluster.address": "none", "run.storage": tmp_path, "run.name": "run"}
        base |= {"train.steps": 20, "log.every": 1}
        return orchestra.pretrain(
            workload, base | {k.replace("__", "."): v for k, v in settings.items()}
        )

    return run


class FromFile(Toy):
    def source(self):
        return NumberFile(self.config.data.path)


class NumberFile(orchestra.Source):
    def __init__(self, path):
        self.inputs = orchestra.find_files(path)

    def files(self):
        return self.inputs

    def pieces(self):
        return self.inputs

    def read(self, piece, metadata):
        x = np.load(piece.local())
        yield orchestra.Rows({"x": x, "number": np.arange(len(x))})


class Interrupted(FromFile):
    """Sends its own process a signal at step 8, once."""

    def step(self, model, batch):
        flag = Path(self.config.run.storage, "signal")
        if batch.step == 8 and flag.exists():
            os.kill(os.getpid(), int(flag.read_text()))
            flag.unlink()
            threading.Event().wait(1)
        return super().step(model, batch)


@pytest.fixture
def numbers(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, np.random.default_rng(0).normal(size=(200, 8)).astype("float32"))
    return path


def steps_in(run, split):
    return [record["step"] for record in journal(run, "metrics", split=split)]


def test_a_run_leaves_the_files_of_the_contract(train):
    run = train(eval__every=8, checkpoint__every=5, checkpoint__keep=2)
    assert run.summary == json.loads(Path(run.path, "summary.json").read_text())
    expected = {"status": "finished", "step": 20, "workers": 1, "restarts": 0, "steps_lost": 0}
    assert expected.items() <= run.summary.items()
    assert (run.summary["parameters"], run.summary["valid"]["rows"]) == (3720, 31)
    assert 0 < run.summary["kept_share"] < 1
    assert steps_in(run.path, "train") == list(range(1, 21))
    assert steps_in(run.path, "valid") == [8, 16, 20]
    assert [e["step"] for e in journal(run.path, event="checkpoint")] == [5, 8, 10, 15, 16, 20]
    assert sorted(os.listdir(Path(run.path, "checkpoints"))) == ["step-16", "step-20"]
    assert orchestra.pretrain(Path(run.path, "config.yaml")) == run


def test_epochs_set_the_length_and_nothing_need_be_held_out(train):
    run = train(train__steps=None, train__epochs=2, data__valid_fraction=0)
    assert (run.summary["step"], run.summary["valid"]) == (2 * (600 // 32), None)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_resumes_exactly_though_its_input_is_gone(train, numbers, number, caplog):
    settings = {"data__path": numbers, "model__batch_norm": True}
    unbroken = train(Interrupted, run__name="unbroken", **settings)
    numbers.with_name("signal").write_text(str(int(number)))
    handler = signal.getsignal(number)
    stopped = train(Interrupted, **settings)
    assert (stopped.summary["status"], stopped.summary["step"]) == ("stopped", 7)
    assert signal.getsignal(number) is handler
    numbers.unlink()
    resumed = train(Interrupted, **settings)
    assert "The input is gone" in caplog.text
    assert final_weights(resumed.path) == final_weights(unbroken.path)
    assert steps_in(resumed.path, "train") == list(range(1, 21))


def test_the_time_limit_saves_and_stops(train):
    train(run__name="warm-up")
    run = train(train__steps=10**6, run__time_limit=2)
    assert run.summary["status"] == "stopped"
    assert run.summary["step"] == steps_in(run.path, "train")[-1] > 0


def test_a_run_can_be_made_longer_without_a_jump_in_the_rate(train):
    train(optim__min_lr=1e-4)
    longer = train(train__steps=30, optim__min_lr=1e-4, log__every=2, train__micro_batch_size=32)
    direct = train(train__steps=30, optim__min_lr=1e-4, optim__decay_steps=20, run__name="direct")
    assert final_weights(longer.path) == final_weights(direct.path)


@pytest.mark.parametrize(
    ("change", "shown"),
    [({"optim__lr": 0.5}, "optim.lr: 0.001 -> 0.5"), ({"train__steps": 10}, "20 -> 10")],
)
def test_any_other_change_is_refused_with_the_difference(train, change, shown):
    first = train()
    with pytest.raises(orchestra.ConfigError, match=shown):
        train(**change)
    assert train() == first


def test_a_finished_run_is_refused_when_its_result_is_stale(train, numbers):
    train(FromFile, data__path=numbers)
    edited = type("FromFile", (FromFile,), {"step": lambda self, model, batch: None})
    with pytest.raises(orchestra.ConfigError, match="source of FromFile has changed"):
        train(edited, data__path=numbers)
    np.save(numbers, np.load(numbers) + 1)
    with pytest.raises(orchestra.ConfigError, match="its input has changed"):
        train(FromFile, data__path=numbers)


def test_less_than_a_batch_is_refused(train):
    with pytest.raises(orchestra.InputError, match="fewer than one batch of 1,000"):
        train(train__batch_size=1000)


class Worsening(Toy):
    def step(self, model, batch):
        loss = super().step(model, batch)["loss"]
        return {"loss": loss if batch.training else orchestra.Mean(abs(batch.step - 8.0), 1)}

    def after_evaluation(self, step, metrics):
        return metrics["loss"] > 6


def test_the_best_checkpoint_is_kept_and_a_callback_ends_the_run(train):
    run = train(Worsening, eval__every=4, checkpoint__keep=1)
    assert (run.summary["status"], run.summary["step"]) == ("finished", 16)
    assert sorted(os.listdir(Path(run.path, "checkpoints"))) == ["step-16", "step-8"]
    best, last, eighth = (
        orchestra.load(run.path, checkpoint=which) for which in ("best", "last", 8)
    )
    assert torch.equal(best[0].weight, eighth[0].weight)
    assert not torch.equal(best[0].weight, last[0].weight)
    assert not last.training
    with pytest.raises(orchestra.ConfigError, match="one of 8, 16"):
        orchestra.load(run.path, checkpoint=4)


def test_the_best_checkpoint_is_found_when_the_journal_has_lost_its_end(train):
    run = train(Worsening, eval__every=4, train__steps=8)
    metrics = Path(run.path, "metrics.jsonl")
    metrics.write_bytes(metrics.read_bytes()[:-20])
    best, last = (orchestra.load(run.path, checkpoint=which) for which in ("best", "last"))
    assert torch.equal(best[0].weight, last[0].weight)


def test_a_renamed_checkpoint_does_not_pass_for_another_step(train):
    folder = Path(train(eval__every=4, train__steps=8).path, "checkpoints")
    (folder / "step-4").rename(folder / "step-9")
    with pytest.raises(orchestra.StorageError, match="step-9 holds step 4"):
        orchestra.load(folder.parent, checkpoint=9)


def test_loading_runs_nothing_that_the_files_name(train, tmp_path, monkeypatch):
    run = train()
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    path = Path(run.path, "orchestra.json")
    record = json.loads(path.read_text())
    record["workload"] = "planted:Thing"
    record["settings"]["objective.trace"] = "${oc.env:NO_SUCH_VARIABLE}"
    path.write_text(json.dumps(record))
    with pytest.raises(orchestra.ConfigError, match="never imports code"):
        orchestra.load(run.path)
    assert isinstance(orchestra.load(run.path, workload=Toy()), torch.nn.Sequential)


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, file, caplog):
    settings = {"checkpoint__every": 5, "optim__decay_steps": 30}
    first = train(**settings)
    os.truncate(Path(first.path, "checkpoints/step-20", file), 40)
    run = train(train__steps=30, **settings)
    assert "Falling back" in caplog.text
    assert run.summary["steps_lost"] == 5
    assert steps_in(run.path, "train") == list(range(1, 31))
    assert final_weights(run.path) == final_weights(train(train__steps=30, run__name="whole").path)


def test_a_damaged_block_is_made_again_or_else_named(train, numbers, tmp_path):
    first = train(FromFile, data__path=numbers, run__name="first")
    block = next(tmp_path.glob("blocks/*/train/*.arrow"))
    block.write_bytes(block.read_bytes()[::-1])
    second = train(FromFile, data__path=numbers)
    assert [fault["kind"] for fault in second.summary["faults"]] == ["damaged_block"]
    assert final_weights(second.path) == final_weights(first.path)
    block.unlink()
    numbers.unlink()
    with pytest.raises(orchestra.StorageError, match=f"{block} is missing"):
        train(FromFile, data__path=numbers, train__steps=30)


class Meddled(Toy):
    """Does to its storage, at step 3, what a file there names."""

    def step(self, model, batch):
        storage = Path(self.config.run.storage)
        if batch.step == 3 and (storage / "deed").exists():
            command = (storage / "deed").read_text()
            (storage / "deed").unlink()
            subprocess.run(command, shell=True, cwd=storage, check=True)
        return super().step(model, batch)


ZERO = "for f in blocks/*/train/*; do dd if=/dev/zero of=$f seek=2 count=6 conv=notrunc; done"


@pytest.mark.parametrize("deed", [ZERO, "rm -r blocks", "rm -r blocks/*/valid"])
def test_blocks_that_are_harmed_during_a_run_are_made_again(train, tmp_path, monkeypatch, deed):
    monkeypatch.setattr(loader, "_CHUNK_ROWS", 32)  # Or all its rows are gathered at once.
    calm = train(Meddled, run__name="calm", data__pieces=1)
    (tmp_path / "deed").write_text(deed)
    run = train(Meddled, data__pieces=1)
    assert [fault["kind"] for fault in run.summary["faults"]] == ["damaged_block"]
    assert final_weights(run.path) == final_weights(calm.path)
    assert run.summary["valid"]["loss"] == calm.summary["valid"]["loss"]


def test_blocks_that_are_deleted_between_two_groups_are_made_again(train, tmp_path, caplog):
    class Both(Meddled, Hungry):
        pass

    (tmp_path / "deed").write_text("rm -r blocks")
    assert train(Both).summary["status"] == "finished"
    assert "orchestra prepare" not in caplog.text


def test_a_run_that_is_renamed_while_it_trains_stops_whole(train, tmp_path):
    settings = {"checkpoint__every": 2, "objective__pause_s": 0.05, "train__steps": 30}
    (tmp_path / "deed").write_text("mv run moved")
    with pytest.raises(orchestra.StorageError, match=r"Resume it with .* run\.name=moved"):
        train(Meddled, **settings)
    assert not (tmp_path / "run").exists()
    summary = json.loads((tmp_path / "moved/summary.json").read_text())
    assert summary["status"] == "stopped"
    assert steps_in(tmp_path / "moved", "train") == list(range(1, summary["step"] + 1))
    run = train(Meddled, run__name="moved", **settings)
    assert (run.summary["steps_lost"], steps_in(run.path, "train")) == (0, list(range(1, 31)))
    assert final_weights(run.path) == final_weights(train(Meddled, **settings).path)


@pytest.mark.parametrize("deleted", ["run", "run/*"])
def test_a_run_that_is_deleted_while_it_trains_is_not_called_finished(train, tmp_path, deleted):
    (tmp_path / "deed").write_text(f"rm -rf {deleted} || true")
    with pytest.raises(orchestra.StorageError, match="run was deleted"):
        train(Meddled)
    assert not (tmp_path / "run/summary.json").exists()


def test_a_run_that_failed_before_its_first_step_does_not_keep_its_name(train, numbers):
    class Picky(FromFile):
        def step(self, model, batch):
            assert self.config.model.dropout == 0
            assert batch["x"].isfinite().all()
            return super().step(model, batch)

    good = np.load(numbers)
    np.save(numbers, good * np.inf)
    for dropout in (0.5, 0):
        with pytest.raises(orchestra.OrchestraError, match="AssertionError"):
            train(Picky, data__path=numbers, model__dropout=dropout)
    np.save(numbers, good)
    assert train(Picky, data__path=numbers, model__dropout=0).summary["status"] == "finished"


def test_evaluating_the_runs_own_input_says_so(train, numbers, tmp_path, caplog):
    run = train(FromFile, data__path=numbers)
    copy, other = shutil.copy(numbers, tmp_path / "copy.npy"), tmp_path / "other.npy"
    np.save(other, -np.load(numbers))

    def flagged(settings):
        caplog.clear()
        found = orchestra.evaluate(run.path, {"cluster.address": "none", **settings})
        assert found["includes_training_rows"] == ("was trained on this input" in caplog.text)
        return found["includes_training_rows"]

    assert not flagged({})
    assert not flagged({"data.path": other})
    assert not flagged({"data.path": numbers, "data.valid_fraction": 0.05})
    assert flagged({"data.valid_fraction": 0.5})
    assert flagged({"data.path": numbers})
    assert flagged({"data.path": [other, copy]})
    numbers.unlink()
    assert flagged({"data.path": copy})


class Hungry(Toy):
    limits = {True: 8, False: 3}  # noqa: RUF012

    def step(self, model, batch):
        if len(batch.ids) > self.limits[batch.training] and batch.step > 4:
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().step(model, batch)


def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_batch(train):
    run = train(Hungry, model__dropout=0)
    assert [fault["kind"] for fault in run.summary["faults"]] == ["out_of_memory"] * 4
    assert (run.summary["status"], run.summary["steps_lost"]) == ("finished", 0)
    choices = json.loads(Path(run.path, "orchestra.json").read_text())["choices"]
    assert (choices["micro_batch_size"], choices["eval_micro_batch_size"]) == (8, 2)
    roomy = train(model__dropout=0, run__name="roomy")
    assert run.summary["valid"]["loss"] == pytest.approx(roomy.summary["valid"]["loss"], abs=1e-5)


def test_running_out_of_memory_at_one_row_says_what_to_change(train, monkeypatch):
    monkeypatch.setattr(Hungry, "limits", {True: 0})
    with pytest.raises(orchestra.TrainingError, match=r"at one row a worker. Shorten data\.length"):
        train(Hungry, train__batch_size=4)


class NotANumber(Toy):
    bad_steps = range(6, 7)

    def step(self, model, batch):
        if batch.training and batch.step in self.bad_steps:
            batch["x"][0] = torch.nan
        return super().step(model, batch)


def test_one_bad_batch_is_skipped_and_its_rows_recorded(train, tmp_path):
    (trace := tmp_path / "trace").mkdir()
    run = train(NotANumber, objective__trace=trace, model__batch_norm=True, data__valid_fraction=0)
    (fault,) = journal(run.path, event="fault")
    assert (fault["kind"], fault["step"]) == ("non_finite", 6)
    assert sorted(fault["rows"]) == traced_rows(trace)[6]
    assert all(t.isfinite().all() for t in orchestra.load(run.path).state_dict().values())


def test_a_loss_that_stays_not_finite_stops_the_run(train, monkeypatch, tmp_path):
    monkeypatch.setattr(NotANumber, "bad_steps", range(3, 99))
    with pytest.raises(orchestra.TrainingError, match="10 steps in a row, up to step 12"):
        train(NotANumber)
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "failed"


class TornUpdate(Toy):
    def optimizer(self, groups):
        class Failing(torch.optim.SGD):
            def step(self):
                super().step()
                self.calls = getattr(self, "calls", 0) + 1
                if self.calls == 8:
                    raise ArithmeticError("half done")

        return Failing(groups, lr=0.1)


@pytest.mark.parametrize("write_s", [0, 2])
def test_half_an_update_is_never_saved_but_a_save_under_way_is(
    train, tmp_path, monkeypatch, write_s
):
    write = Checkpoint.write
    monkeypatch.setattr(Checkpoint, "write", lambda *given: time.sleep(write_s) or write(*given))
    with pytest.raises(orchestra.TrainingError, match="half done"):
        train(TornUpdate, checkpoint__every=5)
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-5"]
    assert json.loads((tmp_path / "run/summary.json").read_text())["steps_lost"] == 2


@pytest.mark.parametrize("write_s", [0, 2])
def test_a_save_that_fails_beside_half_an_update_is_told(train, tmp_path, monkeypatch, write_s):
    def write(*_):
        time.sleep(write_s)
        raise orchestra.StorageError("unplugged")

    monkeypatch.setattr(Checkpoint, "write", write)
    with pytest.raises(orchestra.TrainingError, match="half done"):
        train(TornUpdate, checkpoint__every=5)
    faults = journal(tmp_path / "run", event="fault")
    assert [(fault["kind"], fault["step"]) for fault in faults] == [("storage", 5), ("error", 8)]
    assert json.loads((tmp_path / "run/summary.json").read_text())["steps_lost"] == 7


class Wide(Toy):
    def model(self, dataset):
        model = super().model(dataset)
        model.ballast = torch.nn.Parameter(torch.zeros(250_000), requires_grad=False)
        return model


def test_a_full_disk_loses_no_earlier_checkpoint(train, tmp_path, monkeypatch):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2600k", "tmpfs", disk]
    require(subprocess.run(mount, capture_output=True).returncode == 0, "needs root, to mount")
    monkeypatch.setattr(disk_storage, "RETRY_DELAYS_S", (0.01,))
    try:
        with pytest.raises(orchestra.StorageError, match=r"No space left on device\. Free some"):
            train(Wide, run__storage=disk, checkpoint__every=5, cluster__wait_s=1)
        assert sorted(os.listdir(disk / "run/checkpoints")) == ["step-10", "step-5"]
        subprocess.run(["mount", "-o", "remount,size=10m", disk], check=True)
        reached = int((disk / "run/.step").read_text())  # Training goes on while a save is tried.
        run = train(Wide, run__storage=disk, checkpoint__every=5)
        assert run.summary["steps_lost"] == reached - 10 >= 5
        assert final_weights(run.path) == final_weights(train(Wide).path)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_save_that_fails_as_the_run_stops_is_not_taken_for_the_rescue(train, monkeypatch):
    write, halted = Checkpoint.write, threading.Event()

    def flaky(checkpoint, files):
        if checkpoint.step == 5:
            halted.wait(60)
            raise orchestra.StorageError("The disk is away for a moment.")
        time.sleep(0.5)
        write(checkpoint, files)

    def rescue(saver):
        halted.set()
        real(saver)

    class Stopped(Toy):
        def step(self, model, batch):
            if batch.step == 8 and batch.training and not halted.is_set():
                os.kill(os.getpid(), signal.SIGTERM)
                halted.wait(60)
            return super().step(model, batch)

    real = Saver.rescue
    monkeypatch.setattr(Checkpoint, "write", flaky)
    monkeypatch.setattr(Saver, "rescue", rescue)
    summary = train(Stopped, checkpoint__every=5).summary
    assert (summary["status"], summary["step"], summary["steps_lost"]) == ("stopped", 7, 0)


def test_a_second_driver_is_refused(train, tmp_path):
    with (
        claims.claim(Location.of(tmp_path / "run")),
        pytest.raises(orchestra.ConfigError, match=f"process {os.getpid()} on"),
    ):
        train()
    assert train().summary["status"] == "finished"


def test_another_hosts_claim_holds_only_while_it_is_renewed(train, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "_WATCH_S", 1.0)
    note = tmp_path / "run" / ".driver"
    renew = (
        "import itertools, time; from orchestra.storage import Location\n"
        "for beat in itertools.count():\n"
        f"    Location({str(note)!r}).write_json({{'host': 'far', 'pid': 1, 'beat': beat}})\n"
        "    print(flush=True); time.sleep(0.05)"
    )
    with subprocess.Popen([sys.executable, "-c", renew], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        try:
            with pytest.raises(orchestra.ConfigError, match="process 1 on far"):
                train()
        finally:
            other.kill()
    assert train().summary["status"] == "finished"


def test_a_longer_run_still_learns_or_else_says_so(train, caplog):
    before = final_weights(train().path)
    assert final_weights(train(train__steps=25).path) != before
    train(run__name="zero", optim__min_lr=0)
    train(run__name="zero", optim__min_lr=0, train__steps=25)
    assert "the steps after 20 change nothing" in caplog.text


def test_a_warm_up_longer_than_the_run_gets_a_warning(train, caplog):
    train(optim__warmup=20)
    assert "optim.warmup" not in caplog.text
    train(run__name="longer", optim__warmup=10_000)
    assert "optim.warmup=10000 is longer than the run's 20 steps" in caplog.text


def test_batches_that_never_have_a_target_get_a_warning(train, caplog):
    class Aimless(Toy):
        def step(self, model, batch):
            return {"loss": orchestra.Mean(0.0, 0)}

    train(Aimless)
    assert "10 batches up to step 10 had no target" in caplog.text


def test_a_directory_that_is_not_a_run_is_left_alone(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text("mine")
    with pytest.raises(orchestra.ConfigError, match=r"holds config\.yaml but no orchestra\.json"):
        train()
    assert os.listdir(tmp_path / "run") == ["config.yaml"]


def test_a_finished_run_heals_its_last_checkpoint(train):
    run = train(checkpoint__every=15)
    whole = final_weights(run.path)
    os.truncate(Path(run.path, "checkpoints/step-20/model.safetensors"), 9)
    assert final_weights(train().path) == whole


def test_an_error_in_a_schedule_or_callback_costs_no_step_and_is_met_again(train, tmp_path):
    class BadSchedule(Toy):
        def schedule(self, step):
            return 1 / (step - 15) ** 2

    class BadCallback(Toy):
        def after_evaluation(self, step, metrics):
            raise KeyError("mine")

    with pytest.raises(orchestra.TrainingError, match="ZeroDivisionError"):
        train(BadSchedule)
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-14"]
    for _ in range(2):
        with pytest.raises(orchestra.OrchestraError, match="KeyError: 'mine'"):
            train(BadCallback, run__name="callback")


def test_the_time_limit_also_stops_preparation(train, tmp_path):
    class SlowSource(ToySource):
        def read(self, piece, metadata):
            time.sleep(2)
            return super().read(piece, metadata)

    class Slow(Toy):
        def source(self):
            return SlowSource(600, 3)

    assert train(Slow, run__time_limit=2).summary["status"] == "stopped"
    assert len(list(tmp_path.glob("blocks/*/pieces/*"))) == 1


def test_a_journal_line_cut_short_is_dropped(train):
    run = train()
    with Path(run.path, "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "spl')
    assert steps_in(train(train__steps=22).path, "train") == list(range(1, 23))
