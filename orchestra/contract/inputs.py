"""Input files, and turning a path setting into a sorted list of them."""

import glob
import io
import os
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from orchestra.config.recipes import PACKAGE
from orchestra.config.values import SAMPLE_PREFIX
from orchestra.contract.remote_inputs import fetched_path, matching_objects
from orchestra.contract.text import MAX_LINE_BYTES, read_chunks, read_lines
from orchestra.errors import InputError
from orchestra.storage import Location
from orchestra.storage.stream import ObjectStream

_PACKED = re.compile(r"(?<=.)\.(b?gz|bz2|xz)$")


@dataclass(frozen=True)
class InputFile:
    """One input file. Make these with `find_files`."""

    uri: str
    """Where it is."""
    name: str
    """Its path below the directory or glob that found it; the same wherever the input lies."""
    size: int
    _listed_ns: int = field(default=0, repr=False)

    def open(self) -> io.BufferedReader:
        """Its bytes. From a bucket, only what is read is fetched."""
        if (location := Location(self.uri)).is_remote:
            return io.BufferedReader(ObjectStream(location, self.size))
        return open(self.uri, "rb")

    def lines(self, *, max_bytes: int = MAX_LINE_BYTES) -> Generator[str, None, None]:
        """Its lines without their endings, from UTF-8, UTF-16, UTF-32 or Windows-1252.

        gzip, bzip2, xz and Zstandard are unpacked. A longer line, another encoding or a damaged
        file raises `InputError`.
        """
        return read_lines(self.uri, self.chunks(), max_bytes)

    def chunks(self) -> Generator[bytes, None, None]:
        """The text of `lines` as bytes, endings and all, for lines that may be of any length.

        A chunk is a few MiB at most, and ends with a line unless that is longer than 1 MiB.
        UTF-16 and UTF-32 become UTF-8; other text is as it was saved.
        """
        return read_chunks(self.uri, self.open)

    def local(self) -> str:
        """A path to open now. From a bucket, the whole file is fetched into the node's cache."""
        if (location := Location(self.uri)).is_remote:
            return fetched_path(location, self.size, self._tag)
        return self.uri

    def stamp(self) -> str:
        """A text that changes when the file does."""
        if Location(self.uri).is_remote:
            return f"{self.size} {self._listed_ns}"
        stat = os.stat(self.uri)
        return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"

    def __str__(self) -> str:
        return self.uri

    @cached_property
    def _tag(self) -> str:
        """Asked for once, as each asking is a request."""
        return Location(self.uri).tag()


def find_files(
    path: Any, suffixes: Sequence[str] = (), *, key: str = "data.path"
) -> list[InputFile]:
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
    location = Location.of(entry)
    files = (_in_bucket if location.is_remote else _on_disk)(location, entry, key)
    if [file.uri for file in files] == [location.uri]:
        return files
    wanted = [file for file in files if not suffixes or file.uri.lower().endswith(suffixes)]
    if not wanted:
        plain = dict.fromkeys(_PACKED.sub("", suffix) for suffix in suffixes)
        kinds = f" ending in {', '.join(plain)}" if suffixes else ""
        kinds += ", compressed or not" if len(plain) < len(suffixes) else ""
        raise InputError(f"{entry} holds no file{kinds}. Correct {key}, or name a file outright.")
    return sorted(wanted, key=lambda file: file.uri)


def _in_bucket(location: Location, entry: str, key: str) -> list[InputFile]:
    root, found = matching_objects(location)
    if not found:
        raise _nothing_at(entry, location.uri, key)
    return [InputFile(o.uri, o.uri.removeprefix(f"{root}/"), o.size, o.modified_ns) for o in found]


def _on_disk(location: Location, entry: str, key: str) -> list[InputFile]:
    root = location.uri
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
            raise _nothing_at(entry, pattern.removeprefix(root), key)
    paths = {file for match in matches for file in _walk(match, (), key)}
    return [_describe(path, root) for path in paths]


def _nothing_at(entry: str, pattern: str, key: str) -> InputError:
    problem = "matches nothing" if glob.has_magic(pattern) else "does not exist"
    return InputError(f"{entry} {problem}. Correct {key}.")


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
