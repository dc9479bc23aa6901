"""`orchestra evaluate`."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from orchestra.cli.command import Command, Result, add_run_arguments, workload_and_settings


def _run(options: Namespace) -> Result:
    workload, layer = workload_and_settings(options)
    from orchestra.cli.display import live_progress
    from orchestra.commands.evaluate import run_evaluate

    with live_progress() as progress:
        fields = run_evaluate(options.run_dir, layer, options.checkpoint, workload, progress)
    return Result(fields, lambda: _show(fields))


def _show(fields: Mapping[str, Any]) -> None:
    from orchestra.cli.display import metric_lines, print_table

    step = "" if fields["step"] is None else f", step {fields['step']:,}"
    seen = ", among them rows that the model was trained on" * fields["includes_training_rows"]
    lines = [("Model", f"{fields['path']}{step}"), ("Rows", f"{fields['rows']:,}{seen}")]
    lines += metric_lines(fields)
    lines += [("Skipped", f"{round(n, 2):,} {reason}") for reason, n in fields["skipped"].items()]
    print_table(lines)


COMMAND = Command(
    "measure a run's loss on its held-out rows, or on data.path=INPUT", add_run_arguments, _run
)
