"""What a kind of storage must do. `Location` adds the retries and the messages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

Bytes = bytes | memoryview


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
    def names(self, uri: str) -> list[str]: ...

    @abstractmethod
    def read(self, uri: str) -> bytes: ...

    @abstractmethod
    def write(self, uri: str, data: Bytes, durable: bool) -> None: ...

    @abstractmethod
    def staging(self, uri: str) -> AbstractContextManager[Path]:
        """A free path from which `take` is cheap. What is left there is deleted."""

    @abstractmethod
    def take(self, uri: str, staged: Path) -> None: ...

    @abstractmethod
    def publish(self, uri: str, files: Sequence[tuple[str, Bytes]]) -> None: ...

    @abstractmethod
    def is_published(self, uri: str, seal: str) -> bool: ...

    @abstractmethod
    def move(self, uri: str, target: str, seal: str) -> None: ...

    @abstractmethod
    def remove(self, uri: str, seal: str | None) -> None: ...

    @abstractmethod
    def remove_unpublished(self, uri: str, names: str, seal: str) -> None: ...
