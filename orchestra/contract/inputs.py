"""Turning a path setting into a sorted list of files."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestra.config.merge import SAMPLE_PREFIX
from orchestra.config.recipes import PACKAGE
from orchestra.errors import InputError
from orchestra.storage import Location


@dataclass(frozen=True)
class InputFile:
    """One input file. Make these with `find_files`."""

    uri: str
    """Where it is."""
    name: str
    """Its path below the directory or glob that found it; the same wherever the input lies."""
    size: int

    def local(self) -> str:
        """A path that this node can open."""
        return str(Location(self.uri).local())

    def __str__(self) -> str:
        return self.uri


def find_files(path: Any, suffixes: Sequence[str] = (), key: str = "data.path") -> list[InputFile]:
    """The files that a file, directory or glob names, or a list of them; never none.

    A directory or glob gives the files that end in one of `suffixes`, in any letter case, and no
    hidden ones. A file named outright is taken whatever it is called. `key` is for messages.
    """
    if not path:
        raise InputError(f"There is no input. Set {key}=FILE, or a directory or a glob.")
    found: dict[str, InputFile] = {}
    for entry in [path] if isinstance(path, str | os.PathLike) else path:
        for file in _expand(os.fspath(entry), tuple(map(str.lower, suffixes)), key):
            found.setdefault(file.uri, file)
    return list(found.values())


def _expand(entry: str, suffixes: tuple[str, ...], key: str) -> list[InputFile]:
    if entry.startswith(SAMPLE_PREFIX):
        entry = str(PACKAGE / "samples" / entry.removeprefix(SAMPLE_PREFIX))
    root = Location.of(entry).uri
    if os.path.isfile(root):
        return [_describe(root, os.path.dirname(root))]
    if os.path.isdir(root):
        matches = [root]
    elif os.path.exists(root):
        raise InputError(f"{root} is not a regular file. Save it to one, and give that as {key}.")
    else:
        pattern = root
        while not os.path.isdir(root):
            root = os.path.dirname(root)
        matches = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
        matches = [os.path.join(root, match) for match in matches]
        if not matches:
            problem = (
                "matches nothing"
                if glob.has_magic(pattern.removeprefix(root))
                else "does not exist"
            )
            raise InputError(f"{entry} {problem}. Correct {key}.")
    paths = sorted({file for match in matches for file in _walk(match, (), key)})
    wanted = [path for path in paths if not suffixes or path.lower().endswith(suffixes)]
    if not wanted:
        kinds = f" ending in {', '.join(suffixes)}" if suffixes else ""
        raise InputError(f"{entry} holds no file{kinds}. Correct {key}, or name a file outright.")
    return [_describe(path, root) for path in wanted]


def _walk(path: str, parents: tuple[str, ...], key: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in parents:  # Links may form a loop.
        try:
            names = os.listdir(path)
        except OSError as error:
            raise InputError(
                f"Cannot list {path}: {error.strerror}. Repair it, or correct {key}."
            ) from None
        for name in names:
            if not name.startswith("."):
                yield from _walk(os.path.join(path, name), (*parents, real), key)


def _describe(path: str, root: str) -> InputFile:
    # A dangling link is for the source to refuse or to count, when it opens the file.
    size = os.path.getsize(path) if os.path.exists(path) else 0
    return InputFile(path, os.path.relpath(path, root), size)
