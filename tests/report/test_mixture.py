"""Mixtures and stages in the summary, the terminal, the page and the trackers."""

import json

import pytest

import orchestra
from orchestra.cli import main
from orchestra.runs.journal import Journal, read_metrics
from orchestra.runs.progress import Progress, main_figures
from orchestra.runs.report.history import History
from orchestra.runs.report.verdict import verdict
from orchestra.runs.summary import summarize
from orchestra.storage import Location
from tests.report import readers
from tests.report.browser import DESKTOP, PHONE
from tests.report.made_up import evaluated, trained, write_mixture
from tests.report.test_page import FOREIGN, assert_all_drawn
from tests.report.test_trackers import command, steps_of
from tests.support import journal

ODD = "[bold]<img src=x>%{y}"
NAMES, MANY = ["human", "accuracy", ODD], [f"species {number}" for number in range(1000)]


@pytest.fixture
def run(tmp_path):
    return write_mixture(tmp_path / "run", NAMES)


def test_the_summary_and_the_terminal_have_each_source(run, capsys, caplog):
    assert main(["status", str(run), "--json"]) == main(["status", str(run)]) == 0
    first, shown = capsys.readouterr().out.split("\n", 1)
    summary, (train, valid) = json.loads(first), journal(run, "metrics", step=400)
    assert summary["mix"] == {n: {**train["mix"][n], "valid": valid["mix"].get(n)} for n in NAMES}
    assert "mix" not in summary["train"] | summary["valid"]
    assert f"{ODD} 18.2% 1,740 1.93 2.0225 1.2000 markov_5" in " ".join(shown.split())

    caplog.set_level("INFO")
    Progress().evaluated(valid)
    assert f"{ODD}: 2.0225 (baselines: markov_0 1.3900, markov_5 1.2000)" in caplog.text
    assert list(main_figures(valid)) == ["loss"]


def test_the_best_is_among_the_last_weights_and_the_last_count_is_kept(tmp_path):
    book, mix = Journal(Location.of(tmp_path)), {"a": {"rows": 7}}
    book.event("mix_changed", step=3, weights={"a": 1.0}, added=[])
    for step, loss in enumerate([1.0, 1.1, 3.0, 2.0, 2.5], 1):
        book.metric(trained(step, **({"mix": mix} if step == 2 else {})))
        book.metric(evaluated(step, loss, mix={"a": {"loss": loss}}))
    book.flush()
    for one in book, Journal(Location.of(tmp_path)):
        assert min(one.ranks, key=one.ranks.get) == 4
        assert summarize("stopped", 5, [], one.latest)["mix"]["a"]["rows"] == 7


def test_a_metric_of_a_users_own_may_be_named_mix():
    summary = summarize("finished", 1, [], {"valid": evaluated(1, 1.0, mix=0.5)})
    assert (summary["valid"]["mix"], "mix" in summary) == (0.5, False)


def test_the_verdict_names_a_lost_source_and_takes_new_weights_for_no_overfitting(run):
    said = verdict(History([], read_metrics(Location.of(run))), "nats a base")
    assert (said.tone, said.headline) == (
        "warn",
        "The model beats every baseline on 1 of 2 sources",
    )
    assert "1.4225 nats a base" in said.reason
    assert said.reason.endswith(f"(markov_5, 1.2000). It has not won on {ODD}.")


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_page_shows_each_source_and_marks_the_changes(browser, run, size):
    browser.open(orchestra.report(run), size)
    charts = assert_all_drawn(browser, size)
    loss, baseline = charts[f"Held-out loss on {ODD}"]["traces"]
    assert (loss["x"][0], loss["y"][-1], baseline["y"]) == (120, 2.0225, [1.2, 1.2])
    assert charts["Share of rows"]["key"] == NAMES
    assert charts["Loss"]["key"][-2:] == ["mix changed", "extended"]
    assert charts["Loss"]["rules"] == charts[f"Held-out loss on {ODD}"]["rules"] == 2
    assert f"{ODD}2.0225 ▲18.2%1,7401.931.39001.2000" in browser.text(".sources")
    assert f"Added {ODD}. Shares: human 54.5%" in browser.text("#changes")
    assert "From 200 steps to 400" in browser.text("#changes")
    assert browser.run(FOREIGN) == 0


def test_a_comparison_says_where_the_runs_differ(browser, run, tmp_path):
    other = write_mixture(tmp_path / "other", NAMES, **{"optim.lr": 0.5})
    record = json.loads((other / "orchestra.json").read_text())
    record["settings"]["mix"]["human"]["weight"] = {"0": 1, "9": 4}
    (other / "orchestra.json").write_text(json.dumps(record))
    browser.open(orchestra.report(run, other, out=tmp_path / "both.html"))
    own = 'optim.lr=0.5, mix.human.weight={"0": 1, "9": 4}'
    assert assert_all_drawn(browser, DESKTOP)["Training loss"]["key"][1] == f"other ({own})"
    assert own.replace(", mix", "mix") in browser.text("#comparison")
    assert "mix.human.weight" in browser.text("#differing")


def test_a_thousand_sources_stay_usable(browser, tmp_path, capsys):
    run = write_mixture(tmp_path / "run", MANY)
    assert main(["status", str(run)]) == 0
    assert len(capsys.readouterr().out.splitlines()) < 40
    browser.open(orchestra.report(run), PHONE)
    charts = assert_all_drawn(browser, PHONE)
    assert charts["Share of rows"]["key"] == [*MANY[:6], MANY[-1]]
    assert browser.run("return document.querySelectorAll('.sources tr').length") == 1001
    assert (run / "report.html").stat().st_size < 3_000_000


def test_a_tracker_gets_each_source_and_begins_anew_for_a_longer_run(tmp_path):
    def train(book, steps, loss):
        for step in steps:
            mix = {name: {"rows": step, "passes": 0.5, "weight": 0.04} for name in MANY[:2]}
            book.metric(trained(step, loss=loss, mix=mix))
        book.metric(evaluated(step, loss, mix={"a/b": {"loss": loss, "baselines": {"c": 3.0}}}))

    run = Location.of(tmp_path / "run")
    with command(run, "mlflow") as book:
        train(book, range(1, 5), 1.0)
    with command(run, "mlflow") as book:
        book.event("extended", step=2, from_steps=4, steps=6, kept="length-4")
        book.rewind(2)
        train(book, range(3, 7), 2.0)
    longer, shorter = (one["curves"] for one in readers.from_mlflow(tmp_path / "mlruns"))
    assert [loss for _, loss in shorter["train/loss"]] == [1, 1, 1, 1]
    assert [loss for _, loss in longer["train/loss"]] == [1, 1, 2, 2, 2, 2]
    assert steps_of(longer["train/mix/species 1/rows"]) == [1, 2, 3, 4, 5, 6]
    assert longer["valid/mix/a_b/baselines/c"] == [[6, 3]]
