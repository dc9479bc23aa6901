"""A place in storage, and the retries that every use of it gets."""

import json
import logging
import mmap
import os
import posixpath
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from orchestra.errors import ConfigError, StorageError, masked
from orchestra.storage.buckets import Buckets
from orchestra.storage.client import Listed
from orchestra.storage.disk import Disk
from orchestra.storage.store import PARTIAL, Bytes, Store

T = TypeVar("T")
log = logging.getLogger(__name__)

RESTORE = "Restore it from a copy."
_DISK = Disk()
_BUCKETS = {"s3": Buckets("s3"), "gs": Buckets("gs")}
_URI = re.compile(r"([\w+]+)://(.*)", re.DOTALL)
_PASSWORD = re.compile(r"[\w+]+:/+[^/@]*:[^@]*@")
_ANY_OPTION = re.compile(r"\?[\w.-]+=")
_SECRET_OPTION = re.compile(r"(?i)[?&#][\w.-]*(auth|credential|key|passw|secret|sig|token)[\w.-]*=")
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
}
_READING = ("read", "list")
_QUIET_S = 3.0
_RETRIES_AFTER_GIVING_UP = 3
_given_up: set[Store] = set()
"""Not waited for again until they answer, so that a long outage is not sat out for each file."""
_guards: dict[str, Callable[["Location"], None]] = {}


