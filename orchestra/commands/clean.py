"""The verb `clean`: show what no run needs, and delete it if asked."""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from orchestra.blocks.manifest import MANIFEST
from orchestra.commands.runs import existing_storage
from orchestra.errors import StorageError
from orchestra.runs.in_use import BLOCKS, CLEANING, Lease
from orchestra.runs.leftovers import AT_ONCE, Leftover, Survey
from orchestra.storage import Location
from orchestra.training.exported import CONFIG


def clean(storage: str | os.PathLike[str] | None = None, *, yes: bool = False) -> dict[str, Any]:
    """What no run needs, which is deleted only with `yes`. As `orchestra clean --json` prints."""
    place = existing_storage(storage)
    survey = Survey(place, time.time())
    first: list[Leftover] = []
    if yes and survey.leftovers:
        try:
            lease = Lease(place / BLOCKS, CLEANING)
        except StorageError:  # The disk is full, and so no other command can begin either.
            found = Survey(place, time.time()).leftovers
            _delete(first := sorted(found, key=lambda one: _freed([one]))[-1:])
            lease = Lease(place / BLOCKS, CLEANING)
        try:
            lease.add(names := {one.name for one in survey.leftovers})
            # Whoever wants one of these from now on waits, and whoever came before is seen.
            survey = Survey(place, lease.now(), among=names)
            _delete(survey.leftovers)
        finally:
            lease.release()
    sizes = _freed(found := first + survey.leftovers)
    items: list[dict[str, Any]] = [
        {"kind": one.kind, "path": str(one.place), "bytes": size}
        for one, size in zip(found, sizes, strict=True)
    ]
    return {
        "path": str(place),
        "deleted": yes,
        "bytes": sum(item["bytes"] for item in items),
        "items": sorted(items, key=lambda item: -item["bytes"]),
        "doubts": sorted(survey.doubts),
    }


def _freed(leftovers: list[Leftover]) -> list[int]:
    """A file takes its room until the last of its hard links is gone."""
    gone, sizes = Counter[str](), []
    for files in (one.files for one in leftovers):
        gone.update(file.tag for file in files)
        sizes.append(sum(file.size for file in files if gone[file.tag] >= file.names))
    return sizes


def _delete(leftovers: list[Leftover]) -> None:
    """What seals a folder goes first, so that none passes for whole if this is interrupted."""
    files = [Location(file.uri) for one in leftovers for file in one.files]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for is_seal in (True, False):
            part = (file for file in files if (file.name in (MANIFEST, CONFIG)) == is_seal)
            list(pool.map(Location.remove, part))
        list(pool.map(_remove_emptied, leftovers))


def _remove_emptied(leftover: Leftover) -> None:
    folders = set()
    for file in leftover.files:
        folder = Location(file.uri)
        while folder != leftover.place:
            folders.add(folder := folder.parent)
    for folder in sorted(folders, key=lambda one: -len(one.uri)):
        if not folder.is_remote:
            with suppress(OSError):  # It is not empty.
                folder.local().rmdir()
        elif not folder.exists():
            folder.remove()
