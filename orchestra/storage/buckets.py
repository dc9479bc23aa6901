"""Storage in a bucket, with no rename and no append.

An object appears whole. A directory counts once its seal, the file that is written last and
removed first, is there. A directory's own existence proves nothing: clients leave markers.
"""

import errno
import io
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, cast

from orchestra.storage.client import Listed
from orchestra.storage.clients import REMEDIES, connected, without_secrets
from orchestra.storage.store import PARTIAL, Bytes, Store, partial_name

RETRY_DELAYS_S = (0.2, 0.5, 1.0, 2.0, *[4.0] * 44)
_DELETIONS_AT_ONCE = 8


class Buckets(Store):
    def __init__(self, scheme: str) -> None:
        self._scheme = scheme

    def retry_delays_s(self, error: OSError) -> Sequence[float]:
        return () if isinstance(error, FileNotFoundError | PermissionError) else RETRY_DELAYS_S

    def explain(self, error: OSError) -> str:
        reason = without_secrets(" ".join(str(error.strerror or error).split()))
        return f"{reason.rstrip('. ')}. {REMEDIES[self._scheme]}"

    def exists(self, uri: str) -> bool:
        return bool(self.files(uri, 1))

    def size(self, uri: str) -> int:
        return self.describe(uri).size

    def free_bytes(self, uri: str) -> None:
        return None

    def names(self, uri: str) -> list[str]:
        with suppress(FileNotFoundError), connected(f"{uri}/") as (client, prefix):
            keys = client.entries(prefix)
            return list({key.removeprefix(prefix).rstrip("/") for key in keys} - {""})
        return []

    def describe(self, uri: str) -> Listed:
        with connected(uri) as (client, key):
            if not key:
                raise FileNotFoundError(errno.ENOENT, "No such object", uri)
            return client.describe(key)

    def files(self, uri: str, limit: int | None = None) -> list[Listed]:
        """The object of that name, or else the first `limit` below it."""
        with suppress(FileNotFoundError):
            return [self.describe(uri)]
        with suppress(FileNotFoundError), connected(f"{uri}/") as (client, prefix):
            return list(islice((o for o in client.objects(prefix) if o.uri[-1] != "/"), limit))
        return []

    def read(self, uri: str, span: range | None = None) -> bytes:
        with connected(uri) as (client, key):
            return client.read(key, span)

    def write(self, uri: str, data: Bytes, durable: bool = True) -> None:
        with connected(uri) as (client, key), _MemoryFile(data) as file:
            client.write(key, cast(BinaryIO, file), file.size)

    def write_if(self, uri: str, data: bytes, tag: str | None) -> str | None:
        with connected(uri) as (client, key):
            return client.write_if(key, data, tag)

    @contextmanager
    def staging(self, uri: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="orchestra-") as directory:
            yield Path(directory, "staged")

    def take(self, uri: str, staged: Path) -> None:
        with connected(uri) as (client, key), staged.open("rb") as file:
            client.write(key, file, staged.stat().st_size)

    @contextmanager
    def drafting(self, uri: str) -> Iterator[str]:
        """In place, unless something is there: its seal's name is known only at the end."""
        if not self.exists(uri):
            yield uri
            return
        draft = f"{uri.rpartition('/')[0]}/{partial_name()}"
        try:
            yield draft
        except BaseException:
            with suppress(OSError):
                self.remove(draft, None)
            raise

    def write_draft(self, uri: str, data: Bytes) -> None:
        self.write(uri, data)

    def is_published(self, uri: str, seal: str) -> bool:
        return self._is_object(f"{uri}/{seal}")

    def move(self, uri: str, target: str, seal: str) -> None:
        if not self.is_published(target, seal):
            names = [file.uri.removeprefix(f"{uri}/") for file in self.files(uri)]
            with connected(uri) as (client, key), connected(target) as (_, target_key):
                for name in sorted(names, key=lambda name: name == seal):
                    client.copy(f"{key}/{name}", f"{target_key}/{name}")
        self.remove(uri, seal)

    def remove(self, uri: str, seal: str | None) -> None:
        if seal:
            self.remove(f"{uri}/{seal}", None)
        if self._is_object(uri):
            return _delete(uri)
        with suppress(FileNotFoundError), connected(f"{uri}/") as (client, prefix):
            below = [one.uri for one in client.objects(prefix)]
            with ThreadPoolExecutor(_DELETIONS_AT_ONCE) as pool:
                list(pool.map(_delete, (one for one in below if not one.endswith("/"))))
            # Some servers keep a directory that has become empty, and delete none that is not.
            folders = {one[: slash.end()] for one in below for slash in re.finditer("/", one)}
            for folder in sorted(folders, reverse=True):
                if folder.startswith(f"{uri}/"):
                    _delete(folder)

    def remove_unpublished(self, uri: str, names: str, seal: str) -> None:
        for name in self.names(uri):
            entry = f"{uri}/{name}"
            if name.startswith(PARTIAL) or (
                re.fullmatch(names, name)
                and not (self._is_object(entry) or self.is_published(entry, seal))
            ):
                self.remove(entry, None)

    def _is_object(self, uri: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.describe(uri))
        return False


def _delete(uri: str) -> None:
    with suppress(FileNotFoundError), connected(uri) as (client, key):
        client.delete(key)


class _MemoryFile(io.RawIOBase):
    """`io.BytesIO` would copy it all. Closing lets go of it, whoever still holds the file."""

    def __init__(self, data: Bytes) -> None:
        self.size, self._position = memoryview(data).nbytes, 0
        self._view = memoryview(data if self.size else b"").cast("B")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        part = bytes(self._view[self._position : self.size if size < 0 else self._position + size])
        self._position += len(part)
        return part

    def close(self) -> None:
        self._view.release()
        super().close()
