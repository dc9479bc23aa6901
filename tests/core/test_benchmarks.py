"""The benchmarks' harness. No figure is timed here."""

import json
import os
import sys
from unittest import mock

import pytest

from benchmarks import __main__ as runner
from benchmarks import table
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


def test_a_row_gives_medians_spreads_and_a_verdict():
    row = Row("A | B", "rows/s", [12345, 999.9, 20000], "Peer", [0.5], at_most(2))
    line = "| `x` | A \\| B | 12,300 rows/s (1,000 to 20,000) | Peer | 0.500 rows/s | 24,700× "
    assert f"{line}| ≤ 2× | **no** |\n\nAfter" in table.rewritten(PAGE, {"x": [row]}, [])


def test_a_crash_loses_no_other_benchmark_and_no_earlier_figure(tmp_path, monkeypatch, capsys):
    earlier = {name: [Row(f"Old {name}", "s", [1])] for name in ("crashing", "good", "other")}
    (page := tmp_path / "page.md").write_text(table.rewritten(PAGE, earlier, []), "utf-8")
    header = "import os\nfrom benchmarks.harness import *\ndef rows(quick):\n"
    for name, ending in {"crashing": "os._exit(9)", "good": "return", "other": "return"}.items():
        row = f"Row('New {name}', 's', [3], 'Peer', [2], at_most(1))"
        (tmp_path / f"{name}.py").write_text(f"{header}    yield {row}\n    {ending}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "crashing,good", "--json", str(tmp_path / "out.json")])
    run = runner.run
    replaced = {"run": lambda module, quick: run(module.removeprefix("benchmarks."), quick)}
    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(runner, FOLDER=tmp_path, PAGE=page, **replaced),
    ):
        assert runner.main() == 1
    whats = [line.split(" | ")[1] for line in page.read_text("utf-8").splitlines() if "`" in line]
    assert whats == ["Old crashing", "New good", "Old other"]
    assert "MISSED  New good" in capsys.readouterr().out
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["failed"] == ["crashing"]
    assert [(row["ratio"], row["holds"]) for row in saved["rows"]] == [(1.5, False)] * 2


def test_the_page_has_the_table_and_it_names_only_benchmarks_that_exist():
    page = runner.PAGE.read_text("utf-8")
    emptied = table.rewritten(page, {name: [] for name in runner.benchmarks()}, [])
    assert emptied.split("|---|\n")[1].startswith("\n")
