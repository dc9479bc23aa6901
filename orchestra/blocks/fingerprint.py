"""Naming blocks by what shapes them: the input's content, the source and its settings."""

import dataclasses
import os
import pickle
import types
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from orchestra.blocks.manifest import FORMAT_VERSION
from orchestra.blocks.user_code import arguments_of, code_of
from orchestra.contract.inputs import InputFile
from orchestra.contract.source import Source
from orchestra.errors import StorageError
from orchestra.storage import Location

_CHUNK = 8 << 20
_MOST_TAGS = 1000


def fingerprint(
    source: Source,
    blocks_root: Location,
    valid_fraction: float,
    metadata: Mapping[str, Any] | None = None,
) -> str | None:
    """None for a source with no identity: its blocks are named by their own checksums."""
    files, identity = source.files(), source.identity()
    if not files and identity is None:
        return None
    if identity is None:
        identity = {name: value for name, value in vars(source).items() if name != "workspace"}
    kind = type(source)
    return digest(
        FORMAT_VERSION,
        kind.__qualname__,
        source.version,
        code_of(kind),
        identity,
        valid_fraction,
        metadata,
        [file.name for file in files],
        _content_digest(files, blocks_root / ".content"),
    )


def digest(*values: object) -> str:
    """A short hash of nested values that is the same in every process."""
    hasher = xxhash.xxh3_128()
    for part in _parts(values):
        hasher.update(len(part).to_bytes(8) + part)
    return hasher.hexdigest()[:20]


def code_digest(thing: object) -> str:
    """A hash of a user's object: its class's code, and the arguments that it was made with."""
    return digest(code_of(type(thing)), arguments_of(thing))


def _parts(value: Any) -> Iterator[bytes]:
    if value is None or isinstance(value, str | bytes | int | float | os.PathLike):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.dtype}{value.shape}".encode()
        rows = np.atleast_1d(value)
        stride = max(1, _CHUNK // max(1, rows[:1].nbytes))
        for start in range(0, len(rows), stride):
            yield rows[start : start + stride].tobytes()
    elif isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for item in value:
            yield from _parts(item)
    else:
        yield from _parts(_simpler(value))


def _simpler(value: Any) -> object:
    if isinstance(value, InputFile):
        return value.name
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, types.FunctionType):
        return value.__code__, code_of(value)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, type):
        return value.__qualname__
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return repr(value)


def _content_digest(files: Sequence[InputFile], known: Location) -> str:
    """Hash the files once; afterwards their paths, sizes and times recognise them."""
    if not files:
        return ""
    with ThreadPoolExecutor(8) as pool:
        # A bucket's times are in whole seconds, and its tags cost a request each.
        remote = [place for file in files if (place := Location(file.uri)).is_remote]
        tags = list(pool.map(Location.tag, remote)) if len(remote) <= _MOST_TAGS else []
        note = known / digest([_outside_of(file) for file in files], tags)
        with suppress(FileNotFoundError, StorageError):
            return str(note.read_json())
        content = digest(list(pool.map(_hash_file, files)))
    note.write_json(content)
    return content


def _outside_of(file: InputFile) -> object:
    with suppress(OSError):
        return file.uri, file.stamp()
    return file.uri


def _hash_file(file: InputFile) -> str | None:
    """None for a file that cannot be read; the source refuses it or counts it."""
    hasher = xxhash.xxh3_128()
    with suppress(OSError), file.open() as stream:
        while chunk := stream.read(1 << 20):
            hasher.update(chunk)
        return hasher.hexdigest()
    return None
