"""What a service's client must do for one bucket."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import BinaryIO

PART_BYTES = 8 << 20
SILENCE_S = 20.0
_REFUSALS = {301, 400, 401, 403, 405, 413, 416, 501}


@dataclass(frozen=True)
class Listed:
    uri: str
    size: int
    modified_ns: int
    tag: str = ""
    """What the server changes with the content. On a disk, it is what hard links share."""
    names: int = 1
    """On a disk, its hard links."""


class Client(ABC):
    """It raises its library's own errors, which `translate` knows."""

    @abstractmethod
    def __init__(self, bucket: str, endpoint: str | None) -> None: ...

    @staticmethod
    @abstractmethod
    def translate(error: Exception) -> OSError | None:
        """A `PermissionError` for what waiting does not cure. None if it is not the library's."""

    @abstractmethod
    def describe(self, key: str) -> Listed: ...

    @abstractmethod
    def objects(self, prefix: str) -> Iterator[Listed]:
        """In the order of their keys. A page is asked for only when it is reached."""

    @abstractmethod
    def entries(self, prefix: str) -> Iterator[str]:
        """The keys with that prefix, each cut after its next slash."""

    @abstractmethod
    def read(self, key: str, span: range | None) -> bytes: ...

    @abstractmethod
    def write(self, key: str, file: BinaryIO, size: int) -> None:
        """A large file goes in parts, of which few are in memory, and each is retried alone."""

    @abstractmethod
    def write_if(self, key: str, data: bytes, tag: str | None) -> str | None: ...

    @abstractmethod
    def copy(self, key: str, target: str) -> None: ...

    @abstractmethod
    def delete(self, key: str) -> None: ...


def http_error(status: int, message: str) -> OSError:
    if status == 404:
        return FileNotFoundError(errno.ENOENT, message)
    return (PermissionError if status in _REFUSALS else OSError)(message)


def nanoseconds(moment: datetime) -> int:
    return (moment - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1) * 1000
