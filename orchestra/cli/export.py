"""`orchestra export`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from orchestra.cli.command import Command, Result, add_run_arguments, workload_and_settings
from orchestra.errors import ConfigError


def _add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser, out_dir="a new or empty directory")


def _run(options: Namespace) -> Result:
    from orchestra.cli.display import live_progress, print_table
    from orchestra.commands.export import export

    workload, settings = workload_and_settings(options)
    for key in settings.values:
        raise ConfigError(f"An export keeps the run's settings. Remove {key}.")
    with live_progress():
        made = export(
            options.run_dir, options.out_dir, checkpoint=options.checkpoint, workload=workload
        )
    lines = [
        ("Export", made.path),
        ("Step", "unknown" if made.step is None else f"{made.step:,}"),
        ("Parameters", f"{made.parameters:,}"),
        ("Files", ", ".join(made.files)),
    ]
    return Result(asdict(made), lambda: print_table(lines))


COMMAND = Command("write a run's weights, config and model card", _add_arguments, _run)
