"""Finding out, before anything is sent, what cannot be sent to another process."""

import inspect
from collections.abc import Iterator
from contextlib import suppress

import cloudpickle

from orchestra.errors import ConfigError


def require_picklable(thing: object) -> None:
    if (error := _failure(thing)) is None:
        return
    kind = type(thing)
    culprit = next((name for name, part in _parts(thing) if _failure(part)), kind.__name__)
    place = ""
    with suppress(OSError, TypeError):
        place = f" ({inspect.getsourcefile(kind)}, line {inspect.getsourcelines(kind)[1]})"
    raise ConfigError(
        f"{culprit}{place} cannot be sent to the workers: {error}. Open files, locks and "
        "connections must be made inside the method that uses them."
    )


def _parts(thing: object) -> Iterator[tuple[str, object]]:
    name = type(thing).__name__
    yield from ((f"{name}.{attribute}", value) for attribute, value in vars(thing).items())
    for attribute, value in vars(type(thing)).items():
        if inspect.isfunction(value):
            outer = inspect.getclosurevars(value)
            for variable, used in {**outer.nonlocals, **outer.globals}.items():
                yield f"'{variable}', which {name}.{attribute} uses", used
        elif not attribute.startswith("_"):
            yield f"{name}.{attribute}", value


def _failure(thing: object) -> Exception | None:
    try:
        cloudpickle.dumps(thing)
    except Exception as error:  # A __reduce__ may raise anything.
        return error
    return None
