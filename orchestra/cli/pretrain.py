"""`orchestra pretrain`."""

from argparse import Namespace

from orchestra.cli.command import STOPPED_STATUS, Command, Result, add_recipe, requested


def _run(options: Namespace) -> Result:
    request = requested(options)
    from orchestra.cli.display import live_progress
    from orchestra.cli.status import show_summary
    from orchestra.commands.pretrain import run_pretrain

    with live_progress() as progress:
        run = run_pretrain(request, progress)
    fields = {**run.summary, "path": run.path}
    status = STOPPED_STATUS if run.summary["status"] == "stopped" else 0
    return Result(fields, lambda: show_summary(fields), status)


COMMAND = Command("check nodes, prepare, train and evaluate (default: demo)", add_recipe, _run)
