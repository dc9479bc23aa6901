"""Storage on a file system, where a rename makes a change visible at once."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestra.storage.client import Listed
from orchestra.storage.store import LINK, PARTIAL, Bytes, Store, partial_name

RETRY_DELAYS_S = (0.1, 0.3, 1.0, 3.0)
_PERMANENT = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST}


class Disk(Store):
    def retry_delays_s(self, error: OSError) -> Sequence[float]:
        return () if error.errno in _PERMANENT else RETRY_DELAYS_S

    def explain(self, error: OSError) -> str:
        remedy = (
            "Free some space there, then run the same command again."
            if error.errno in (errno.ENOSPC, errno.EDQUOT)
            else "Check the path, its permissions and its mount."
        )
        return f"{error.strerror or error}. {remedy}"

    def exists(self, uri: str) -> bool:
        return os.path.exists(uri)

    def size(self, uri: str) -> int:
        return os.stat(uri).st_size

    def free_bytes(self, uri: str) -> int:
        places = Path(uri), *Path(uri).parents
        return shutil.disk_usage(next(filter(os.path.exists, places))).free

    def names(self, uri: str) -> list[str]:
        return os.listdir(uri)

    def files(self, uri: str) -> list[Listed]:
        try:
            found = os.lstat(uri)
            if stat.S_ISDIR(found.st_mode):
                return [file for name in os.listdir(uri) for file in self.files(f"{uri}/{name}")]
        except (FileNotFoundError, NotADirectoryError):
            return []
        tag = f"{found.st_dev} {found.st_ino}" if stat.S_ISREG(found.st_mode) else LINK
        return [Listed(uri, found.st_size, found.st_mtime_ns, tag, found.st_nlink)]

    def read(self, uri: str, span: range | None = None) -> bytes:
        with open(uri, "rb") as file:
            if span:
                file.seek(span.start)
            return file.read(len(span) if span else -1)

    def write(self, uri: str, data: Bytes, durable: bool) -> None:
        with self.staging(uri) as partial:
            partial.write_bytes(data)
            if durable:
                self.take(uri, partial)
            else:
                partial.replace(uri)

    def append(self, uri: str, data: bytes) -> None:
        Path(uri).parent.mkdir(parents=True, exist_ok=True)
        with open(uri, "ab", buffering=0) as file:
            end = file.tell()
            if file.write(data) != len(data):
                file.truncate(end)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    @contextmanager
    def staging(self, uri: str) -> Iterator[Path]:
        partial = _partial(uri)
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
        finally:
            _delete(partial)

    def take(self, uri: str, staged: Path) -> None:
        _sync(staged)
        staged.replace(uri)
        _sync(staged.parent)

    @contextmanager
    def drafting(self, uri: str) -> Iterator[str]:
        with self.staging(uri) as partial:
            partial.mkdir()
            yield str(partial)

    def write_draft(self, uri: str, data: Bytes) -> None:
        Path(uri).write_bytes(data)
        _sync(Path(uri))

    def is_published(self, uri: str, seal: str) -> bool:
        return True

    def move(self, uri: str, target: str, seal: str) -> None:
        try:
            self.take(target, Path(uri))
        except OSError:
            if not os.path.exists(target):
                raise
            self.remove(uri, seal)

    def remove(self, uri: str, seal: str | None) -> None:
        with suppress(FileNotFoundError):
            _delete(Path(uri).rename(_partial(uri)))

    def remove_unpublished(self, uri: str, names: str, seal: str) -> None:
        for path in Path(uri).glob(f"{PARTIAL}*"):
            _delete(path)


def _partial(uri: str) -> Path:
    return Path(uri).with_name(partial_name())


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot do it for a directory.
            raise


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
