"""One driver to a run.

A file lock settles it on one host, and dies with its holder. In a bucket a conditional write
does. The holder then keeps rewriting a note: another host's claim is alive if its note changes
while we watch, so no two clocks are compared. A holder that was silent for that long may find
another's note in place of its own, and then leaves the run alone.
"""

import ctypes
import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import psutil

from orchestra.errors import ConfigError, RunLostError, StorageError
from orchestra.storage import Location, json_bytes

BEAT_S = 1.0
_WATCH_S = 5.0
_NOTE, LOCK = ".driver", ".lock"


class TakenError(ConfigError):
    """Another driver has the claim."""


class ClaimLost(BaseException):
    """Raised inside `claim`. It is no `Exception`, so that nothing records it in the run."""


@contextmanager
def claim(run: Location) -> Iterator[None]:
    with nullcontext() if run.is_remote else _lock(run):
        holder = _Holder(run)
        with suppress(ClaimLost):
            try:
                holder.start()
                yield
            except Exception:
                if not holder.loss:
                    raise
            finally:
                holder.release()
        if holder.loss:
            raise StorageError(holder.loss) from None


class _Holder:
    """Keeps the note fresh, and interrupts the thread that made it if the run is lost."""

    def __init__(self, run: Location) -> None:
        self._run, self._note, self._id = run, run / _NOTE, secrets.token_hex(8)
        self._owner = threading.get_ident()
        self._released = threading.Event()
        self._beater = threading.Thread(target=self._beat, daemon=True)
        self.loss: str | None = None
        self._tag = self._stored_tag()
        self._abandoned = _read_note(run)
        if other := live_driver(run):
            raise _taken(run, other)
        run.guard_changes(None)
        self._written_at = time.time()
        if not run.is_remote:
            with suppress(StorageError):  # A full disk must not hide a finished run.
                self._write()
        elif not self._write() and (found := _read_note(run)).get("driver") != self._id:
            raise _taken(run, found)

    def start(self) -> None:
        self._run.guard_changes(self._require_held)
        self._beater.start()

    def release(self) -> None:
        """After a loss the guard stays, for threads that still have something to write."""
        self._released.set()
        self._beater.join()
        with suppress(StorageError):  # A note that no longer changes holds nothing.
            if self._is_held():
                self._note.remove()
        if not self.loss:
            self._run.guard_changes(None)

    def _beat(self) -> None:
        while not self._released.wait(BEAT_S):
            with suppress(StorageError):
                if not self._is_held():
                    break
                self._write()
        if not self._released.is_set():
            interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
            interrupt(ctypes.c_ulong(self._owner), ctypes.py_object(ClaimLost))

    def _write(self) -> bool:
        began = time.time()
        who = {"host": socket.gethostname(), "pid": os.getpid(), "driver": self._id}
        content = json_bytes({**who, "beat": secrets.token_hex(4)})
        if not self._run.is_remote:
            self._note.write_bytes(content, durable=False)
        elif tag := self._note.write_if(content, self._tag):
            self._tag = tag
        else:  # Another's write, or one of ours whose answer was lost. The note will tell.
            self._tag = self._stored_tag()
            return False
        self._written_at = began
        return True

    def _stored_tag(self) -> str | None:
        with suppress(FileNotFoundError):
            return self._note.tag() if self._run.is_remote else None
        return None

    def _is_held(self) -> bool:
        note = _parse_note(self._note)
        # A disk may have had no room for ours. Whoever took over in a bucket may have finished.
        undisputed = not self._run.is_remote and note in ({}, self._abandoned)
        if not (self.loss or undisputed or note.get("driver") == self._id):
            self.loss = (
                f"Another driver{_who(note)} has taken over {self._run}, or it was deleted, so "
                "this one has left it alone. Use `orchestra status` to see how the run stands."
            )
        return not self.loss

    def _require_held(self, changed: Location) -> None:
        """By the wall clock, which goes on while a machine sleeps."""
        doubtful = self._run.is_remote and time.time() - self._written_at > _WATCH_S / 2
        if changed != self._note and (self.loss or (doubtful and not self._is_held())):
            raise RunLostError(self.loss)


@contextmanager
def _lock(run: Location) -> Iterator[None]:
    try:
        run.local().mkdir(parents=True, exist_ok=True)
        lock = (run / LOCK).local().open("a")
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


def _read_note(run: Location) -> dict[str, Any]:
    with suppress(StorageError):
        return _parse_note(run / _NOTE)
    return {}


def _parse_note(note: Location) -> dict[str, Any]:
    """Empty if it is missing or damaged, but an error if storage does not answer."""
    with suppress(FileNotFoundError, TypeError, ValueError, RecursionError):
        return dict(json.loads(note.read_bytes()))
    return {}


def _who(note: dict[str, Any]) -> str:
    return f" (process {note.get('pid')} on {note.get('host')})" if note else ""


def _taken(run: Location, note: dict[str, Any]) -> TakenError:
    return TakenError(
        f"Another driver{_who(note)} is already running {run}. "
        "Wait for it or stop it, or choose another run.name."
    )
