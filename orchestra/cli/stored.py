"""The verbs that look at what is stored: `inspect`, `status` and `report`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from orchestra.cli.command import Command, Result, printable
from orchestra.errors import OrchestraError

if TYPE_CHECKING:
    from orchestra.blocks.manifest import Manifest

_CELL_CHARACTERS = 60
_NAMES_SHOWN = 5


def _inspect_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("blocks", metavar="BLOCKS_DIR")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="rows to decode (3)")


def _inspect(options: Namespace) -> Result:
    from orchestra.blocks.manifest import Manifest
    from orchestra.commands.inspect import first_rows
    from orchestra.storage import Location

    manifest = Manifest.read(Location.of(options.blocks))
    rows = list(first_rows(manifest, options.rows))

    def show() -> None:
        from orchestra.cli.display import print_table

        show_blocks(manifest)
        if rows:
            print()
            print_table([[_shorten(cell) for cell in row.values()] for row in rows], list(rows[0]))

    return Result({**manifest.overview(), "rows": rows}, show)


def show_blocks(manifest: Manifest) -> None:
    from orchestra.cli.display import print_table

    lines: list[tuple[str, object]] = [
        ("Blocks", manifest.directory),
        ("Columns", ", ".join(map(str, manifest.columns))),
    ]
    for split, blocks in manifest.blocks.items():
        rows = manifest.block_rows(split).sum()
        megabytes = sum(block.size for block in blocks) / 1e6
        lines.append(
            (split.title(), f"rows: {rows:,}, blocks: {len(blocks):,}, {megabytes:,.1f} MB")
        )
    for reason, count in manifest.dataset.skipped.items():
        names = manifest.dataset.skipped_names.get(reason, [])
        more = ", ... (see manifest.json)" if len(names) > _NAMES_SHOWN else ""
        listed = f": {', '.join(names[:_NAMES_SHOWN])}{more}" if names else ""
        lines.append(("Skipped", f"{round(count, 2):,} {reason}{listed}"))
    print_table(lines)


def _shorten(value: Any) -> str:
    text = str(value)
    return text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 3] + "..."


INSPECT = Command("show what blocks hold, and their first rows", _inspect_arguments, _inspect)


_FAULTS_SHOWN = 20


def _status_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")


def _status(options: Namespace) -> Result:
    from orchestra.runs.summary import current_status
    from orchestra.storage import Location

    fields = with_best(current_status(Location.of(options.run_dir)))
    return Result(fields, lambda: show_summary(fields))


def with_best(summary: Mapping[str, Any]) -> dict[str, Any]:
    """With the checkpoint that `--checkpoint best` loads."""
    from orchestra.runs.checkpoints import checkpoint_to_load, evaluation_at
    from orchestra.runs.journal import task_score
    from orchestra.storage import Location

    run = Location.of(summary["path"])
    try:
        found = checkpoint_to_load(run, "best")
        evaluation = evaluation_at(run, found.step)
    except OrchestraError:
        return {**summary, "best_checkpoint": None}
    best = {"step": found.step, "loss": evaluation.get("loss"), "path": str(found.directory)}
    if task_score(evaluation) is not None:
        chosen_by = evaluation["task"]["chosen_by"]
        best |= {"chosen_by": chosen_by, "score": evaluation["task"][chosen_by]}
    return {**summary, "best_checkpoint": best}


def show_summary(summary: Mapping[str, Any]) -> None:
    from orchestra.cli.display import metric_lines, print_sources, print_table
    from orchestra.runs.progress import METRIC_NAMES, number, size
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
    if best := summary["best_checkpoint"]:
        name = METRIC_NAMES.get(best.get("chosen_by"), "loss")
        score = number(best["loss" if name == "loss" else "score"])
        about = f"step {best['step']:,}, with a held-out {name} of {score}"
        if (last := (summary["valid"] or best)["step"]) != best["step"]:
            about += f"; those above are of step {last:,}"
        lines.append(("Best checkpoint", about))
    if "error" in summary:
        lines.append(("Error", summary["error"]))
    if (page := Location.of(summary["path"]) / REPORT).exists():
        lines.append(("Report", page))
    print_table(lines)
    print_sources(summary.get("mix", {}))
    if test := summary.get("test"):
        _show_test(test)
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


def _show_test(test: Mapping[str, Any]) -> None:
    from orchestra.cli.display import print_table
    from orchestra.runs.report.scores import caption, score_rows

    header, *rows = score_rows(test)
    print(f"\n{printable(caption(test))}")
    print_table(rows, header)
    print(f"\n{printable(test['verdict'])}")


STATUS = Command("show a run's progress and faults, live or finished", _status_arguments, _status)


def _report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dirs", metavar="RUN_DIR", nargs="+", help="several are overlaid")
    parser.add_argument(
        "--out",
        metavar="FILE.html",
        help="default: the run's report.html, or ./comparison.html for several runs",
    )


def _report(options: Namespace) -> Result:
    from orchestra.commands.report import report

    path = report(*options.run_dirs, out=options.out)
    return Result({"path": path}, lambda: print(path))


REPORT = Command(
    "write one self-contained page about a run, or several", _report_arguments, _report
)
