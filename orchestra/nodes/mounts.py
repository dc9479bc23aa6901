"""Whether a node sees the driver's storage and input. Equal paths prove nothing."""

import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from orchestra.errors import StorageError
from orchestra.storage import Location

# A network file system may go on saying for a moment that a new file is missing.
_RETRY_DELAYS_S = (0.05, 0.2, 0.75, 2.0)


class OtherStorageError(Exception):
    """The path leads somewhere else than it does on the driver."""


@dataclass(frozen=True)
class Token:
    """A fresh secret under a fresh name, so that no leftover can pass for it."""

    directory: Location
    secret: bytes

    @classmethod
    def new(cls, storage: Location) -> "Token":
        return cls(storage / f".check-{secrets.token_hex(8)}", secrets.token_bytes(16))

    def offer(self) -> None:
        (self.directory / "token").write_bytes(self.secret, durable=False)

    def reply(self, node: str) -> int | None:
        """On the node: read it, and answer as a checkpoint is written. Gives the free bytes."""
        self._require(self.directory / "token", "what the driver wrote is not there on the node")
        (self.directory / node).publish([("reply", self.secret)])
        return self.directory.free_bytes()

    def confirm(self, node: str) -> None:
        self._require(self.directory / node / "reply", "the driver cannot see what the node wrote")
        (self.directory / node).remove()  # A run must be able to delete its old checkpoints.

    def withdraw(self) -> None:
        with suppress(OSError, StorageError):
            self.directory.remove()

    def _require(self, file: Location, otherwise: str) -> None:
        for delay in (0, *_RETRY_DELAYS_S):
            time.sleep(delay)
            with suppress(FileNotFoundError):
                if file.read_bytes() == self.secret:
                    return
        raise OtherStorageError(otherwise)


def compare_input(sizes: Mapping[str, int]) -> None:
    """On the node. Files are opened, but nothing is read."""
    for path, expected in sizes.items():
        if (found := _readable_size(Location(path))) != expected:
            raise OtherStorageError(
                f"{path} has {found:,} bytes on the node and {expected:,} on the driver"
            )


def _readable_size(location: Location) -> int:
    if location.is_remote:
        return location.size()
    with location.local().open("rb") as file:
        return os.fstat(file.fileno()).st_size
