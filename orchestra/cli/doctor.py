"""`orchestra doctor`."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from orchestra.cli.command import Command, Result, add_recipe, configured
from orchestra.errors import NodeCheckError

if TYPE_CHECKING:
    from orchestra.nodes.findings import NodeReport


def _run(options: Namespace) -> Result:
    workload = configured(options, instead_of_demo="orchestra.commands.doctor:AnyWorkload")
    from orchestra.cli.display import live_progress
    from orchestra.commands.doctor import overview, run_doctor

    with live_progress():
        reports = run_doctor(workload)
    fields = overview(reports)
    return Result(fields, lambda: _show(reports), 0 if fields["ok"] else NodeCheckError.exit_status)


def _show(reports: list[NodeReport]) -> None:
    from orchestra.cli.display import print_table
    from orchestra.nodes.findings import fold

    rows = [
        (one.name, one.status, nodes, f"{one.detail}\n{one.remedy}".rstrip())
        for nodes, one in fold(reports)
    ]
    print_table(rows, ("Check", "Status", "Nodes", "Detail and remedy"))
    passed = sum(not report.failures for report in reports)
    print(f"\n{passed} of {len(reports)} {'node' if len(reports) == 1 else 'nodes'} passed.")


COMMAND = Command("check that every node can run a recipe", add_recipe, _run)