@dataclass(frozen=True)
class Location:
    """A file or directory in storage that every node sees."""

    uri: str

    @classmethod
    def of(cls, where: str | os.PathLike[str]) -> "Location":
        text = os.fspath(where).removeprefix("file://")
        require_sound_address(text)
        if not (match := _URI.fullmatch(text)):
            return cls(os.path.abspath(os.path.expanduser(text)))
        scheme, path = match[1].lower(), posixpath.normpath(f"/{match[2]}").lstrip("/")
        if scheme not in _BUCKETS or not path:
            raise ConfigError(
                f"{masked(text)} is not a place that Orchestra can use. "
                "Give a path, s3://BUCKET/PATH or gs://BUCKET/PATH."
            )
        return cls(f"{scheme}://{path}")

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def name(self) -> str:
        return posixpath.basename(self.uri)

    @property
    def parent(self) -> "Location":
        return Location(posixpath.dirname(self.uri))

    @property
    def is_remote(self) -> bool:
        return self._store is not _DISK

    def local(self) -> Path:
        """The path on this node, for mapping and locking."""
        assert not self.is_remote, self
        return Path(self.uri)

    def exists(self) -> bool:
        return self._retry("read", self._store.exists)

    def size(self) -> int:
        return self._retry("read", self._store.size)

    def free_bytes(self) -> int | None:
        """None in a bucket."""
        return self._store.free_bytes(self.uri)

    def children(self, partial: bool = False) -> list["Location"]:
        """The entries of this directory, `partial` ones only if asked; none if it is missing."""
        try:
            names = sorted(self._retry("list", self._store.names))
        except FileNotFoundError:
            return []
        return [self / name for name in names if partial or not name.startswith(PARTIAL)]

    def walk(self) -> list[Listed]:
        """This file, or all below this directory, partial ones too. No link is followed."""
        return self._retry("list", self._store.files)

    def read_bytes(self) -> bytes:
        """The content. A missing file raises FileNotFoundError."""
        return self._retry("read", self._store.read)

    def read_json(self, remedy: str = RESTORE) -> Any:
        try:
            return json.loads(self.read_bytes())
        except (ValueError, RecursionError) as error:
            raise StorageError(f"{self} is damaged ({error}). {remedy}") from None

    def write_bytes(self, data: Bytes, durable: bool = True) -> None:
        """Replace the file. A reader sees the old content or the new, never a part.

        What can be checked and made again need not be `durable`, which waits for the disk.
        """
        self._retry("write", self._store.write, data, durable)

    def copy_from(self, path: Path) -> None:
        """As `write_bytes`, without holding the file in memory."""
        with path.open("rb") as opened:
            mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        self.write_bytes(memoryview(mapped))

    def write_json(self, value: object) -> None:
        self.write_bytes(json_bytes(value))

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A free path for a large file, which comes here if the block ends without an error."""
        with ExitStack() as stack:
            path = self._retry("write", lambda uri: stack.enter_context(self._store.staging(uri)))
            yield path
            self._retry("write", self._store.take, path)

    def publish(self, files: Iterable[tuple[str, Bytes]]) -> None:
        """Create this directory with all of `files`, or not at all. The last is its seal.

        Each is written, and let go of, before the next is asked for.
        """
        with ExitStack() as stack:
            draft = self._retry("write", lambda uri: stack.enter_context(self._store.drafting(uri)))

            def write(_: str, name: str, view: memoryview) -> None:
                self._store.write_draft(f"{draft}/{name}", view)

            name = ""
            for name, content in files:
                # A failed try may leave its frames, and so this view, to the garbage collector.
                with memoryview(content) as view:
                    self._retry("write", write, name, view)
                del content
            if draft != self.uri:
                self._retry("write", self._store.remove, name)
                self._retry("write", lambda uri: self._store.move(draft, uri, name))

    def is_published(self, seal: str) -> bool:
        """Whether this entry of `children` is no longer being published, and not being removed."""
        return self._retry("read", self._store.is_published, seal)

    def move_to(self, target: "Location", seal: str) -> None:
        """Rename this directory. If the target is already there, it is kept and this one goes."""
        self._retry("move", self._store.move, target.uri, seal)

    def remove(self, seal: str | None = None) -> None:
        """Delete the file or directory, so that none takes a half of it for the whole."""
        self._retry("remove", self._store.remove, seal)

    def remove_unpublished(self, names: str, seal: str) -> None:
        """Delete what interrupted `publish` calls left here; `names` is a pattern of their names.

        Nothing else may be writing.
        """
        self._retry("remove", self._store.remove_unpublished, names, seal)

    def append(self, data: bytes) -> None:
        """Only on a disk."""
        self._retry("write", lambda _: _DISK.append(str(self.local()), data))

    def objects(self, limit: int | None = None) -> list[Listed]:
        """Only in a bucket: the object of this name, or else all below it, up to `limit`."""
        return self._retry("list", self._buckets.files, limit)

    def tag(self) -> str:
        """Only in a bucket: a text that changes with the content."""
        return self._retry("read", self._buckets.describe).tag

    def read_range(self, start: int, size: int) -> bytes:
        return self._retry("read", self._store.read, range(start, start + size)) if size else b""

    def write_if(self, data: bytes, tag: str | None) -> str | None:
        """Only in a bucket: write if the object has that tag, or for None, if there is no object.

        Gives the new tag, or else None. A write whose answer was lost gives None too.
        """
        return self._retry("write", self._buckets.write_if, data, tag)

    def guard_changes(self, check: Callable[["Location"], None] | None) -> None:
        """Have this process call `check`, which may raise, before each change below here."""
        if check:
            _guards[f"{self}/"] = check
        else:
            _guards.pop(f"{self}/", None)

    @property
    def _store(self) -> Store:
        return _BUCKETS.get(self.uri.partition("://")[0], _DISK)

    @property
    def _buckets(self) -> Buckets:
        return _BUCKETS[self.uri.partition("://")[0]]

    def _try(self, action: Callable[..., T], *arguments: Any) -> T:
        """A signal in the middle of a request can empty an object, or spoil the client for good.

        So a request runs on a thread, which no signal reaches, and leaving waits for it.
        """
        if not self.is_remote or threading.current_thread() is not threading.main_thread():
            return action(self.uri, *arguments)
        with ThreadPoolExecutor(1) as shielded:
            return shielded.submit(action, self.uri, *arguments).result()

    def _retry(self, verb: str, action: Callable[..., T], *arguments: Any) -> T:
        started, failures, told = time.monotonic(), 0, not self.is_remote
        while True:
            for prefix, check in () if verb in _READING else list(_guards.items()):
                if self.uri.startswith(prefix):
                    check(self)
            try:
                result = self._try(action, *arguments)
                _given_up.discard(self._store)
                return result
            except OSError as error:
                if isinstance(error, FileNotFoundError) and verb in _READING:
                    raise
                delays, waited_s = self._store.retry_delays_s(error), time.monotonic() - started
                message = f"Cannot {verb} {self}: {self._store.explain(error)}"
            if self._store in _given_up:
                delays = delays[:_RETRIES_AFTER_GIVING_UP]
            # A server that is silent, rather than down, makes each try long.
            if failures >= len(delays) or (failures and waited_s > sum(delays)):
                if delays and self.is_remote:
                    _given_up.add(self._store)
                raise StorageError(message)
            if waited_s > _QUIET_S and not told:
                log.warning("%s Trying again for %.0f s.", message, sum(delays) - waited_s)
                told = True
            time.sleep(delays[failures])
            failures += 1


def require_sound_address(text: str) -> None:
    """An address is written to the config and the journal, so one with a secret is refused."""
    scheme = match[1].lower() if (match := re.match(r"([\w+]+):/", text)) else None
    if scheme in _BUCKETS and (_PASSWORD.match(text) or _ANY_OPTION.search(text)):
        raise ConfigError(
            f"A {scheme}:// address has credentials or options in it. Take them out, and set "
            f"{_CREDENTIALS[scheme]} in every node's environment instead."
        )
    if scheme and (_PASSWORD.match(text) or _SECRET_OPTION.search(text)):
        raise ConfigError(
            f"A {scheme}:// address has credentials in it, which would be stored with the run. "
            "Download the file and give its path, or use s3://BUCKET/PATH or gs://BUCKET/PATH "
            "with the credentials in every node's environment."
        )
    if re.match(r"(?i)(s3|gs):/(?!/)", text):
        raise ConfigError(
            f"{masked(text)} lacks a slash. Write it with two, and as text, not as a Path."
        )
    if re.match(r"(?i)(s3|gs)://(?![\w.-]+(/|$))", text):
        raise ConfigError(
            f"{masked(text)} does not begin with a bucket's name. Write s3://BUCKET/PATH or "
            "gs://BUCKET/PATH, and name a server of your own in AWS_ENDPOINT_URL."
        )


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=1) + "\n").encode()
