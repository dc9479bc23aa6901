"""`orchestra prepare`."""

from argparse import Namespace
from functools import partial

from orchestra.cli.command import Command, Result, add_recipe, configured


def _run(options: Namespace) -> Result:
    workload = configured(options)
    from orchestra.cli.display import live_progress
    from orchestra.cli.inspect import show_blocks
    from orchestra.commands.prepare import run_prepare

    with live_progress() as progress:
        manifest = run_prepare(workload, progress)
    return Result(manifest.overview(), lambda: show_blocks(manifest))


COMMAND = Command("turn the input into blocks", partial(add_recipe, required=True), _run)
