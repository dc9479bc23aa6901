"""The state of a user's object: its attributes, its code, and every variable that the code reads.

It is kept as a hash for each named part, so that a difference can be named.
"""

import importlib.util
import types
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from orchestra.blocks import usage
from orchestra.blocks.values import Code, Hashed, attributes, compiled, hashed, name_of_code

_ABSENT = object()


class Use(NamedTuple):
    """A variable from outside a function, which the function reads."""

    function: Any
    name: str
    value: Any
    line: int | None


class _Drift(NamedTuple):
    holder: Callable[[], object]
    before: Hashed | None
    after: Hashed | None


_drifts: dict[tuple[int, str], _Drift] = {}
"""By holder and name, what variables were before the user's code changed them in our calls."""


class State:
    """Give it variables and members of `root`; it follows them through the user's own code."""

    def __init__(self, root: object, arrays: bool = True, weights: bool = True) -> None:
        self.parts: dict[str, str] = {}
        self.unknown: list[str] = []
        """The parts that do not tell their state."""
        self.functions: list[types.FunctionType] = []
        self.uses: list[Use] = []
        self.authorship = usage.Authorship(type(root))
        self._root, self._arrays, self._weights = root, arrays, weights
        self._variables: dict[tuple[int, str], tuple[object, Hashed | None, str]] = {}
        self._labels = {id(base): base.__qualname__ for base in type(root).__mro__}
        self._taken = Counter[str]()
        self._modules: set[str] = set()
        self._waiting: deque[tuple[Code, str]] = deque()
        self._attributes = set(attributes(root))

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr(sorted(self.parts.items())).encode())[:20]

    def variables(self) -> list[tuple[object, str, object]]:
        """Each one's holder, name and value."""
        found = [(h, name, _value(h, name)) for (_, name), (h, _, _) in self._variables.items()]
        return [one for one in found if one[2] is not _ABSENT]

    def add_members(self, names: Collection[str]) -> None:
        """The root's attributes of those names, and its classes' where they are the user's."""
        kind = type(self._root)
        classes = [base for base in kind.__mro__ if self.authorship.is_users(base)]
        for holder in (*classes, self._root):
            self._add_variables(holder, names)
        self._follow()

    def add_attributes(self, names: Collection[str]) -> None:
        self._add_variables(self._root, names)
        self._follow()

    def add_value(self, label: str, value: object) -> None:
        self._enter(self._unique(label), self._hash(value))
        self._follow()

    @contextmanager
    def own_changes_ignored(self) -> Iterator[None]:
        """What the code does to its variables meanwhile, such as noting losses, is no change."""
        try:
            yield
        finally:
            added = attributes(self._root).keys() - self._attributes
            known = [(name, h, was) for (_, name), (h, was, _) in self._variables.items()]
            for name, holder, before in [*known, *((name, self._root, None) for name in added)]:
                key, after = (id(holder), name), self._read(holder, name)
                if after == before:
                    _drifts.pop(key, None)
                else:
                    _drifts[key] = _Drift(_reference(holder, key), before, after)

    def _add_variables(self, holder: object, names: Collection[str] | None = None) -> None:
        owner = holder if isinstance(holder, Code) else type(holder)
        for name in sorted(attributes(holder)):
            if names is None or name in names:
                self._add_variable(f"{name_of_code(owner)}.{name}", holder, name)

    def _add_variable(self, label: str, holder: object, name: str) -> str:
        """Gives its label, which is empty if there is no such variable."""
        if (key := (id(holder), name)) not in self._variables:
            found = self._as_given(holder, name)
            self._variables[key] = holder, found, (label := self._unique(label) if found else "")
            if found:
                self._enter(label, found)
        return self._variables[key][2]

    def _as_given(self, holder: object, name: str) -> Hashed | None:
        found, drift = self._read(holder, name), _drifts.get((id(holder), name))
        return (
            drift.before if drift and drift.holder() is holder and drift.after == found else found
        )

    def _read(self, holder: object, name: str) -> Hashed | None:
        return None if (value := _value(holder, name)) is _ABSENT else self._hash(value)

    def _hash(self, value: object) -> Hashed:
        return hashed(value, self.authorship, self._root, self._arrays)

    def _enter(self, label: str, found: Hashed, *more: object) -> None:
        for item in found.code:
            if id(item) not in self._labels:
                name = name_of_code(item)
                self._labels[id(item)] = self._unique(f"the source of {name}")
                self._waiting.append((item, self._labels[id(item)]))
        named = [self._labels[id(item)] for item in found.code]
        whole = found.digest, found.weights * self._weights, named, more
        self.parts[label] = xxhash.xxh3_64_hexdigest(repr(whole).encode())
        if found.unknown:
            self.unknown.append(f"{label} (a {found.unknown})")

    def _unique(self, label: str) -> str:
        self._taken[label] += 1
        return label if self._taken[label] == 1 else f"{label} #{self._taken[label]}"

    def _follow(self) -> None:
        while self._waiting:  # A loop, since a chain of calls may be longer than the stack allows.
            item, label = self._waiting.popleft()
            if isinstance(item, types.FunctionType):
                self._add_function(item, label)
            else:
                self._enter(label, self._hash(getattr(item, "__bases__", ())))
                self._add_variables(item)

    def _add_function(self, function: types.FunctionType, label: str) -> None:
        self.functions.append(function)
        read = {}
        for holder, name, line in usage.variables(function):
            value = _value(holder, name)
            if isinstance(value, types.ModuleType):
                read[name] = self._add_module(value, function, set())
            else:
                read[name] = [self._add_variable(name, holder, name)]
                self.uses += [] if value is _ABSENT else [Use(function, name, value, line)]
        code = compiled(function.__code__, function.__doc__)
        self._enter(label, self._hash((code, function.__defaults__, function.__kwdefaults__)), read)
        self._add_files(list(usage.imports(function)))

    def _add_module(
        self, module: types.ModuleType, function: types.FunctionType, entered: set[str]
    ) -> list[str]:
        """Of a module of the user's, only what the function names."""
        labels, members = [module.__name__], vars(module)
        if module.__name__ in entered or not self.authorship.is_users(module):
            return labels
        entered.add(module.__name__)
        named = attributes(module) if usage.looks_up_by_text(function) else usage.names(function)
        for name in sorted(members.keys() & named):
            if isinstance(members[name], types.ModuleType):
                labels += self._add_module(members[name], function, entered)
            else:
                labels.append(self._add_variable(f"{module.__name__}.{name}", members, name))
        return labels

    def _add_files(self, modules: list[str]) -> None:
        """What is imported inside a function is read, since importing it here may fail."""
        for module in modules:
            if module not in self._modules and (file := self._file_of(module)):
                self._modules.add(module)
                with suppress(OSError, SyntaxError, ValueError):
                    code = compile(file.read_bytes(), file, "exec", dont_inherit=True)
                    self._enter(f"the source of {module}", self._hash(code))
                    package = module if file.stem == "__init__" else module.rpartition(".")[0]
                    modules += [package, *usage.imports_in(code, package)]

    def _file_of(self, module: str) -> Path | None:
        top, *rest = module.split(".")
        with suppress(ImportError, ValueError, OSError):
            spec = importlib.util.find_spec(top)
            places = spec and [*(spec.submodule_search_locations or [spec.origin or ""])]
            if places and self.authorship.owns(top, str(places[0])):
                path = Path(places[0], *rest)
                files = path / "__init__.py", path.with_suffix(".py")
                return next(filter(Path.is_file, files), None)
        return None


def _value(holder: object, name: str) -> Any:
    if isinstance(holder, types.CellType):
        with suppress(ValueError):  # Not yet assigned.
            return holder.cell_contents
        return _ABSENT
    return (holder if type(holder) is dict else attributes(holder)).get(name, _ABSENT)


def _reference(holder: object, key: tuple[int, str]) -> Callable[[], object]:
    try:
        return weakref.ref(holder, lambda _: _drifts.pop(key, None))
    except TypeError:  # Globals and cells.
        return lambda: holder
