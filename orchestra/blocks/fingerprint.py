"""Naming blocks by what shapes them: the input's content, the source and its settings."""

import dataclasses
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import xxhash

from orchestra.blocks.state import State
from orchestra.blocks.user_code import source_state
from orchestra.contract.inputs import InputFile
from orchestra.contract.notes import remembered
from orchestra.contract.registry import is_built_in
from orchestra.contract.source import Source
from orchestra.errors import StorageError
from orchestra.storage import Location

NOTES = ".content"
_FORMAT = 1
_CHUNK = 8 << 20
_MOST_TAGS = 1000
_OfFile = Callable[[InputFile], object]


class Fingerprint:
    """`name` is None where what shapes the rows is not known: their checksums then name them."""

    def __init__(
        self,
        source: Source,
        blocks_root: Location,
        valid_fraction: float,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        files, identity = source.files(), source.identity()
        self._source, self._files, self._root = source, files, blocks_root
        self._hashes: list[str | None] = []
        self.content = _content_digest(files, blocks_root / NOTES, self._file_hashes)
        self.version = source.version
        self._input = valid_fraction, metadata, [file.name for file in files], self.content
        is_known = bool(files) or identity is not None
        self.state = State(source)
        if is_known and not (is_built_in(type(source)) and identity is not None):
            self.state = source_state(source, identity)  # A built-in has its version instead.
            identity = self.state.digest
        is_known = is_known and not self.state.unknown
        self.name = self._named(source.version, identity) if is_known else None
        self._piece_code: object = None
        if self.name and files and "piece_identity" in vars(kind := type(source)):
            code = "" if is_built_in(kind) else source_state(source, "").digest
            self._piece_code = _FORMAT, kind.__qualname__, source.version, code, valid_fraction

    def piece_keys(self, pieces: Sequence[Any], metadata: Mapping[str, Any]) -> list[str | None]:
        """Names that stay when files come or go. A file that no piece names counts for all."""
        if self._piece_code is None:
            return [None] * len(pieces)
        uris = (file.uri for file in self._files)
        hashes, named = dict(zip(uris, self._file_hashes(), strict=True)), set[str]()

        def by_content(file: InputFile) -> object:
            named.add(file.uri)
            return file.name, hashes[file.uri] if file.uri in hashes else _outside_of(file)

        identities = map(self._source.piece_identity, pieces)
        own = [None if one is None else _digest(one, by_content) for one in identities]
        others = [(file.name, hashes[file.uri]) for file in self._files if file.uri not in named]
        common = digest(self._piece_code, metadata, others)
        return [key and digest(common, key) for key in own]

    def _file_hashes(self) -> list[str | None]:
        if not self._hashes:
            with ThreadPoolExecutor(8) as pool:
                self._hashes = list(pool.map(partial(_known_hash, self._root), self._files))
        return self._hashes

    def in_first_release(self) -> str | None:
        """None for a source of the user's own, whose code was then hashed in another way."""
        if self.name is None or not is_built_in(type(self._source)):
            return None
        return self._named(1, getattr(self._source, "_first_identity", self._source.identity)())

    def _named(self, version: int, identity: object) -> str:
        kind = type(self._source).__qualname__
        return digest(_FORMAT, kind, version, [], identity, *self._input)


def digest(*values: object) -> str:
    """A short hash of nested values that is the same in every process."""
    return _digest(values, lambda file: file.name)


def _digest(values: object, of_file: _OfFile) -> str:
    hasher = xxhash.xxh3_128()
    for part in _parts(values, of_file):
        hasher.update(len(part).to_bytes(8) + part)
    return hasher.hexdigest()[:20]


def _parts(value: Any, of_file: _OfFile) -> Iterator[bytes]:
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
            yield from _parts(item, of_file)
    else:
        simpler = of_file(value) if isinstance(value, InputFile) else _simpler(value)
        yield from _parts(simpler, of_file)


def _simpler(value: Any) -> object:
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.dtype):
        return pickle.dumps(value)
    state = State(None)
    state.add_value("value", value)
    return state.digest


def _content_digest(
    files: Sequence[InputFile], known: Location, hashes: Callable[[], object]
) -> str:
    """Hash the files once; afterwards a note knows them by their paths, sizes and times."""
    if not files:
        return ""
    with ThreadPoolExecutor(8) as pool:
        # A bucket's times are in whole seconds, and its tags cost a request each.
        remote = [place for file in files if (place := Location(file.uri)).is_remote]
        tags = list(pool.map(Location.tag, remote)) if len(remote) <= _MOST_TAGS else []
        note = known / digest([_outside_of(file) for file in files], tags)
        with suppress(FileNotFoundError, StorageError):
            return str(note.read_json())
    note.write_json(content := digest(hashes()))
    return content


def _known_hash(root: Location, file: InputFile) -> str | None:
    def compute() -> bytes:
        if (found := hash_file(file)) is None:
            raise LookupError  # Not to be remembered: the next try may succeed.
        return found.encode()

    with suppress(LookupError):
        return remembered(root, file, "hash", compute).decode()
    return None


def _outside_of(file: InputFile) -> object:
    with suppress(OSError):
        return file.uri, file.stamp()
    return file.uri


def hash_file(file: InputFile) -> str | None:
    """None for a file that cannot be read; the source refuses it or counts it."""
    hasher = xxhash.xxh3_128()
    with suppress(OSError), file.open() as stream:
        while chunk := stream.read(1 << 20):
            hasher.update(chunk)
        return hasher.hexdigest()
    return None
