"""One driver to a run.

A file lock settles it on one host, and dies with its holder. Not every shared file system
carries locks between hosts, and a bucket has none, so the holder also keeps rewriting a note:
another host's claim is alive if its note changes while we watch. No two clocks are compared.
"""

import fcntl
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import psutil

from orchestra.errors import ConfigError, StorageError
from orchestra.storage import Location, json_bytes

BEAT_S = 1.0
_WATCH_S = 5.0
_NOTE, _LOCK = ".driver", ".lock"


@contextmanager
def claim(run: Location) -> Iterator[None]:
    with nullcontext() if run.is_remote else _lock(run):
        if holder := live_driver(run):
            raise _taken(run, holder)
        if run.is_remote:  # Of two that found it free at once, the later writer has it.
            note = _write_note(run)
            time.sleep(BEAT_S / 2)
            if (found := _read_note(run)) != note:
                raise _taken(run, found)
        else:
            with suppress(StorageError):  # A full disk must not hide a finished run.
                _write_note(run)
        released = threading.Event()
        beater = threading.Thread(target=_beat, args=[run, released], daemon=True)
        beater.start()
        try:
            yield
        finally:
            released.set()
            beater.join()
            with suppress(StorageError):  # A note that no longer changes holds nothing.
                (run / _NOTE).remove()


@contextmanager
def _lock(run: Location) -> Iterator[None]:
    try:
        run.local().mkdir(parents=True, exist_ok=True)
        lock = (run / _LOCK).local().open("a")
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {run}: {error.strerror}. Set run.storage to a writable directory."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(run, _read_note(run)) from None
        except OSError:
            pass  # No locks here; the note decides.
        yield


def live_driver(run: Location) -> dict[str, Any] | None:
    """The note of the driver that is working on the run, if one is."""
    note = _read_note(run)
    if note and note.get("host") == socket.gethostname() and not _exists(note.get("pid")):
        return None
    deadline = time.monotonic() + _WATCH_S
    while note and time.monotonic() < deadline:
        time.sleep(BEAT_S / 10)
        if (later := _read_note(run)) != note:
            return later or None
    return None


def _exists(pid: Any) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except (psutil.NoSuchProcess, TypeError, ValueError):
        return False
    except psutil.AccessDenied:
        return True


def _beat(run: Location, released: threading.Event) -> None:
    while not released.wait(BEAT_S):
        with suppress(StorageError):
            _write_note(run)


def _write_note(run: Location) -> dict[str, Any]:
    note = {"host": socket.gethostname(), "pid": os.getpid(), "beat": secrets.token_hex(4)}
    (run / _NOTE).write_bytes(json_bytes(note), durable=False)
    return note


def _read_note(run: Location) -> dict[str, Any]:
    with suppress(FileNotFoundError, StorageError, TypeError, ValueError):
        return dict((run / _NOTE).read_json())
    return {}


def _taken(run: Location, note: dict[str, Any]) -> ConfigError:
    who = f" (process {note.get('pid')} on {note.get('host')})" if note else ""
    return ConfigError(
        f"Another driver{who} is already running {run}. "
        "Wait for it or stop it, or choose another run.name."
    )
