"""`orchestra WORKLOAD COMMAND`: each module in a built-in workload's `commands` package.

Such a module has `HELP`, `add_arguments(parser)`, and `run(options)`, which gives the fields to
print. It is found by its file's name, and imported only when its workload is named.
With `MODEL_JOB = True` it also takes `key=value` settings. They come as `options.workload` and
`options.settings`, for an `orchestra.ModelJob`, whose progress is then drawn.
"""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

from orchestra.cli.command import Command, Result, workload_and_settings
from orchestra.errors import ConfigError

_WORKLOADS = Path(__file__).parent.parent / "workloads"


def workloads_with_commands() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for file in sorted(_WORKLOADS.glob("*/commands/[!_.]*.py")):
        found.setdefault(file.parent.parent.name, []).append(file.stem)
    return found


def commands_of(workload: str) -> dict[str, Command]:
    commands = {}
    for name in workloads_with_commands()[workload]:
        module = import_module(f"orchestra.workloads.{workload}.commands.{name}")
        commands[name] = Command(
            module.HELP, partial(_add_arguments, module), partial(_run, module)
        )
    return commands


def _add_arguments(module: ModuleType, parser: ArgumentParser) -> None:
    module.add_arguments(parser)
    if getattr(module, "MODEL_JOB", False):
        meaning = "such as cluster.workers=4; workload=module:Class for a subclass of your own"
        parser.add_argument("settings", metavar="key=value", nargs="*", default=[], help=meaning)


def _run(module: ModuleType, options: Namespace) -> Result:
    from orchestra.cli.display import live_progress, print_table

    with live_progress() as progress, ExitStack() as stack:
        if getattr(module, "MODEL_JOB", False):
            from orchestra.inference.job import shown_progress

            for word in (word for word in options.settings if "=" not in word):
                raise ConfigError(f"'{word}' is one argument too many; --help lists them.")
            options.workload, options.settings = workload_and_settings(options)
            stack.callback(shown_progress.reset, shown_progress.set(progress))
        fields = module.run(options)
    lines: list[tuple[str, object]] = []
    for name, value in fields.items():
        label = name.replace("_", " ").capitalize()
        if isinstance(value, dict):
            lines += [(label, f"{count:,}: {what}") for what, count in value.items()]
        else:
            lines.append((label, f"{value:,}" if isinstance(value, int) else value))
    return Result(fields, partial(print_table, lines))
