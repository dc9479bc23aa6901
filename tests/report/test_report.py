"""What the report says, when it is written, and the command that writes it."""

import json
import os
import re
import signal
import threading
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestra
from orchestra.cli import main
from orchestra.runs import feed
from orchestra.runs.journal import Journal
from orchestra.runs.progress import Progress
from orchestra.runs.report import page, refresher
from orchestra.runs.report.curve import MOST_SPANS, Curve, Point
from orchestra.runs.report.history import History
from orchestra.runs.report.timeline import Timeline
from orchestra.runs.report.verdict import verdict
from orchestra.storage import Location
from tests.report.made_up import START, evaluated, event, trained, write_run
from tests.support import wait_until
from tests.workloads import Toy


def drawn(path, group="valid"):
    """The steps and values of the first run's loss."""
    if not Path(path).exists():
        return {}
    (data,) = re.findall(r'id="runs">(.*?)</script>', Path(path).read_text())
    curves = [c["records"] for c in json.loads(data)[0]["curves"][group] if c["name"] == "loss"]
    return dict(zip(curves[0]["step"], curves[0]["value"], strict=True)) if curves else {}


def status_shown(run):
    return re.search(r'<h1>.*class="pill (\w+)"', Path(run, "report.html").read_text())[1]


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(refresher, "GATHER_S", 0.01)
    base = {"cluster.address": "none", "run.storage": tmp_path, "run.name": "run"}
    return lambda workload: orchestra.pretrain(workload, base | {"train.steps": 9, "eval.every": 3})


class Watched(Toy):
    """Goes no further than step 4 until the page has its first evaluation."""

    def step(self, model, batch):
        if batch.step == 4:
            run = Path(self.config.run.storage, "run")
            wait_until(lambda: 3 in drawn(run / "report.html"))
            assert status_shown(run) == "running"
        return super().step(model, batch)


class Ending(Toy):
    def after_evaluation(self, step, metrics):
        if step == 6 and Path(self.config.run.storage, "fail").exists():
            raise RuntimeError("<b>broken</b>")
        if step == 3 and Path(self.config.run.storage, "stop").exists():
            os.kill(os.getpid(), signal.SIGTERM)


def test_the_page_is_refreshed_at_an_evaluation_and_at_the_end(train):
    run = train(Watched).path
    assert (list(drawn(f"{run}/report.html")), status_shown(run)) == ([3, 6, 9], "finished")


def test_a_stopped_and_a_failed_run_have_their_page(train, tmp_path):
    (tmp_path / "stop").touch()
    assert status_shown(train(Ending).path) == "stopped"
    (tmp_path / "stop").rename(tmp_path / "fail")
    with pytest.raises(orchestra.OrchestraError):
        train(Ending)
    assert status_shown(tmp_path / "run") == "failed"
    assert "RuntimeError: &lt;b&gt;broken" in (tmp_path / "run/report.html").read_text()


def test_a_page_that_cannot_be_written_only_warns(train, tmp_path, caplog):
    (tmp_path / "run/report.html/taken").mkdir(parents=True)
    assert train(Toy).summary["status"] == "finished"
    assert "report.html is out of date" in caplog.text


def test_a_refresh_that_hangs_holds_up_neither_training_nor_the_summary(
    train, tmp_path, monkeypatch, caplog
):
    released = threading.Event()
    monkeypatch.setattr(page, "render", lambda views: released.wait() and b"")
    monkeypatch.setattr(refresher, "PATIENCE_S", 0.1)
    try:
        assert train(Toy).summary == json.loads((tmp_path / "run/summary.json").read_text())
    finally:
        released.set()
    assert "it was not written in" in caplog.text


@pytest.mark.parametrize("capacity", [3, 10_000])
def test_steps_that_were_lost_leave_the_page(tmp_path, monkeypatch, capacity):
    monkeypatch.setattr(refresher, "GATHER_S", 0.01)
    monkeypatch.setattr(feed, "CAPACITY", capacity)
    run = Location.of(write_run(tmp_path / "run", [event(0, "started")], []))
    journal = Journal(run)
    with refresher.Refresher(run, journal) as following:
        for step in range(1, 10):
            journal.metric(trained(step, loss=5.0))
        journal.metric(evaluated(9, 5.0))
        wait_until(lambda: 9 in drawn(tmp_path / "run/report.html"))
        journal.rewind(4)
        journal.event("resumed", step=4, steps_lost=5)
        for step in range(5, 8):
            journal.metric(trained(step, loss=2.0))
        following.conclude(refresher.summarize("stopped", 7, journal.events, journal.latest))
    assert drawn(tmp_path / "run/report.html", "train") == {
        1: 5,
        2: 5,
        3: 5,
        4: 5,
        5: 2,
        6: 2,
        7: 2,
    }
    assert drawn(tmp_path / "run/report.html") == {}


def test_refreshes_take_a_bounded_share_of_the_time(tmp_path, monkeypatch):
    """By a clock on which each evaluation takes a second, and so does each refresh."""
    now, refreshes = [0.0], []

    def gather(self, seconds):
        now[0] += 1
        return [evaluated(int(now[0]), 1.0)], now[0] >= 1000

    def write(self, summary):
        refreshes.append(now[0])
        now[0] += 1

    monkeypatch.setattr(refresher, "monotonic", lambda: now[0])
    monkeypatch.setattr(feed.Feed, "gather", gather)
    monkeypatch.setattr(refresher.Refresher, "_write", write)
    with refresher.Refresher(Location.of(tmp_path), Journal(Location.of(tmp_path))):
        pass
    assert refreshes == list(range(1, 1000, 50))


