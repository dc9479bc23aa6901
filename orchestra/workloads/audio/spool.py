"""An array that grows in memory while it is small, and then on disk."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from orchestra import StorageError

MEMORY_BYTES = 16 << 20
Scratch = Callable[[], Path]
"""Gives a directory on this node, when one is first needed."""


class Spool:
    """float32 values: append them all, then read any range. Its file goes when it is closed."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._file: IO[bytes] = io.BytesIO()
        self.size = 0

    def append(self, values: NDArray[np.float32]) -> None:
        self.size += values.size
        with _explained():
            if isinstance(self._file, io.BytesIO) and self.size * 4 > MEMORY_BYTES:
                held = self._file.getvalue()
                self._file = tempfile.TemporaryFile(dir=self._scratch())  # noqa: SIM115
                self._file.write(held)
            self._file.write(values.data)

    def read_into(self, out: NDArray[np.float32], first: int) -> None:
        file: Any = self._file
        with _explained():
            file.seek(first * 4)
            file.readinto(out.data)

    def chunks(self, start: int, stop: int, size: int) -> Iterator[NDArray[np.float32]]:
        for first in range(start, stop, size):
            self.read_into(values := np.empty(min(size, stop - first), np.float32), first)
            yield values

    def close(self) -> None:
        with _explained():
            self._file.close()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot keep a long recording in scratch space: {error.strerror}. "
            "Set cluster.scratch_dir to a writable directory with room."
        ) from None
