"""`orchestra status`, and the table that closes a run."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from orchestra.cli.command import Command, Result

_FAULTS_SHOWN = 20


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")


def _run(options: Namespace) -> Result:
    from orchestra.runs.summary import current_status
    from orchestra.storage import Location

    fields = current_status(Location.of(options.run_dir))
    return Result(fields, lambda: show_summary(fields))


def show_summary(summary: Mapping[str, Any]) -> None:
    from orchestra.cli.display import metric_lines, print_table
    from orchestra.runs.progress import number, size
    from orchestra.runs.summary import REPORT
    from orchestra.storage import Location

    goal = f" of {summary['steps']:,}" if summary.get("steps") else ""
    elapsed = timedelta(seconds=round(summary["wall_s"]))
    lines = [
        ("Run", summary["path"]),
        ("Status", f"{summary['status']} at step {summary['step']:,}{goal}"),
        ("Parameters", f"{summary['parameters'] or 0:,}"),
        ("Workers", summary["workers"]),
        ("Time", f"{elapsed}, {summary['kept_share']:.0%} of it on steps that were kept"),
        ("Restarts", f"{summary['restarts']}, steps lost: {summary['steps_lost']}"),
    ]
    if peak := summary.get("peak_memory_bytes"):
        lines.append(("Peak memory", f"{size(peak)} a worker"))
    if summary["train"]:
        lines.append(("Training loss", number(summary["train"]["loss"])))
    lines += metric_lines(summary["valid"] or {}, "Held-out ")
    if "error" in summary:
        lines.append(("Error", summary["error"]))
    if (page := Location.of(summary["path"]) / REPORT).exists():
        lines.append(("Report", page))
    print_table(lines)
    if summary["faults"]:
        print()
        print_table(
            [
                (
                    f"{datetime.fromtimestamp(fault['time']):%b %d %H:%M:%S}",
                    fault["kind"],
                    fault.get("step", ""),
                    f"{fault['cost_s']:.1f} s",
                    fault.get("detail", ""),
                )
                for fault in summary["faults"][-_FAULTS_SHOWN:]
            ],
            ("When", "Fault", "Step", "Cost", "Detail"),
        )


COMMAND = Command("show a run's progress and faults, live or finished", _add_arguments, _run)
