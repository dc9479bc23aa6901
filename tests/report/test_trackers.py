"""Trackers go on with the same run, have each step once, and never cost the training."""

import copy
import logging
import os
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import psutil
import pytest

import orchestra
from orchestra.runs import feed
from orchestra.runs.journal import Journal
from orchestra.runs.trackers import tracking
from orchestra.runs.trackers.base import Bookmark
from orchestra.storage import Location
from tests.report import readers, victim
from tests.report.made_up import evaluated, trained
from tests.report.wandb_server import WandbServer
from tests.s3 import S3Server
from tests.storage.proxy import serving
from tests.support import ROOT, journal, tree_bytes, wait_until
from tests.workloads import Toy


@pytest.fixture
def prompt(monkeypatch):
    monkeypatch.setattr(tracking, "GATHER_S", 0.02)


@contextmanager
def command(run, *names, status="finished"):
    """A driver's journal with trackers, and no training."""
    book = Journal(run)
    with ExitStack() as stack:
        trackers = [stack.enter_context(tracking.Tracking(n, run, book, {"a": 1})) for n in names]
        yield book
        book.flush()
        for tracker in trackers:
            tracker.conclude({"status": status})


def steps_of(curve):
    return [step for step, _ in curve]


def assert_like_the_journal(curves, run):
    assert steps_of(curves["train/lr"]) == list(range(1, victim.STEPS + 1))
    assert steps_of(curves["valid/loss"]) == [10, 20, 30, 40]
    for split in ("train", "valid"):
        records = journal(run, "metrics", split=split)
        expected = [[one["step"], one["loss"]] for one in records if one["loss"] is not None]
        np.testing.assert_allclose(curves[f"{split}/loss"], expected, rtol=1e-4)


def test_tensorboard_has_each_step_of_a_resumed_run_once(resumed_run):
    curves = readers.from_tensorboard(resumed_run / "tensorboard")
    assert_like_the_journal(curves, resumed_run)
    assert steps_of(curves["valid/baselines/markov_2"]) == [10, 20, 30, 40]


def test_wandb_has_each_step_of_a_resumed_run_once(resumed_run):
    ids, curves = readers.from_wandb(resumed_run / "wandb")
    assert len(ids) == 1
    assert_like_the_journal(curves, resumed_run)


def test_mlflow_has_each_step_of_a_resumed_run_once(resumed_run):
    (run,) = readers.from_mlflow(resumed_run.parent / "mlruns")
    assert (run["status"], run["params"]["train.batch_size"]) == ("FINISHED", "8")
    assert_like_the_journal(run["curves"], resumed_run)


def test_no_credential_is_stored(resumed_run):
    stored = b"".join(tree_bytes(resumed_run.parent).values())
    assert [secret for secret in readers.SECRETS.values() if secret.encode() in stored] == []


@pytest.mark.slow
def test_another_machine_goes_on_with_a_run_in_a_bucket(tmp_path, monkeypatch, caplog):
    names = ("tensorboard", "wandb", "mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())

    def move_to(machine):
        (tmp_path / machine).mkdir()
        monkeypatch.chdir(tmp_path / machine)

    with S3Server(tmp_path / "s3") as server:
        server.wait()
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        run = Location("s3://bucket/run")
        (run / "made").write_bytes(b"")
        move_to("first")
        with command(run, *names, status="stopped") as book:
            for step in range(1, 9):
                book.metric(trained(step))
        move_to("second")
        with command(run, *names) as book:
            book.rewind(5)
            book.metric(evaluated(5, 0.5, recall={"CD4+ T (naïve)": 0.25, "..": 1.0}))
            for step in range(6, 13):
                book.metric(trained(step))
        for file in (run / "tensorboard").children():
            (Location.of(tmp_path / "events") / file.name).write_bytes(file.read_bytes())
    assert "tracker" not in caplog.text
    ids, in_wandb = readers.from_wandb(tmp_path / "first/wandb", tmp_path / "second/wandb")
    (in_mlflow,) = readers.from_mlflow(tmp_path / "mlruns")
    assert len(ids) == 1
    assert in_mlflow["curves"]["valid/recall/CD4plus T _naïve_"] == [[5, 0.25]]
    for curves in (readers.from_tensorboard(tmp_path / "events"), in_wandb, in_mlflow["curves"]):
        assert steps_of(curves["train/loss"]) == list(range(1, 13))
        assert curves["valid/loss"] == [[5, 0.5]]


def test_a_tracker_that_was_down_or_behind_catches_up(tmp_path, prompt, monkeypatch, caplog):
    monkeypatch.setattr(tracking, "RETRY_S", 0.0)
    monkeypatch.setattr(feed, "CAPACITY", 5)
    run = Location.of(tmp_path)
    (tmp_path / "tensorboard").write_text("in the directory's way")
    with command(run, "tensorboard") as book:
        book.metric(trained(1))
        wait_until(lambda: "The tracker tensorboard failed" in caplog.text)
        (tmp_path / "tensorboard").unlink()
        book.metric(trained(2))
        wait_until(lambda: Bookmark.of(run, "tensorboard").sent["train"] == 2)
        for step in range(3, 2500):
            book.metric(trained(step))
    curves = readers.from_tensorboard(tmp_path / "tensorboard")
    assert steps_of(curves["train/loss"]) == list(range(1, 2500))


def test_steps_that_a_restart_makes_again_are_sent_once(tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "GATHER_S", 3600)
    with command(Location.of(tmp_path), "tensorboard") as book:
        for _ in range(2):
            for step in (1, 2, 3):
                book.metric(trained(step))
            book.rewind(1)
    assert steps_of(readers.from_tensorboard(tmp_path / "tensorboard")["train/loss"]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("client", "limit", "warning"),
    [
        ("raise ValueError('no route to https://me:pw@host/x')", None, "to https://host/x"),
        ("import os; os._exit(3)", None, "its process died"),
        ("import time; time.sleep(3600)", "SILENCE_S", "it gave no answer"),
        ("import time; time.sleep(3600)", "PATIENCE_S", "it did not finish"),
    ],
)
def test_a_client_that_fails_or_hangs_only_warns(
    tmp_path, monkeypatch, caplog, client, limit, warning
):
    (tmp_path / "wandb.py").write_text(client)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tracking, "_EXIT_S", 0.1)
    if limit:
        monkeypatch.setattr(tracking, limit, 0.5)
    before = set(psutil.Process().children())
    settings = {"cluster.address": "none", "run.storage": tmp_path, "train.steps": 3}
    run = orchestra.pretrain(Toy, {**settings, "log.trackers": ["wandb"]})
    assert run.summary["status"] == "finished"
    assert os.path.exists(f"{run.path}/report.html")
    assert warning in caplog.text
    wait_until(lambda: set(psutil.Process().children()) <= before)


