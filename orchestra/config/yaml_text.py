"""Reading and writing YAML: plain values only, within limits."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from orchestra.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000
MAX_DEPTH = 32
MAX_ALIASED_CHARACTERS = 100_000
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,99})",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}
# PyYAML's own words for these slips do not name them, and often point at another line.
_SLIPS = {
    r"[^#'\"]*\t": "it has a tab. Use spaces",
    r"[^#'\"]*\xa0": "it has a no-break space, as text from a web page may. Retype the spaces",
    r" *[\w.]+ *=": "it has '=' after the key. Write 'key: value'",
    r" *[\w.]+:[^\s/]": "it has no space after the colon. Write 'key: value'",
    r"(?![-#%\s]|\.\.\.)[^:]+$": "it is not 'key: value'. Put # before a title or a remark, "
    "and give data as data.path=FILE",
}


class Written:
    """A number that keeps its spelling, so that a name such as `1.10` does not become `1.1`."""

    text: str


class _Int(Written, int):
    pass


class _Float(Written, float):
    pass


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(
                f"{path} is over {MAX_BYTES >> 20} MiB, too large to be a recipe. "
                "Give data as data.path=FILE, and many files as a directory or a glob."
            )
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Correct that.") from None
    except UnicodeDecodeError:
        raise ConfigError(
            f"{path} is not UTF-8 text. Save a recipe as UTF-8; give data as data.path=FILE."
        ) from None


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        values = parse_yaml(text)
    except _Refusal as error:
        raise ConfigError(f"{path}, line {_line(error)}: {error.problem}.") from None
    except yaml.MarkedYAMLError as error:
        problem = f"line {_line(error)}: {error.problem}. Correct the YAML there"
        raise ConfigError(f"{path}, {_slip(text, _line(error)) or problem}.") from None
    except yaml.reader.ReaderError as error:
        line = len(text[: error.position + 1].splitlines())
        raise ConfigError(
            f"{path}, line {line}: it has the control character {chr(error.character)!r}. "
            "Remove it; give data as data.path=FILE."
        ) from None
    if isinstance(values, dict):
        return values
    if slip := _slip(text, 1):
        raise ConfigError(f"{path}, {slip}.")
    raise ConfigError(
        f"{path} holds no 'key: value' settings. "
        "`orchestra recipes demo` prints a recipe to start from; give data as data.path=FILE."
    )


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _line(error: yaml.MarkedYAMLError) -> int:
    return error.problem_mark.line + 1 if error.problem_mark else 1


def _slip(text: str, near: int) -> str | None:
    """A common mistake on that line, or on the nearest one on each side that says anything."""
    lines = [
        (number, line)
        for number, line in enumerate(text.splitlines()[: near + 100], 1)
        if line.strip(" ") and not line.lstrip(" ").startswith("#")
    ]
    before = [one for one in lines if one[0] < near]
    for number, line in lines[max(0, len(before) - 1) : len(before) + 1]:
        for pattern, slip in _SLIPS.items():
            if re.match(pattern, line):
                return f"line {number}: {slip}"
    return None


class _Refusal(yaml.MarkedYAMLError):
    """Valid YAML that a recipe may not hold."""

    def __init__(self, problem: str, where: Any) -> None:
        super().__init__(problem=problem, problem_mark=where.start_mark)


class _Loader(yaml.SafeLoader):
    """YAML 1.2 scalars, so that `no`, `12:00:00` and `007` stay text; no tag, no repeated key."""

    depth = 0
    aliased = 0
    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if getattr(event, "tag", None) not in (None, f"{_TAG}str"):
            raise _Refusal("a recipe takes no tags (words that begin with !). Remove it", event)
        self.depth, self.values = self.depth + 1, self.values + 1
        if self.values > MAX_VALUES:
            raise _Refusal(
                f"it has over {MAX_VALUES:,} values. Give many files as a directory or a glob",
                event,
            )
        if self.depth > MAX_DEPTH:
            raise _Refusal(f"it is nested over {MAX_DEPTH} deep. Check the brackets", event)
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            self._count(node, self.depth, event)
        self.depth -= 1
        return node

    def _count(self, node: Any, depth: int, alias: Any) -> None:
        """Aliases can make a short file stand for an enormous, or endless, value."""
        is_scalar = isinstance(node, yaml.ScalarNode)
        self.aliased += 1 + (len(node.value) if is_scalar else 0)
        if self.aliased > MAX_ALIASED_CHARACTERS or depth > MAX_DEPTH or not node.end_mark:
            raise _Refusal(
                f"its aliases expand too far: past {MAX_ALIASED_CHARACTERS:,} characters or "
                f"{MAX_DEPTH} levels. Write the values out",
                alias,
            )
        for item in () if is_scalar else node.value:
            for child in item if isinstance(item, tuple) else (item,):
                self._count(child, depth + 1, alias)

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _Refusal("a key is a list or a group. Write 'key: value'", key)
            if key.value in seen:
                raise _Refusal(f"{key.value!r:.80} appears twice. Keep one", key)
            seen.add(key.value)
        return node

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):  # As on the escape \UFFFFFFFF.
            raise yaml.MarkedYAMLError(
                problem="a number or an escape is out of range", problem_mark=self.get_mark()
            ) from None

    def construct_number(self, node: Any) -> Written:
        number = (_Int if node.tag == f"{_TAG}int" else _Float)(node.value.replace("_", ""))
        number.text = node.value
        return number


class _Dumper(yaml.SafeDumper):
    """Quotes what either this reader or one of YAML 1.1 would not take for text."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Only between double quotes does every kind of line break survive."""
        return self.represent_scalar(f"{_TAG}str", text, None if text.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
_Loader.yaml_implicit_resolvers = {}
for _name, _pattern in _SCALARS.items():
    for _kind in (_Loader, _Dumper):
        _kind.add_implicit_resolver(_TAG + _name, re.compile(f"({_pattern})$"), None)
for _name in ("int", "float"):
    _Loader.add_constructor(_TAG + _name, _Loader.construct_number)