@settings(max_examples=25)
@given(st.integers(1, 6000), st.integers(1, 50), st.integers())
def test_thinning_keeps_both_ends_and_every_lone_spike(count, every, seed):
    random = Random(seed)
    values = [random.random() for _ in range(count)]
    spikes = {index: random.choice([-9.0, 9.0]) for index in range(count // 3, count, 97)}
    points = [Point((i + 1) * every, i, spikes.get(i, value)) for i, value in enumerate(values)]
    curve = Curve(points[0])
    for point in points[1:]:
        curve.add(*point)
    kept = curve.extremes()
    assert {points[0], points[-1], *(points[index] for index in spikes)} <= set(kept) <= set(points)
    assert min(count, MOST_SPANS // 2) <= len(curve.means()) <= MOST_SPANS
    assert kept == sorted(kept)


@pytest.mark.parametrize(
    ("records", "tone", "words"),
    [
        ([evaluated(5, 1.0, baselines={"a": 4.0, "b": 2.0})], "good", "50.0% below the best"),
        ([evaluated(5, 3.0, baselines={"a": 4.0, "b": 2.0})], "warn", "(b, 2.0000)"),
        ([evaluated(5, 2.0, baselines={"a": 2.0, "b": None})], "bad", "equal to"),
        ([evaluated(5, -2.0, baselines={"a": 0.0})], "good", "-2.0000, below"),
        ([evaluated(5, 1.0), evaluated(9, 1.5, baselines={"a": 2.0})], "good", "lower at step 5"),
        ([evaluated(5, 2.0), evaluated(9, 1.0)], "open", "no baseline"),
        ([evaluated(5, 1.0), evaluated(9, 3.0)], "bad", "3.0 times"),
        ([evaluated(5, 1.0), evaluated(9, None)], "bad", "not a finite number"),
        ([trained(1, loss=3.0), trained(2, loss=2.0)], "open", "from 3.0000 to 2.0000"),
    ],
)
def test_the_verdict(records, tone, words):
    said = verdict(History([], records))
    assert said.tone == tone
    assert words in said.reason


def test_the_time_adds_up_and_leaves_out_the_night_between_two_commands():
    events = [
        event(0, "started", since=START),
        event(5, "group_started"),
        event(8, "model_built"),
        event(40, "fault", since=START + 38),
        event(41, "group_started"),
        event(44, "model_built"),
        event(45, "recovered"),
        event(60, "ended"),
        event(5000, "started", since=START + 4999),
        event(5001, "group_started"),
        event(5002, "model_built"),
        event(5030, "checkpoint", train_s=66.0),
        event(5034, "ended"),
    ]
    waits = {"data_wait_s": 1.0, "save_wait_s": 0.25}
    metrics = [trained(1, 30, **waits), trained(2, 5029, **waits), evaluated(2, 1.0, 5033)]
    clock = Timeline(History(events, metrics))
    assert (clock.length_s, clock.elapsed(START + 5029)) == (95, 90)
    assert clock.time_spent() == {
        "Training steps": 66,
        "Checks and data": 7,
        "Starting workers": 4,
        "Recovering from faults": 7,
        "Evaluation": 3,
        "Waiting for data": 2,
        "Waiting for checkpoints": 0.5,
        "Other": 5.5,
    }


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", [event(0, "started")], [trained(1), evaluated(1, 0.5)])


def test_the_command_writes_one_page(run, tmp_path, monkeypatch, capsys):
    other = write_run(tmp_path / "elsewhere/run", [event(0, "started")], [trained(1)])
    monkeypatch.chdir(tmp_path)
    assert main(["report", "run/", "--json"]) == main(["report", "run", str(other)]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert json.loads(first) == {"path": str(run / "report.html")}
    assert drawn(second) == drawn(tmp_path / "comparison.html") == {1: 0.5}
    assert f"<b>{other}</b>" in Path(second).read_text()


def test_the_command_refuses_what_is_no_run_or_no_page(run, tmp_path, capsys):
    before = (run / "metrics.jsonl").read_bytes()
    assert main(["report", str(tmp_path / "absent")]) == 2
    assert "is not a run's directory" in capsys.readouterr().err
    assert main(["report", str(run), "--out", str(run / "metrics.jsonl")]) == 2
    assert (run / "metrics.jsonl").read_bytes() == before


def test_stray_lines_are_passed_over_and_a_damaged_event_is_named(run):
    for name in ("metrics", "events"):
        with (run / f"{name}.jsonl").open("a") as file:
            file.write('\n[1]\n{"note": 1}\n{"step": "x", "split": "valid"}\n{"step": 2, "sp')
    assert drawn(orchestra.report(run)) == {1: 0.5}
    (run / "events.jsonl").write_text('{"time": 1, "event": "node_checked"}\n')
    with pytest.raises(orchestra.StorageError, match=r"events\.jsonl.* is damaged"):
        orchestra.report(run)


@pytest.mark.parametrize(("rate", "shown"), [(0.0421, "0.0421"), (7.26, "7.26"), (1234.5, "1,234")])
def test_a_slow_model_shows_its_rate(caplog, rate, shown):
    caplog.set_level("INFO")
    Progress().trained({"step": 5, "loss": 1.0, "rows_per_s": rate}, 5, 2)
    assert f" {shown} rows/s" in caplog.text