@pytest.mark.slow
def test_a_server_that_refuses_only_warns(tmp_path, monkeypatch, caplog):
    class Refusal(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:pw-77@127.0.0.1:{server.server_port}")
        caplog.set_level(logging.INFO)
        with command(Location.of(tmp_path), "mlflow") as book:
            book.metric(trained(1))
        server.shutdown()
    assert "The tracker mlflow failed" in caplog.text
    assert "403" in caplog.text
    assert "pw-77" not in caplog.text


def test_a_missing_package_is_refused_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(orchestra.ConfigError, match="pip install mlflow-skinny"):
        orchestra.pretrain(Toy, {"run.storage": tmp_path, "log.trackers": ["mlflow"]})
    assert os.listdir(tmp_path) == []


def test_mlflow_needs_a_server_for_a_run_in_a_bucket():
    with pytest.raises(orchestra.ConfigError, match="Set MLFLOW_TRACKING_URI"):
        tracking.require_trackers(["mlflow"], Location("s3://bucket/run"))


def test_a_bookmark_of_the_first_format_is_read(tmp_path):
    frozen = Bookmark.of(Location.of(ROOT / "tests/formats/version-1/tracked-run"), "wandb")
    assert (frozen.id, frozen.sent) == ("6d99c5596c50d875", {"train": 60, "valid": 60})
    (tmp_path / "trackers").mkdir()
    (tmp_path / "trackers/wandb.json").write_text('{"format_version": 2}')
    with pytest.raises(orchestra.ConfigError, match="Upgrade"):
        Bookmark.of(Location.of(tmp_path), "wandb")


def tracked_by(client, run, *records):
    """One command's use of a client, in this process. Gives the bookmark as it was opened."""
    tracker = client(run, {"a": 1}, Bookmark.of(run, "test"))
    tracker.open()
    opened = copy.deepcopy(tracker.bookmark)
    tracker.send(records)
    tracker.bookmark.sent.update({record["split"]: record["step"] for record in records})
    tracker.bookmark.save()
    tracker.close("stopped")
    return opened


@pytest.fixture
def mlflow_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    from mlflow.tracking import MlflowClient

    from orchestra.runs.trackers.to_mlflow import Tracker

    return MlflowClient(), partial(tracked_by, Tracker, Location.of(tmp_path / "run"))


def test_mlflow_goes_on_after_its_experiment_was_deleted(mlflow_store):
    store, track = mlflow_store
    for name in ("orchestra", "orchestra-2", "orchestra-3"):
        opened = track(trained(1))
        experiment = store.get_experiment(store.get_run(opened.id).info.experiment_id)
        assert (experiment.name, opened.sent["train"]) == (name, 0)
        assert track().id == opened.id
        store.delete_experiment(experiment.experiment_id)


def test_mlflow_takes_a_name_that_continues_another(mlflow_store):
    store, track = mlflow_store
    more = {"recall": {"a": 1, "a/b": 2}, "top": 3, "top/5": 4, "error/mean": 5}
    logged = store.get_run(track(evaluated(1, 0.5, **more)).id).data.metrics
    names = ["recall/a", "recall/a_b", "top", "top_5", "error/mean"]
    assert [logged[f"valid/{name}"] for name in names] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_wandb_starts_a_new_run_in_place_of_a_deleted_one(tmp_path, monkeypatch, caplog):
    run, server = Location.of(tmp_path), WandbServer()
    with serving(server.answer) as address:
        for name, value in server.environment(address, tmp_path).items():
            monkeypatch.setenv(name, value)
        ids = []
        for step in (1, 2, 3):
            with command(run, "wandb") as book:
                book.metric(trained(step))
            assert "tracker" not in caplog.text
            ids.append(Bookmark.of(run, "wandb").id)
            if step == 2:
                server.delete(ids[-1])
    assert ids[0] == ids[1] != ids[2]
    assert server.steps == {ids[2]: [1, 2, 3]}
