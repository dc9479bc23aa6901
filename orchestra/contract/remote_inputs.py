"""Input in a bucket: finding its objects, and fetching one for a reader that needs a path."""

import glob
import shutil
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any, BinaryIO

import xxhash

from orchestra.errors import InputError
from orchestra.storage import Location
from orchestra.storage.cache import Settings, configure, node_cache
from orchestra.storage.client import Listed
from orchestra.storage.stream import PAGE_BYTES, ObjectStream

_HELD_AT_ONCE = 4
_WORTH_KEEPING = 16 << 20

_held: OrderedDict[str, tuple[str, ExitStack]] = OrderedDict()
_lock = threading.Lock()


def matching_objects(location: Location, limit: int | None = None) -> tuple[Location, list[Listed]]:
    """What a name, prefix or glob stands for, and the directory from which those are named.

    With a `limit`, no more objects than that are looked at.
    """
    root, pattern, found = location, [], location.objects(limit)
    if [one.uri for one in found] == [location.uri]:
        return location.parent, found
    if not found and (root := _fixed_part(location)) != location:
        pattern, found = location.uri.removeprefix(f"{root}/").split("/"), root.objects(limit)
    below = {one: one.uri.removeprefix(f"{root}/").split("/") for one in found}
    return root, [one for one in found if _matches(pattern, below[one])]


def _fixed_part(location: Location) -> Location:
    """The directory before a glob's first wildcard."""
    parts = location.uri.split("/")
    return Location("/".join([*parts[:3], *takewhile(lambda p: not glob.has_magic(p), parts[3:])]))


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """As on a disk: a matching directory gives all below it, and hidden names must be spelt."""
    if not pattern:
        return not any(part.startswith(".") for part in parts)
    if not parts:
        return False
    visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or (visible and _matches(pattern, parts[1:]))
    return visible and fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])


def fetched_path(location: Location, size: int, tag: str) -> str:
    """A copy in the node's cache. The latest few stay there until `release_fetched`."""

    def fetch(file: BinaryIO) -> None:
        if location.size() == size:
            shutil.copyfileobj(ObjectStream(location, size), file, PAGE_BYTES)
        if file.tell() != size or location.tag() != tag:
            raise InputError(f"{location} changed while it was being read. Run again.")

    # Readers may go by a file's ending.
    key = xxhash.xxh3_128_hexdigest(f"{location} {size} {tag}".encode(errors="surrogatepass"))
    key += f"-{location.name[-40:]}"
    with _lock:
        if key not in _held:
            while len(_held) >= _HELD_AT_ONCE:
                _held.popitem(last=False)[1][1].close()
            entry = node_cache().holding(key, size, fetch, keep=size >= _WORTH_KEEPING)
            stack = ExitStack()
            _held[key] = str(stack.enter_context(entry)), stack
        _held.move_to_end(key)
        return _held[key][0]


def release_fetched() -> None:
    with _lock:
        while _held:
            _held.popitem()[1][1].close()


def with_cache(settings: Settings, task: Callable[[Any], Any], item: Any) -> Any:
    """Run a source's task on a node."""
    configure(settings)
    try:
        return task(item)
    finally:
        release_fetched()
