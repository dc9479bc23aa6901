"""The benchmarks' harness. No figure is timed here."""

import json
import os
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from unittest import mock
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as runner
from benchmarks import chart, table
from benchmarks.figures import FIGURES, Figure, cost
from benchmarks.harness import Row, above, alternate, at_least, at_most, below

PAGE = f"Before\n\n| {' | '.join(table.HEADINGS)} |\n|---|---|\n\nAfter\n"


@pytest.mark.parametrize(
    ("ours", "theirs", "target", "holds"),
    [
        ([1, 4, 100], [2], at_least(2), True),
        ([1, 3.9, 100], [2], at_least(2), False),
        ([2], [2], above(1), False),
        ([2], [0], at_most(1), False),
        ([0.4], [], below(0.5), True),
        ([0.4], [0.5], below(0.5), False),
        ([1], [2], None, None),
    ],
)
def test_a_target_bounds_the_ratio_of_medians_or_our_own(ours, theirs, target, holds):
    assert Row("What", "s", ours, "Peer" if theirs else "", theirs, target).holds is holds


def test_contenders_take_turns_and_none_is_always_first():
    turns = iter(range(6))
    assert alternate(dict.fromkeys("ab", turns.__next__), 3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_the_page_gives_medians_and_spreads_and_only_the_terminal_a_verdict():
    row = Row("A | B", "rows/s", [12345, 999.9, 20000], "Peer", [0.5], at_most(2))
    figures, results = [Figure("x", "A | B")], {"x": [row, Row("Not chosen", "s", [1])]}
    page = table.rewritten(PAGE, figures, results)
    line = "| `x` | A \\| B | 12,300 rows/s (1,000 to 20,000) | Peer | 0.500 rows/s | 24,700× |"
    assert page == PAGE.replace("\n\nAfter", f"\n{line}\n\nAfter")
    assert table.rewritten(page, figures, {}) == page
    assert table.sentence(row).startswith("  MISSED")
    assert table.sentence(row).endswith("; target ≤ 2×")


def test_a_figure_stands_beside_its_strongest_peer():
    peers = {"Low": 1, "High": 9, "Middle": 4, "Middling": 5}
    rows = [Row("What", "s", [3]), *(Row("What", "s", [3], n, [v]) for n, v in peers.items())]
    figures = [Figure("x", "What"), cost("x", "What"), Figure("x", "What", beside="Mid")]
    assert [figure.pick(rows).beside for figure in figures] == ["High", "Low", "Middling"]


def test_the_chart_draws_a_win_to_the_right_and_a_loss_to_the_left():
    figures = [Figure("x", "Rate <", charted=True), cost("x", "Time", charted=True)]
    rows = [Row(figure.what, "s", [4], "Peer", [1]) for figure in figures]
    svg = ElementTree.fromstring(chart.drawn(table.rewritten(PAGE, figures, {"x": rows}), figures))
    win, loss = ((int(bar.get("x")), int(bar.get("width"))) for bar in svg.findall("{*}rect[@x]"))
    assert (sum(loss), loss[1]) == win
    assert {"Rate <", "4.00×", "0.250×"} <= set(svg.itertext())


def test_a_failure_loses_no_other_benchmark_and_no_earlier_figure(tmp_path, monkeypatch, capsys):
    names = ["crashing", "good", "other", "renamed"]
    figures = [Figure(name, name, charted=True) for name in names]
    earlier = {name: [Row(name, "s", [1], "Peer", [1])] for name in names}
    (page := tmp_path / "page.md").write_text(table.rewritten(PAGE, figures, earlier), "utf-8")
    header = "import os\nfrom benchmarks.harness import *\ndef rows(quick):\n"
    for name in names:
        row = f"Row('{name.replace('renamed', 'new')}', 's', [3], 'Peer', [2], at_most(1))"
        ending = "os._exit(9)" if name == "crashing" else "return"
        (tmp_path / f"{name}.py").write_text(f"{header}    yield {row}\n    {ending}\n")
    monkeypatch.syspath_prepend(tmp_path)
    words = ["crashing,renamed,good", "--json", str(tmp_path / "out.json")]
    monkeypatch.setattr(sys, "argv", ["", *words])
    run = runner.run
    replaced = {"run": lambda module, quick: run(module.removeprefix("benchmarks."), quick)}
    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(runner, FOLDER=tmp_path, PAGE=page, FIGURES=figures, **replaced),
    ):
        assert runner.main() == 1
    ratios = [cells["Ratio"] for cells in table.recorded(page.read_text("utf-8")).values()]
    assert ratios == ["1.00×", "1.50×", "1.00×", "1.00×"]
    assert "1.50×" in (tmp_path / "page.svg").read_text("utf-8")
    assert "MISSED  good" in capsys.readouterr().out
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["failed"] == ["crashing", "renamed"]
    assert [(row["ratio"], row["holds"]) for row in saved["rows"]] == [(1.5, False)] * 3


def test_the_page_has_each_chosen_figure_its_method_and_the_chart_of_them():
    page = runner.PAGE.read_text("utf-8")
    assert list(table.recorded(page)) == [figure.title for figure in FIGURES]
    assert runner.PAGE.with_suffix(".svg").read_text("utf-8") == chart.drawn(page, FIGURES)
    names, methods = {figure.benchmark for figure in FIGURES}, page.partition("## Methods")[2]
    assert names <= set(runner.benchmarks())
    assert [name for name in names if f"| `{name}` |" not in methods] == []


def test_make_bench_installs_what_the_benchmarks_share_with_the_tests():
    project = tomllib.loads((runner.FOLDER.parent / "pyproject.toml").read_text("utf-8"))["project"]
    test, bench = (
        {re.match(r"[\w-]+", line)[0].lower() for line in project["optional-dependencies"][extra]}
        for extra in ("test", "bench")
    )
    code = "".join(path.read_text("utf-8") for path in runner.FOLDER.rglob("*.py"))
    modules = re.findall(r"^ *(?:import|from) (\w+)", code, re.MULTILINE)
    providers = packages_distributions()
    used = {name.lower() for module in modules for name in providers.get(module, [])}
    assert "transformers" in used
    assert used & test <= bench
