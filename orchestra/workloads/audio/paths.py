"""The paths that a list of recordings names, on a disk or in a bucket."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from orchestra import InputError, InputFile, find_files

# Joining a base and a URI leaves the URI at the end.
_URI = re.compile(r"(?:.*/)?(s3|gs)://(.*)", re.DOTALL)


def in_bucket(path: str) -> bool:
    return bool(_URI.fullmatch(path))


def absolute(path: str) -> str:
    if match := _URI.fullmatch(path):
        return f"{match[1]}://{os.path.normpath(match[2])}"
    return os.path.abspath(path)


def is_folder(path: str, found: Sequence[InputFile]) -> bool:
    return found[0].uri.startswith(f"{absolute(path)}/") if in_bucket(path) else os.path.isdir(path)


class Finder:
    """In a bucket it lists each folder once, rather than ask for each file."""

    def __init__(self) -> None:
        self._folders: set[str] = set()
        self._objects: dict[str, InputFile] = {}

    def file_at(self, path: str) -> InputFile | None:
        if not in_bucket(path):
            return InputFile(path, path, os.stat(path).st_size) if os.path.isfile(path) else None
        if path not in self._objects and (folder := os.path.dirname(path)) not in self._folders:
            self._folders.add(folder)
            with suppress(InputError):
                self._objects.update((file.uri, file) for file in find_files(folder))
        return self._objects.get(path)
