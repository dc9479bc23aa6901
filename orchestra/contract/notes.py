"""What was found in a large input file, kept in storage so that the file is not read again."""

from collections.abc import Callable
from contextlib import suppress

import xxhash

from orchestra.contract.inputs import InputFile
from orchestra.errors import StorageError
from orchestra.storage import Location

FOLDER = ".notes"
"""Beside the directories of blocks. Any of its files may be deleted."""
_SMALLEST_BYTES = 1 << 20
_CHECKSUM_BYTES = 16


def remembered(root: Location, file: InputFile, key: str, compute: Callable[[], bytes]) -> bytes:
    if file.size < _SMALLEST_BYTES:
        return compute()
    try:
        # A bucket's times are in whole seconds.
        state = file.uri, file.stamp(), Location(file.uri).is_remote and file._tag, key
    except OSError:  # Reading it will say why.
        return compute()
    name = xxhash.xxh3_128_hexdigest(repr(state).encode())
    if (content := read_note(root, name)) is None:
        write_note(root, name, content := compute())
    return content


def read_note(root: Location, name: str) -> bytes | None:
    with suppress(FileNotFoundError, StorageError):
        stored = (root / FOLDER / name).read_bytes()
        if stored[:_CHECKSUM_BYTES] == xxhash.xxh3_128_digest(content := stored[_CHECKSUM_BYTES:]):
            return content
    return None


def write_note(root: Location, name: str, content: bytes) -> None:
    (root / FOLDER / name).write_bytes(xxhash.xxh3_128_digest(content) + content, durable=False)
