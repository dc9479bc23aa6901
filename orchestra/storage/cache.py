"""One bounded cache of fetched objects for each node and user, shared by all their processes.

Files and locks are its only state, so any process may die at any moment. An entry is locked while
it is fetched or used, and takes its full size from the start. Those unused for longest make room.
"""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from orchestra.errors import StorageError

Fetch = Callable[[BinaryIO], object]

_LOCK = ".lock"
_DISK_SHARE = 0.9


@dataclass(frozen=True)
class Cache:
    directory: Path
    bound: int

    @contextmanager
    def holding(self, key: str, size: int, fetch: Fetch, keep: bool = True) -> Iterator[Path]:
        """The entry, which nobody evicts meanwhile. Of all who ask at once, one calls `fetch`."""
        path = self.directory / key
        try:
            while (held := _hold(path)) is None and (held := self._fill(path, size, fetch)) is None:
                pass
        except OSError as error:
            if isinstance(error, FileNotFoundError) and "://" in str(error.filename):
                raise
            raise StorageError(
                f"Cannot keep fetched files in {self.directory}: {error.strerror}. "
                "Set cluster.scratch_dir to a writable directory with room."
            ) from None
        try:
            with held:
                yield path
        finally:
            if not keep:
                self.discard(key)

    def refresh(self, key: str) -> bool:
        """Count the entry as just used. False if it is not there."""
        try:
            _touch(self.directory / key)
        except OSError:
            return False
        return True

    def discard(self, key: str) -> None:
        with suppress(OSError), self._locked():
            _evict(self.directory / key)

    def _fill(self, path: Path, size: int, fetch: Fetch) -> BinaryIO | None:
        """None if another process has done it, or has failed to."""
        unfinished = path.with_name(f"unfinished-{path.name}")
        with ExitStack() as on_failure:
            with self._locked():
                if path.exists():
                    return None
                file = on_failure.enter_context(
                    open(os.open(unfinished, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
                )
                if mine := _try_lock(file):
                    file.truncate(0)
                    self._make_room(size)
                    file.truncate(size)
            if not mine:
                fcntl.flock(file, fcntl.LOCK_SH)
                return None
            on_failure.callback(unfinished.unlink, missing_ok=True)
            fetch(file)
            file.flush()
            with self._locked():
                unfinished.rename(path)
                _touch(path)
                fcntl.flock(file, fcntl.LOCK_SH)
            on_failure.pop_all()
            return file

    def _make_room(self, size: int) -> None:
        entries = []
        for entry in os.scandir(self.directory):
            with suppress(FileNotFoundError):
                if entry.name != _LOCK:
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        used = sum(taken for _, taken, _ in entries)
        bound = min(self.bound, _DISK_SHARE * (used + shutil.disk_usage(self.directory).free))
        for _, taken, path in sorted(entries):
            if used + size <= bound:
                return
            used -= taken * _evict(Path(path))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.directory.lstat().st_uid != os.getuid():
            raise PermissionError(0, "it belongs to another user")
        with (self.directory / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _hold(path: Path) -> BinaryIO | None:
    with suppress(FileNotFoundError), ExitStack() as on_failure:
        file = on_failure.enter_context(path.open("rb"))
        fcntl.flock(file, fcntl.LOCK_SH)
        stat = os.fstat(file.fileno())
        if stat.st_nlink and stat.st_uid == os.getuid():
            _touch(path)
            on_failure.pop_all()
            return file
    return None


def _touch(path: Path) -> None:
    now = time.time_ns()  # The file system's own clock may tick too slowly to tell uses apart.
    os.utime(path, ns=(now, now))


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _evict(path: Path) -> bool:
    """False if it is in use."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if not _try_lock(file):
            return False
        path.unlink()
    return True


class Settings(Protocol):
    """The `cluster` group of a config."""

    scratch_dir: str | None
    cache_gb: float


_settings: tuple[str | None, float] = None, 20.0


def configure(settings: Settings) -> None:
    """Every process that is handed a config calls this, before it reads from a bucket."""
    global _settings
    _settings = settings.scratch_dir, settings.cache_gb


def node_cache() -> Cache:
    root, gigabytes = _settings
    directory = Path(root or tempfile.gettempdir(), f"orchestra-cache-{os.getuid()}")
    return Cache(directory, int(gigabytes * 1e9))
