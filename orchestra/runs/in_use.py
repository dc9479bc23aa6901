"""What live commands use in a storage's `blocks`, so that `clean` leaves it alone.

A command names a folder in its lease, and only then looks whether a `clean` is about to delete it.
`clean` names what it will delete in a lease of its own, and only then reads the others. So of two
that meet, one at least sees the other. A lease is a directory with a note of its holder, which one
thread keeps fresh, and a small file for each addition, so a thousand folders cost little.
"""

import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from orchestra.errors import StorageError
from orchestra.storage import Location

log = logging.getLogger(__name__)
BLOCKS, LEASES, CLEANING, RUN = "blocks", ".in-use", "clean-", "run:"
SILENT_S = 600.0
"""After this, the holder of a lease on another machine counts as dead."""
_BEAT_S, _POLL_S = 30.0, 0.2
_HOLDER = "holder.json"
_lock = threading.RLock()
_commands = 0
_leases: dict[Location, "Lease | None"] = {}


@contextmanager
def holding() -> Iterator[None]:
    """A command. What it holds is let go when it, and any other in this process, has ended."""
    global _commands
    with _lock:
        _commands += 1
    try:
        yield
    finally:
        with _lock:
            _commands -= 1
            while _leases and not _commands:
                if lease := _leases.popitem()[1]:
                    lease.release()


def hold(place: Location, *more: Location, spill: Path | None = None) -> None:
    """Keep the folders of `blocks` that have these places, until the command ends.

    Call it before looking into them. Blocks that a kept manifest lists are kept too. A name that
    ends in * stands for all that begin so. A `spill` may be deleted if the command is killed.
    """
    storage, is_in_blocks, _ = place.uri.rpartition(f"/{BLOCKS}/")
    if not (_commands and is_in_blocks):
        return
    root = Location(storage) / BLOCKS
    names = {one.uri.removeprefix(f"{root}/").partition("/")[0] for one in (place, *more)}
    with _lock:
        try:
            if root not in _leases:
                _leases[root] = None
                _leases[root] = Lease(root)
            lease = _leases[root]
            if lease and lease.add(names | ({str(spill)} if spill else set())):
                _wait_for_cleaning(lease, names)
        except StorageError as error:  # Storage that is full, or someone else's, can still be read.
            if os.access(root.uri, os.W_OK):
                log.warning("`orchestra clean` cannot see what this command uses. %s", error)


def hold_run(run: Location) -> None:
    """Keep the run's own unfinished files. Its record keeps its blocks."""
    hold(run.parent / BLOCKS / f"{RUN}{run.name}")


@dataclass(frozen=True)
class Held:
    """A lease, as another process reads it."""

    directory: Location
    is_live: bool
    names: frozenset[str]

    def covers(self, name: str) -> bool:
        patterns = (one[:-1] for one in self.names if one.endswith("*"))
        return name in self.names or name.startswith(tuple(patterns))


class Lease:
    def __init__(self, root: Location, kind: str = "") -> None:
        self.directory = root / LEASES / f"{kind}{secrets.token_hex(8)}"
        self._made = [root / LEASES, *[root] * (not root.is_remote and not root.exists())]
        self._names: set[str] = set()
        self._released = threading.Event()
        self._write_holder()
        self._beater = threading.Thread(target=self._beat, daemon=True)
        self._beater.start()

    def add(self, names: Iterable[str]) -> bool:
        """Whether any is new."""
        if new := set(names) - self._names:
            file = self.directory / f"{len(self._names)}.json"
            file.write_bytes(json.dumps(sorted(new)).encode(), durable=False)
            self._names |= new
        return bool(new)

    def release(self) -> None:
        self._released.set()
        self._beater.join()
        with suppress(StorageError):  # It ends with this process too.
            self.directory.remove(_HOLDER)
        for folder in [] if self.directory.is_remote else self._made:
            with suppress(OSError):  # It is not empty.
                folder.local().rmdir()

    def now(self) -> float:
        """By the storage's clock, so that no two machines' clocks are compared."""
        self._write_holder()
        return (self.directory / _HOLDER).walk()[0].modified_ns / 1e9

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_S):
            with suppress(StorageError):
                self._write_holder()

    def _write_holder(self) -> None:
        holder = {"machine": _machine(), "pid": os.getpid()}
        (self.directory / _HOLDER).write_bytes(json.dumps(holder).encode(), durable=False)


def read_lease(directory: Location, now: float) -> Held:
    files, names = directory.walk(), set[str]()
    is_live = any(now - file.modified_ns / 1e9 < SILENT_S for file in files)
    for file in (Location(file.uri) for file in files if file.uri.endswith(".json")):
        try:
            stored = json.loads(file.read_bytes())
            if file.name != _HOLDER:
                names.update(map(str, stored))
            elif stored["machine"] == _machine():  # It may be suspended, or just killed.
                is_live = psutil.Process(stored["pid"]).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            is_live = False
        except (FileNotFoundError, psutil.AccessDenied):
            pass
        except (KeyError, TypeError, ValueError):
            names.add("*")
    return Held(directory, is_live, frozenset(names))


def _wait_for_cleaning(lease: Lease, names: set[str]) -> None:
    wanted, told = Held(lease.directory, True, frozenset(names)), False
    while True:
        others = lease.directory.parent.children()
        cleaning = [read_lease(one, lease.now()) for one in others if one.name.startswith(CLEANING)]
        if not any(one.is_live and any(map(wanted.covers, one.names)) for one in cleaning):
            return
        if not told:
            log.info("Waiting for `orchestra clean`, which is deleting what this would use.")
            told = True
        time.sleep(_POLL_S)


def _machine() -> str:
    """Where a process's number means the same. Containers can share a host's name."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
