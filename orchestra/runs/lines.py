"""A file that grows a line at a time. While storage fails, lines wait: they never stop training."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress

from orchestra.errors import RunLostError, StorageError
from orchestra.storage import Location

log = logging.getLogger(__name__)
_RETRY_S = 30.0
_UPLOAD_EVERY_S, _UPLOAD_SHARE = 1.0, 0.1


class Lines(ABC):
    @abstractmethod
    def add(self, line: bytes) -> None: ...

    @abstractmethod
    def content(self) -> bytes:
        """With the lines that are still waiting."""

    @abstractmethod
    def replace(self, content: bytes) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Any thread may call it."""


def open_lines(location: Location) -> Lines:
    """A last line that a crash cut short is dropped."""
    content = stored_lines(location)
    lines = _Uploaded(location, content) if location.is_remote else _Appended(location)
    if content and not content.endswith(b"\n"):
        lines.replace(content[: content.rfind(b"\n") + 1])
    return lines


def stored_lines(location: Location) -> bytes:
    """A file that is missing has none."""
    with suppress(FileNotFoundError):
        return location.read_bytes()
    return b""


class _Appended(Lines):
    def __init__(self, location: Location) -> None:
        self._location = location
        self._lock = threading.Lock()
        self._retry_at = 0.0
        self._waiting = bytearray()

    def add(self, line: bytes) -> None:
        with self._lock:
            self._waiting += line
        if time.monotonic() >= self._retry_at:
            self.flush()

    def content(self) -> bytes:
        with self._lock:
            return stored_lines(self._location) + self._waiting

    def replace(self, content: bytes) -> None:
        with self._lock:
            self._location.write_bytes(content)
            self._waiting.clear()

    def flush(self) -> None:
        with self._lock:
            try:
                if self._waiting:
                    self._location.append(bytes(self._waiting))
                    self._waiting.clear()
            except RunLostError:
                self._waiting.clear()
            except StorageError as error:
                self._retry_at = time.monotonic() + _RETRY_S
                log.warning("%s", error)


class _Uploaded(Lines):
    """A bucket has no append, so a thread sends the whole file, less often as it grows."""

    def __init__(self, location: Location, content: bytes) -> None:
        self._location, self._content = location, bytearray(content)
        self._lock, self._uploading = threading.Lock(), threading.Lock()
        self._changes = self._sent = 0
        self._pause_s = _UPLOAD_EVERY_S
        self._timer: threading.Timer | None = None

    def add(self, line: bytes) -> None:
        with self._lock:
            self._content += line
            self._changes += 1
            self._schedule()

    def content(self) -> bytes:
        with self._lock:
            return bytes(self._content)

    def replace(self, content: bytes) -> None:
        with self._lock:
            self._content = bytearray(content)
            self._changes += 1
        self.flush()

    def flush(self) -> None:
        with self._uploading:
            with self._lock:
                changes, content = self._changes, bytes(self._content)
            if changes == self._sent:
                return
            started = time.monotonic()
            try:
                self._location.write_bytes(content)
            except RunLostError:  # The driver says so, and no later try could succeed.
                self._sent = changes
            except StorageError as error:
                self._pause_s = _RETRY_S
                log.warning("%s", error)
            else:
                self._sent, pause_s = changes, (time.monotonic() - started) / _UPLOAD_SHARE
                self._pause_s = min(_RETRY_S, max(_UPLOAD_EVERY_S, pause_s))

    def _schedule(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(self._pause_s, self._upload)
            self._timer.daemon = True
            self._timer.start()

    def _upload(self) -> None:
        self.flush()
        with self._lock:
            self._timer = None
            if self._changes != self._sent:
                self._schedule()
