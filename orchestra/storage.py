"""Every read and write of shared storage: whole, durable, and retried."""

import errno
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from orchestra.errors import ConfigError, StorageError

T = TypeVar("T")
Bytes = bytes | memoryview

RETRY_DELAYS_S = (0.1, 0.3, 1.0, 3.0)
_PARTIAL = ".partial-"
# Waiting does not cure these.
_PERMANENT = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST}


@dataclass(frozen=True)
class Location:
    """A file or directory in storage that every node sees."""

    uri: str

    @classmethod
    def of(cls, where: str | os.PathLike[str]) -> "Location":
        text = os.fspath(where).removeprefix("file://")
        if "://" in text:
            raise ConfigError(
                f"{text}: object storage is not supported yet. "
                "Use a directory that every node mounts."
            )
        return cls(os.path.abspath(os.path.expanduser(text)))

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def name(self) -> str:
        return self.local().name

    @property
    def parent(self) -> "Location":
        return Location(str(self.local().parent))

    def local(self) -> Path:
        """The path on this node, for mapping and locking."""
        return Path(self.uri)

    def exists(self) -> bool:
        return os.path.exists(self.uri)

    def size(self) -> int:
        return self._retry("read", lambda: self.local().stat().st_size)

    def free_bytes(self) -> int:
        path = self.local()
        return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free

    def children(self) -> list["Location"]:
        """The finished entries of this directory; none if it is missing."""
        try:
            names = self._retry("list", lambda: os.listdir(self.uri))
        except FileNotFoundError:
            return []
        return [self / name for name in sorted(names) if not name.startswith(_PARTIAL)]

    def read_bytes(self) -> bytes:
        """The content. A missing file raises FileNotFoundError."""
        return self._retry("read", self.local().read_bytes)

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes())
        except (ValueError, RecursionError) as error:
            raise StorageError(f"{self} is damaged ({error}). Restore it from a copy.") from None

    def write_bytes(self, data: Bytes, durable: bool = True) -> None:
        """Replace the file. A reader sees the old content or the new, never a part.

        What can be checked and made again need not be `durable`, which waits for the disk.
        """
        self._retry("write", lambda: self._put(lambda path: _write(path, data, durable), durable))

    def write_json(self, value: object) -> None:
        self.write_bytes(json_bytes(value))

    def append(self, data: bytes) -> None:
        def attempt() -> None:
            self.local().parent.mkdir(parents=True, exist_ok=True)
            with self.local().open("ab", buffering=0) as file:
                end = file.tell()
                if file.write(data) != len(data):
                    file.truncate(end)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        self._retry("write", attempt)

    def publish(self, files: Iterable[tuple[str, Bytes]]) -> None:
        """Create this directory with all of `files`, or not at all."""
        contents = list(files)

        def fill(partial: Path) -> None:
            partial.mkdir()
            for name, data in contents:
                _write(partial / name, data, durable=True)
            _sync_directory(partial)
            self.remove()

        self._retry("write", lambda: self._put(fill, durable=True))

    def move_to(self, target: "Location") -> None:
        """Rename this directory. If the target is already there, it is kept and this one goes."""
        try:
            self.local().rename(target.uri)
        except OSError as error:
            if not target.exists():
                raise StorageError(f"Cannot create {target}: {error.strerror}.") from None
            self.remove()

    def remove(self) -> None:
        """Delete the file or directory. It is renamed first, so that none sees a half of it."""
        with suppress(FileNotFoundError):
            _delete(self.local().rename(self._partial()))

    def remove_partial(self) -> None:
        """Delete what interrupted writes left here. Nothing else may be writing."""
        for path in self.local().glob(f"{_PARTIAL}*"):
            _delete(path)

    def _partial(self) -> Path:
        return self.local().with_name(f"{_PARTIAL}{secrets.token_hex(6)}")

    def _put(self, fill: Callable[[Path], None], durable: bool) -> None:
        partial = self._partial()
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            fill(partial)
            partial.replace(self.uri)
        except BaseException:
            _delete(partial)
            raise
        if durable:
            _sync_directory(partial.parent)

    def _retry(self, verb: str, action: Callable[[], T]) -> T:
        delays = iter(RETRY_DELAYS_S)
        while True:
            try:
                return action()
            except OSError as error:
                if isinstance(error, FileNotFoundError) and verb != "write":
                    raise
                delay = None if error.errno in _PERMANENT else next(delays, None)
                if delay is None:
                    remedy = (
                        "Free some space there, then run the same command again."
                        if error.errno in (errno.ENOSPC, errno.EDQUOT)
                        else "Check the path, its permissions and its mount."
                    )
                    reason = error.strerror or error
                    raise StorageError(f"Cannot {verb} {self}: {reason}. {remedy}") from None
                time.sleep(delay)


def require_format(stored: Any, newest: int, where: Location) -> None:
    """Refuse a stored description whose format this release does not know."""
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise StorageError(f"{where} is damaged: it has no format version. Restore it from a copy.")
    if version > newest:
        raise ConfigError(
            f"{where} has format {version}, and this Orchestra reads up to {newest}. Upgrade it."
        )


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=1) + "\n").encode()


def _write(path: Path, data: Bytes, durable: bool) -> None:
    with path.open("wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _sync_directory(path: Path) -> None:
    with suppress(OSError):  # Some network file systems cannot.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
