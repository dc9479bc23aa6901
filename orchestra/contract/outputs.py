"""Writing a command's result without harm to its input."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from orchestra.contract.inputs import InputFile
from orchestra.errors import InputError
from orchestra.storage import Location

T = TypeVar("T")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_HARMLESS = re.compile(r"\s*([-+=@]|[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)\s*")


@contextmanager
def output_file(
    path: str | os.PathLike[str], inputs: Iterable[InputFile | str | os.PathLike[str]] = ()
) -> Iterator[Path]:
    """A local file to fill, which takes the place of `path` if the block ends without an error.

    `path` may be in object storage. It may not be one of `inputs`, or replace a file below one.
    """
    target = Location.of(path)
    if not target.is_remote:
        if os.path.isdir(target.uri):
            raise InputError(f"{target} is a directory. Name a file for the output.")
        if target.name == "-" or (os.path.exists(target.uri) and not os.path.isfile(target.uri)):
            raise InputError(f"{target} stands for a pipe or a device. Name a file for the output.")
        if os.path.islink(target.uri):  # Or the link would be replaced, and not its file.
            target = Location(os.path.realpath(target.uri))
    if target.exists():
        for one in inputs:
            if _is_within(target, Location.of(one.uri if isinstance(one, InputFile) else one)):
                raise InputError(
                    f"{target} is part of the input, and would be overwritten. "
                    "Give the output another name."
                )
    with target.staged() as staged:
        yield Path(staged)


def _is_within(target: Location, given: Location) -> bool:
    if target.is_remote or given.is_remote:
        return f"{target}/".startswith(f"{given}/")
    real = Path(target.uri).resolve()
    with suppress(OSError):  # By identity, which sees through links and letter case.
        return any(path.samefile(given.uri) for path in (real, *real.parents))
    return False


def escape_formula(cell: T) -> T | str:
    """A cell for a CSV or TSV file. Text that a spreadsheet would run gets a `'` before it."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell):
        return f"'{cell}"
    return cell
