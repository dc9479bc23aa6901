"""What every verb's module provides, and the arguments that several share."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestra.config.recipes import Layer
    from orchestra.contract.workload import Workload
    from orchestra.runs.settings import Request

STOPPED_STATUS = 4
INPUT_HELP = "a file, directory, quoted glob or URI, or a list such as [a,b]"


@dataclass(frozen=True)
class Result:
    fields: dict[str, Any]
    """What --json prints."""
    show: Callable[[], None] | None = None
    status: int = 0


@dataclass(frozen=True)
class Command:
    help: str
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], Result]


def add_recipe(parser: ArgumentParser, required: bool = False) -> None:
    parser.add_argument(
        "recipe", metavar="RECIPE", nargs=None if required else "?", help="a name or a YAML file"
    )
    parser.add_argument("settings", metavar="key=value", nargs="*", default=[], help="settings")


def configured(options: Namespace, instead_of_demo: str | None = None) -> Workload:
    """The recipe's workload, with its settings."""
    return requested(options, instead_of_demo).configured()


def requested(options: Namespace, instead_of_demo: str | None = None) -> Request:
    """With no recipe, the first setting has its place."""
    from orchestra.config.merge import command_line_layer
    from orchestra.contract.registry import import_workload
    from orchestra.runs.settings import Request

    recipe, settings = options.recipe, options.settings
    if recipe and "=" in recipe and not os.path.isfile(recipe):
        recipe, settings = None, [recipe, *settings]
    layer = command_line_layer(settings)
    if not recipe and (workload := layer.values.get("workload", instead_of_demo)):
        recipe = import_workload(workload)
    return Request(recipe or "demo", layer)


def add_run_arguments(parser: ArgumentParser, **positionals: str) -> None:
    """RUN_DIR, then `positionals` with their help, then settings; and --checkpoint."""
    parser.add_argument(
        "run_dir", metavar="RUN_DIR", help="a run, an export, a release or hf://OWNER/NAME"
    )
    for name, meaning in positionals.items():
        parser.add_argument(name, metavar=name.upper(), help=meaning)
    parser.add_argument(
        "settings",
        metavar="key=value",
        nargs="*",
        default=[],
        help="settings; workload=package.module:Class for a workload of your own",
    )
    parser.add_argument(
        "--checkpoint", metavar="last|best|N", help="which weights (last; of a fine-tuning, best)"
    )


def workload_and_settings(options: Namespace) -> tuple[str | None, Layer]:
    """What `workload=` names, if anything, and the other settings."""
    from orchestra.config.merge import command_line_layer

    layer = command_line_layer(options.settings)
    others = {key: value for key, value in layer.values.items() if key != "workload"}
    return layer.values.get("workload"), replace(layer, values=others)


def workload_and_layers(options: Namespace) -> tuple[str | None, list[Layer]]:
    """As `workload_and_settings`, with INPUT as the first layer."""
    from orchestra.config.merge import command_line_layer

    workload, layer = workload_and_settings(options)
    return workload, [command_line_layer([f"data.path={options.input}"]), layer]


def printable(text: str) -> str:
    """Text from a file must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
