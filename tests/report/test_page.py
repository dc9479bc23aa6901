"""The page in a real browser. Any line in its console fails the test that opened it."""

import pytest

import orchestra
from tests.finetune.helpers import QUICK, labelled, saved
from tests.formats.frozen import thaw
from tests.report import made_up, victim
from tests.report.browser import DESKTOP, PHONE
from tests.report.made_up import evaluated, event, trained, write_run
from tests.support import journal

TIMELINE = "Loss, throughput, faults (▼), and stops and resumes (○)"
FITS = "const page = document.documentElement; return page.scrollWidth <= arguments[0]"
FOREIGN = "return document.querySelectorAll('main img, main a, main script').length"


def assert_all_drawn(browser, size):
    charts = browser.charts()
    assert {
        title for title, chart in charts.items() if not chart["marks"] or not chart["fits"]
    } == set()
    assert browser.run(FITS, size[0])
    return charts


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_run_with_faults_is_drawn_offline(browser, resumed_run, size):
    browser.open(resumed_run / "report.html", size)
    charts = assert_all_drawn(browser, size)
    titles = {"Loss", "Held-out loss and baselines", "Learning rate", "Gradient norm", TIMELINE}
    assert set(charts) >= titles
    held_out, *baselines = charts["Held-out loss and baselines"]["traces"]
    losses = [record["loss"] for record in journal(resumed_run, "metrics", split="valid")]
    assert (held_out["x"], held_out["y"]) == ([10, 20, 30, 40], pytest.approx(losses, rel=1e-5))
    assert len(baselines) == 3
    assert charts[TIMELINE]["traces"][-1]["text"] == [
        f"non finite at step {victim.NOT_FINITE}",
        f"driver died at step {victim.KILLED}",
        f"resumed at step {victim.SAVED}",
    ]
    assert charts[TIMELINE]["rules"] == charts["Loss"]["rules"] == 2
    assert "Recovering from faults" in browser.text("#spent")
    assert "Steps lost: 6" in browser.text("#faults")
    assert "shared memory" in browser.text("#checks")
    assert "batch_size8" in browser.text("#settings")
    assert victim.CONTIG in browser.text("#data")
    assert browser.run(FOREIGN) == 0

    browser.click("#by-time")
    browser.click("#log-scale")
    by_time = assert_all_drawn(browser, size)["Held-out loss and baselines"]["traces"][0]
    assert by_time["x"] != held_out["x"]
    assert by_time["y"] == held_out["y"]


def test_runs_overlay_and_all_their_text_stays_text(browser, resumed_run, tmp_path):
    odd = "<a href='x'>%{y}<img src=x><!--\u2028\udcff"
    shown = odd.replace("\u2028\udcff", r"\u2028\udcff")
    check = {"name": odd, "status": "fail", "detail": odd, "remedy": "w" * 300}
    events = [
        event(0, "started"),
        event(1, "node_checked", node=odd, host=odd, checks=[check]),
        event(11, "fault", kind=odd, step=3, detail=odd, traceback=odd),
        event(12, "ended", status="failed", step=3, error=odd),
    ]
    metrics = [trained(1), trained(2), evaluated(2, 3.0, baselines={odd: 4.0}, **{odd: 0.5})]
    other = write_run(tmp_path / "<img src=x>", events, metrics)
    never_trained = write_run(tmp_path / "early", events[:2], [])
    (never_trained / "orchestra.json").unlink()

    page = orchestra.report(resumed_run, other, never_trained, out=tmp_path / "all.html")
    browser.open(page, PHONE)
    charts = assert_all_drawn(browser, PHONE)
    names = [entry.partition(" (workload=") for entry in charts["Training loss"]["key"]]
    assert [name for name, _, _ in names] == ["victim", "<img src=x>"]
    assert f"baseline {shown}: 4.0000" in charts["Held-out loss and baselines"]["key"]
    assert f"Held-out {shown}" in charts
    assert "train.steps403–" in browser.text("#differing")
    assert "These runs have different data" in browser.text("main")
    hover = """
        const chart = document.querySelectorAll(".chart")[1];
        Plotly.Fx.hover(chart, [{curveNumber: 1, pointNumber: 0}]);
        return chart.querySelector(".hovertext").textContent;
    """
    assert browser.run(hover) == "<img src=x>step 2: 3"
    assert browser.run(FOREIGN) == 0

    browser.open(orchestra.report(never_trained))
    assert list(assert_all_drawn(browser, DESKTOP)) == ["Phases"]
    assert "No step has been recorded" in browser.text("#verdict")


@pytest.mark.slow
def test_a_million_steps_stay_under_five_megabytes_and_keep_their_spike(browser, tmp_path):
    run = made_up.write_long_run(tmp_path / "long", 1_000_000)
    orchestra.report(run)
    (run / "metrics.jsonl").unlink()
    assert (run / "report.html").stat().st_size < 5_000_000
    browser.open(run / "report.html")
    records = assert_all_drawn(browser, DESKTOP)["Loss"]["traces"][0]
    assert max(zip(records["y"], records["x"], strict=True)) == (made_up.SPIKE, made_up.SPIKE_STEP)
    assert (records["x"][0], records["x"][-1]) == (1, 1_000_000)
    assert "last 100 of 10,000" in browser.text("#faults")


def test_a_fine_tuning_shows_its_scores_and_names_stay_text(browser, tmp_path):
    odd = "<img src=x>"
    table = saved(labelled(60).replace({"=g": odd}), tmp_path / "table.csv")
    model = thaw("hyenadna", tmp_path / "frozen").run
    classes, number = (orchestra.finetune(model, table, one, QUICK) for one in ("label", "gc"))
    for size in DESKTOP, PHONE:
        browser.open(f"{classes.path}/report.html", size)
        assert_all_drawn(browser, size)
        test = classes.summary["test"]
        assert test["verdict"] in browser.text("#verdict")
        assert f"{test['mcc']:.3f}" in browser.text("#test")
        assert odd in browser.text(".matrix")
        cells = browser.run(
            "return [...document.querySelectorAll('.matrix td')].map(c => +c.textContent)"
        )
        assert cells == [count for row in test["matrix"] for count in row]
        assert browser.run(FOREIGN) == 0
    browser.open(f"{number.path}/report.html", PHONE)
    points = browser.run("return document.querySelectorAll('.scatter circle').length")
    assert points == number.summary["test"]["items"]
