"""Finding and reading recipes: the shipped ones by name, a user's or a run's by path."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestra.config.yaml_text import read_text, read_yaml
from orchestra.errors import ConfigError

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the recipes inside the package, a checkout beside it.
RECIPES = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
RUN_CONFIG = "config.yaml"


@dataclass(frozen=True)
class Layer:
    """Settings from one place. Later layers win."""

    values: dict[str, Any]
    origin: str = ""
    interpolate: bool = False
    """Whether `${other.key}` refers to another setting; otherwise it is plain text."""
    typed: bool = True
    """False on a command line, where every value is still text."""
    foreign: bool = False
    """True for the config of a run that may be someone else's."""

    def sets(self, key: str) -> bool:
        group, _, name = key.partition(".")
        nested = self.values.get(group)
        return key in self.values or (isinstance(nested, Mapping) and name in nested)


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def recipe_file(recipe: str, beside: Path = Path()) -> Path:
    names = recipe_names()
    if recipe in names:
        return RECIPES / f"{recipe}.yaml"
    if "\0" not in recipe and os.path.isfile(path := beside / os.path.expanduser(recipe)):
        return path
    near = difflib.get_close_matches(recipe.lower(), names, n=1)
    raise ConfigError(
        f"There is no recipe or YAML file {recipe!r:.300}. "
        + (f"Did you mean '{near[0]}'?" if near else f"The recipes are: {', '.join(names)}.")
    )


def recipe_layers(recipe: str) -> list[Layer]:
    """The recipe's settings, after those of each recipe that it extends."""
    layers: list[Layer] = []
    seen: set[Path] = set()
    path = recipe_file(recipe)
    while path.resolve() not in seen:
        seen.add(path.resolve())
        values = read_yaml(path)
        if _is_foreign(path):
            return [Layer(values, str(path), foreign=True), *layers]
        for key in map(str, values):
            if key != key.lower() in ("extends", "workload"):
                raise ConfigError(f"{path}: keys are in lower case. Write '{key.lower()}'.")
        parent = values.pop("extends", None)
        layers.insert(0, Layer(values, str(path), interpolate=True))
        if parent is None:
            return layers
        path = recipe_file(str(parent), path.parent)
    raise ConfigError(f"{path} extends itself. Remove one 'extends:' from the chain.")


def made_in(directory: str | Path) -> str:
    """The first line of a run's config. No copy, archive or download makes it true elsewhere."""
    return f"# Written by Orchestra in the directory with inode {os.stat(directory).st_ino}.\n"


def _is_foreign(path: Path) -> bool:
    """Whether this is a run's config, other than one that this user made in this place."""
    if path.name.lower() != RUN_CONFIG or not path.with_name("orchestra.json").exists():
        return False
    is_ours = path.stat().st_uid == os.geteuid()
    return not (is_ours and read_text(path).startswith(made_in(path.parent)))
