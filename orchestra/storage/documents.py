"""Stored JSON, held to the types of the dataclass or TypedDict that describes it.

Such a file may be damaged, edited by hand, or someone else's. Unknown keys are never a fault,
and a field with a default may be missing, so a document can gain fields.
"""

import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, is_dataclass
from dataclasses import fields as dataclass_fields
from functools import cache
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    NotRequired,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from orchestra.errors import ConfigError, StorageError
from orchestra.storage.location import RESTORE, Location

T = TypeVar("T")
_Reader = Callable[[Any], Any]


@dataclass(frozen=True)
class Rule:
    """A further demand on a value, as in `Annotated[int, Rule(...)]`."""

    wanted: str
    holds: Callable[[Any], object]

    def __call__(self, value: T) -> T:
        if not self.holds(value):
            raise MisfitError(f"is {reprlib.repr(value)}, but must be {self.wanted}")
        return value


class MisfitError(ValueError):
    def __init__(self, problem: str, *place: object) -> None:
        super().__init__(problem)
        self.place = place

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.place)) or 'its content'} {self.args[0]}"


LONGEST_S = 2**35
"""A thousand years, which dates and durations can still show."""
Seconds = Annotated[float, Rule("a time in seconds", lambda value: abs(value) < LONGEST_S)]
Positive = Annotated[int, Rule("at least 1", bool)]
Name = Annotated[str, Rule("a name, and not a path", re.compile(r"[\w-]{0,200}").fullmatch)]

_PLAIN: dict[object, _Reader] = {
    Any: lambda value: value,
    str: Rule("text", lambda value: type(value) is str),
    bool: Rule("true or false", lambda value: type(value) is bool),
    int: Rule("a count", lambda value: type(value) is int and 0 <= value < 2**63),
    float: Rule("a number", lambda v: type(v) is float or (type(v) is int and abs(v) < 2**63)),
    list: Rule("a list", lambda value: type(value) is list),
    dict: Rule("an object", lambda value: type(value) is dict),
}


@contextmanager
def document(location: Location, newest: int | None, remedy: str = RESTORE) -> Iterator[Any]:
    """The file's JSON, of a format up to `newest`. A misfit inside the block is the file's."""
    stored = location.read_json(remedy)
    if newest is not None:
        require_format(stored, newest, location, remedy)
    try:
        yield stored
    except MisfitError as misfit:
        raise StorageError(f"{location} is damaged: {misfit}. {remedy}") from None


def require_format(stored: Any, newest: int, where: Location, remedy: str = RESTORE) -> None:
    """Refuse a stored description whose format this release does not know."""
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise StorageError(f"{where} is damaged: it has no format version. {remedy}")
    if version > newest:
        raise ConfigError(
            f"{where} has format {version}, and this Orchestra reads up to {newest}. Upgrade it."
        )


def conform(kind: type[T], value: Any, **given: Any) -> T:
    """`value` as a `kind`, or a `MisfitError`. `given` are fields that do not come from it."""
    made: T = _fields_reader(cast(Any, kind), frozenset(given))(value, **given)
    return made


@cache
def _reader(kind: Any) -> _Reader:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in _PLAIN:
        return _PLAIN[kind]
    if is_dataclass(kind) or is_typeddict(kind):
        return _fields_reader(kind)
    inner = _reader(arguments[-1 if origin in (dict, Mapping) else 0])
    if origin is NotRequired:
        return inner
    if origin is Annotated:
        return lambda value: arguments[1](inner(value))
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        return lambda value: None if value is None else inner(value)
    if origin in (list, tuple):
        return lambda value: origin(_at(*item, inner) for item in enumerate(_PLAIN[list](value)))
    assert origin in (dict, Mapping), kind
    return lambda value: {key: _at(key, item, inner) for key, item in _PLAIN[dict](value).items()}


@cache
def _fields_reader(kind: Any, skipped: frozenset[str] = frozenset()) -> Callable[..., Any]:
    hints = get_type_hints(kind, include_extras=True)
    readers = {name: _reader(hint) for name, hint in hints.items() if name not in skipped}
    optional, keeps_unknown = _optional_fields(kind), is_typeddict(kind)

    def read(value: Any, **fields: Any) -> Any:
        _PLAIN[dict](value)
        for name, reader in readers.items():
            if name in value:
                fields[name] = _at(name, value[name], reader)
            elif name not in optional:
                raise MisfitError("is missing", name)
        return value | fields if keeps_unknown else kind(**fields)

    return read


def _optional_fields(kind: Any) -> set[str]:
    """A dataclass lists in `__required_keys__` the fields with defaults that every file has."""
    if is_typeddict(kind):
        return set(kind.__optional_keys__)
    fields = dataclass_fields(kind)
    named = {f.name for f in fields if f.default is not MISSING or f.default_factory is not MISSING}
    return named.difference(getattr(kind, "__required_keys__", ()))


def _at(key: object, value: Any, reader: _Reader) -> Any:
    try:
        return reader(value)
    except MisfitError as misfit:
        misfit.place = key, *misfit.place
        raise
