"""What Orchestra lends a source while it prepares: the cluster, and scratch space."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from orchestra.contract.inputs import InputFile
from orchestra.contract.notes import remembered
from orchestra.errors import InputError, StorageError
from orchestra.storage import Location

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Workspace:
    """The default one works in this process, so a source can be tried on its own."""

    valid_fraction: float = 0.0
    """`data.valid_fraction`."""
    _name: str = f"process-{os.getpid()}"
    _scratch: str | None = None
    _blocks: Location | None = None
    _map: Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The cluster stays with the driver.
        return Workspace, (self.valid_fraction, self._name, self._scratch, self._blocks)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`function` of each item, in order. From `pieces`, the cluster shares the work."""
        return list((self._map or map)(function, list(items)))

    def remember(self, file: InputFile, key: str, compute: Callable[[], bytes]) -> bytes:
        """What `compute` finds in a file. For a large one it runs once, until the file changes."""
        return remembered(self._blocks.parent, file, key, compute) if self._blocks else compute()

    def spill(self, key: str, write: Callable[[Path], object]) -> Path:
        """A directory on this node that `write` has filled, for input that cannot be entered.

        `write` runs once for each key on each node that asks. Spills are cleared afterwards.
        """
        from filelock import FileLock  # Slow to import, and settings are checked without it.

        root = self._root()
        done = root / xxhash.xxh3_128_hexdigest(key.encode(errors="surrogatepass"))
        if done.exists():
            return done
        partial = done.with_suffix(".partial")
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(done.with_suffix(".lock")):
                if not done.exists():
                    shutil.rmtree(partial, ignore_errors=True)
                    partial.mkdir()
                    write(partial)
                    partial.rename(done)
        except OSError as error:
            raise StorageError(
                f"Cannot spill {key} to {root}: {error}. "
                "Set cluster.scratch_dir to a writable directory with room."
            ) from None
        return done

    def require_space(self, size: int) -> None:
        """Refuse now if storage cannot hold blocks of about `size` bytes."""
        if self._blocks is None or (free := self._blocks.free_bytes()) is None:
            return
        written = sum(
            block.size()
            for split in ("train", "valid")
            for block in (self._blocks / split).children()
        )
        if size - written > free:
            raise InputError(
                f"The blocks need about {size / 1e9:,.2f} GB, but {self._blocks.parent} has "
                f"{free / 1e9:,.2f} GB free. Free some space, or set run.storage to a larger disk."
            )

    def _root(self) -> Path:
        return Path(self._scratch or tempfile.gettempdir()) / f"orchestra-spill-{self._name}"

    def _clear(self) -> None:
        shutil.rmtree(self._root(), ignore_errors=True)
