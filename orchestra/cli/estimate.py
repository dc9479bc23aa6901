"""`orchestra estimate`."""

from argparse import Namespace
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from orchestra.cli.command import Command, Result, add_recipe, configured


def _run(options: Namespace) -> Result:
    workload = configured(options)
    from orchestra.cli.display import live_progress
    from orchestra.commands.estimate import run_estimate

    with live_progress() as progress:
        fields = run_estimate(workload, progress)
    return Result(fields, lambda: _show(fields))


def _show(fields: Mapping[str, Any]) -> None:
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


COMMAND = Command(
    "time a few steps, and tell a run's memory, hours and disk",
    partial(add_recipe, required=True),
    _run,
)
