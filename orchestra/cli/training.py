"""The verbs that take a recipe: `pretrain`, `estimate`, `prepare`, `doctor` and `recipes`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestra.cli.command import STOPPED_STATUS, Command, Result, add_recipe, configured, requested
from orchestra.errors import NodeCheckError

if TYPE_CHECKING:
    from orchestra.commands.pretrain import Run
    from orchestra.nodes.findings import NodeReport


def _pretrain(options: Namespace) -> Result:
    request = requested(options)
    from orchestra.cli.display import live_progress
    from orchestra.commands.pretrain import run_pretrain

    with live_progress() as progress:
        run = run_pretrain(request, progress)
    return run_result(run, options)


def run_result(run: Run, options: Namespace) -> Result:
    from orchestra.cli.closing import show_closing
    from orchestra.cli.stored import show_summary, with_best

    def show() -> None:
        show_summary(fields)
        show_closing(fields, options.words)

    fields = with_best({**run.summary, "path": run.path})
    status = STOPPED_STATUS if run.summary["status"] == "stopped" else 0
    return Result(fields, show, status)


PRETRAIN = Command(
    "check nodes, prepare, train and evaluate (default: demo)", add_recipe, _pretrain
)


def _estimate(options: Namespace) -> Result:
    workload = configured(options)
    from orchestra.cli.display import live_progress
    from orchestra.commands.estimate import run_estimate

    with live_progress() as progress:
        fields = run_estimate(workload, progress)
    return Result(fields, lambda: _show_estimate(fields))


def _show_estimate(fields: Mapping[str, Any]) -> None:
    from orchestra.cli.display import print_table
    from orchestra.runs.progress import rate, size

    how = fields["precision"] + ", compiled" * fields["compile"]
    time = timedelta(seconds=round(fields["hours"] * 3600))
    disk, blocks, saved = (size(fields[f"{one}_bytes"]) for one in ("disk", "blocks", "checkpoint"))
    print_table(
        [
            ("Parameters", f"{fields['parameters']:,}"),
            ("Workers", f"{fields['workers']} on {fields['device']}, {how}"),
            ("Micro-batch", f"{fields['micro_batch_size']:,} rows"),
            ("Peak memory", f"{size(fields['peak_memory_bytes'])} a worker"),
            ("Speed", f"{rate(fields['steps_per_s'])} steps/s"),
            ("Time", f"{time} for {fields['steps']:,} steps, without evaluations"),
            ("Epochs", rate(fields["epochs"])),
            ("Disk", f"{disk} (blocks {blocks}, a checkpoint {saved})"),
        ]
    )


ESTIMATE = Command(
    "time a few steps, and tell a run's memory, hours and disk",
    partial(add_recipe, required=True),
    _estimate,
)


def _prepare(options: Namespace) -> Result:
    workload = configured(options)
    from orchestra.cli.display import live_progress
    from orchestra.cli.stored import show_blocks
    from orchestra.commands.prepare import run_prepare

    with live_progress() as progress:
        manifest = run_prepare(workload, progress)
    return Result(manifest.overview(), lambda: show_blocks(manifest))


PREPARE = Command("turn the input into blocks", partial(add_recipe, required=True), _prepare)


def _doctor(options: Namespace) -> Result:
    workload = configured(options, instead_of_demo="orchestra.commands.doctor:AnyWorkload")
    from orchestra.cli.display import live_progress
    from orchestra.commands.doctor import overview, run_doctor

    with live_progress():
        reports = run_doctor(workload)
    fields = overview(reports)
    return Result(
        fields, lambda: _show_doctor(reports), 0 if fields["ok"] else NodeCheckError.exit_status
    )


def _show_doctor(reports: list[NodeReport]) -> None:
    from orchestra.cli.display import print_table
    from orchestra.nodes.findings import fold

    rows = [
        (one.name, one.status, nodes, f"{one.detail}\n{one.remedy}".rstrip())
        for nodes, one in fold(reports)
    ]
    print_table(rows, ("Check", "Status", "Nodes", "Detail and remedy"))
    passed = sum(not report.failures for report in reports)
    print(f"\n{passed} of {len(reports)} {'node' if len(reports) == 1 else 'nodes'} passed.")


DOCTOR = Command("check that every node can run a recipe", add_recipe, _doctor)


def _recipes_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", nargs="?", help="print this one")


def _recipes(options: Namespace) -> Result:
    from orchestra.config.recipes import recipe_file, recipe_names
    from orchestra.config.yaml_text import read_text, read_yaml

    if options.recipe:
        path = recipe_file(options.recipe)
        fields = {"name": path.stem, "settings": read_yaml(path)}
        return Result(fields, lambda: print(read_text(path), end=""))
    headings = {
        name: read_text(recipe_file(name)).partition("\n")[0].lstrip("# ")
        for name in recipe_names()
    }
    width = max(map(len, headings))
    listing = "\n".join(f"{name:{width}}  {heading}" for name, heading in headings.items())
    return Result({"recipes": headings}, lambda: print(listing))


RECIPES = Command("list the recipes, or print one to edit", _recipes_arguments, _recipes)
