"""What a kind of storage must do. `Location` adds the retries and the messages."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from orchestra.storage.client import Listed

LINK = "link"
"""The tag of a link, or of anything else that is neither a file nor a directory."""
Bytes = bytes | memoryview
PARTIAL = ".partial-"


def partial_name() -> str:
    """For what is not whole yet. Listings leave it out."""
    return f"{PARTIAL}{secrets.token_hex(6)}"


class Store(ABC):
    """Failures are `OSError`s, and every method may be called again after one."""

    @abstractmethod
    def retry_delays_s(self, error: OSError) -> Sequence[float]:
        """None at all for what waiting does not cure."""

    @abstractmethod
    def explain(self, error: OSError) -> str:
        """The cause and the remedy."""

    @abstractmethod
    def exists(self, uri: str) -> bool: ...

    @abstractmethod
    def size(self, uri: str) -> int: ...

    @abstractmethod
    def free_bytes(self, uri: str) -> int | None: ...

    @abstractmethod
    def names(self, uri: str) -> list[str]:
        """Partial ones too."""

    @abstractmethod
    def files(self, uri: str) -> list[Listed]:
        """The file of that name, or else all below it. A link is not followed, and has LINK."""

    @abstractmethod
    def read(self, uri: str, span: range | None = None) -> bytes: ...

    @abstractmethod
    def write(self, uri: str, data: Bytes, durable: bool) -> None: ...

    @abstractmethod
    def staging(self, uri: str) -> AbstractContextManager[Path]:
        """A free path from which `take` is cheap. What is left there is deleted."""

    @abstractmethod
    def take(self, uri: str, staged: Path) -> None: ...

    @abstractmethod
    def drafting(self, uri: str) -> AbstractContextManager[str]:
        """The directory to write in, so that nobody takes a part of it for the whole of `uri`."""

    @abstractmethod
    def write_draft(self, uri: str, data: Bytes) -> None: ...

    @abstractmethod
    def is_published(self, uri: str, seal: str) -> bool: ...

    @abstractmethod
    def move(self, uri: str, target: str, seal: str) -> None: ...

    @abstractmethod
    def remove(self, uri: str, seal: str | None) -> None: ...

    @abstractmethod
    def remove_unpublished(self, uri: str, names: str, seal: str) -> None: ...
