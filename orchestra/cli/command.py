"""What every verb's module provides, and the arguments that several share."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestra.config.recipes import Layer
    from orchestra.contract.workload import Workload

STOPPED_STATUS = 4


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


def recipe_and_settings(options: Namespace) -> tuple[str | None, list[str]]:
    """With no recipe, the first setting has taken its place."""
    recipe = options.recipe
    if recipe and "=" in recipe and not recipe.lower().endswith((".yaml", ".yml")):
        return None, [recipe, *options.settings]
    return recipe, options.settings


def configured(options: Namespace) -> Workload:
    from orchestra.config.merge import command_line_layer
    from orchestra.contract.registry import import_workload
    from orchestra.driver.job.settings import configure

    recipe, settings = recipe_and_settings(options)
    layer = command_line_layer(settings)
    if recipe is None and "workload" in layer.values:
        return configure(import_workload(layer.values["workload"]), layer)
    return configure(recipe or "demo", layer)


def add_run_arguments(parser: ArgumentParser, **positionals: str) -> None:
    """RUN_DIR, then `positionals` with their help, then settings; and --checkpoint."""
    parser.add_argument("run_dir", metavar="RUN_DIR")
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
        "--checkpoint", default="last", metavar="last|best|N", help="which weights (last)"
    )


def workload_and_settings(options: Namespace) -> tuple[str | None, Layer]:
    """What `workload=` names, if anything, and the other settings."""
    from orchestra.config.merge import command_line_layer

    layer = command_line_layer(options.settings)
    others = {key: value for key, value in layer.values.items() if key != "workload"}
    return layer.values.get("workload"), replace(layer, values=others)
