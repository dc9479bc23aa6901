"""Finding and reading recipes: the shipped ones by name, a user's by path."""

import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from orchestra.errors import ConfigError

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the recipes inside the package, a checkout beside it.
RECIPES = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
MAX_BYTES = 16 << 20
MAX_DEPTH = 32


@dataclass(frozen=True)
class Layer:
    """Settings from one place. Later layers win."""

    values: dict[str, Any]
    origin: str = ""
    interpolate: bool = False
    """Whether `${other.key}` refers to another setting; otherwise it is plain text."""
    typed: bool = True
    """False on a command line, where every value is still text."""

    def sets(self, group: str, name: str) -> bool:
        return f"{group}.{name}" in self.values or name in (self.values.get(group) or ())


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def recipe_file(recipe: str, beside: Path = Path()) -> Path:
    names = recipe_names()
    if recipe in names:
        return RECIPES / f"{recipe}.yaml"
    path = beside / os.path.expanduser(recipe)
    if os.path.isfile(path):
        return path
    near = difflib.get_close_matches(recipe, names, n=1)
    raise ConfigError(
        f"There is no recipe or YAML file '{recipe}'. "
        + (f"Did you mean '{near[0]}'?" if near else f"The recipes are: {', '.join(names)}.")
    )


def recipe_layers(recipe: str) -> list[Layer]:
    """The recipe's settings, after those of each recipe that it extends."""
    layers: list[Layer] = []
    seen: list[Path] = []
    path = recipe_file(recipe)
    while path.resolve() not in seen:
        seen.append(path.resolve())
        values = read_yaml(path)
        parent = values.pop("extends", None)
        layers.insert(0, Layer(values, str(path), interpolate=True))
        if parent is None:
            return layers
        path = recipe_file(str(parent), path.parent)
    raise ConfigError(f"{path} extends itself. Remove one 'extends:' from the chain.")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{path} is too large to be a recipe. Give data as data.path=FILE.")
        values = parse_yaml(content)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}. Correct the YAML there.") from None
    except yaml.YAMLError:
        raise ConfigError(
            f"{path} is not YAML text. Save a recipe as UTF-8; give data as data.path=FILE."
        ) from None
    if not isinstance(values, dict):
        raise ConfigError(
            f"{path} holds no 'key: value' settings. "
            "`orchestra recipes demo` prints a recipe to start from; give data as data.path=FILE."
        )
    return values


def parse_yaml(content: str | bytes) -> Any:
    return yaml.load(content, _Loader)


class _Loader(yaml.SafeLoader):
    """YAML 1.2 scalars, so that `no`, `12:00:00` and `007` stay text; no repeated key."""

    depth = 0
    nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark  # type: ignore[no-untyped-call]
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem="nested too deeply", problem_mark=mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if self.depth == 0:
            self._count(node, 0, mark)
        return node

    def _count(self, node: Any, depth: int, mark: Any) -> None:
        """Aliases can make a short file stand for an enormous, or endless, value."""
        self.nodes += 1
        if self.nodes > 1_000_000 or depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem="its aliases expand too far", problem_mark=mark)
        if isinstance(node, yaml.CollectionNode):
            for item in node.value:
                for child in item if isinstance(item, tuple) else (item,):
                    self._count(child, depth + 1, mark)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"'{key.value}' appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
