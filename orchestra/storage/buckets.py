"""Storage in a bucket, with no rename and no append.

An object appears whole. A directory counts once its seal, the file that is written last and
removed first, is there. A directory's own existence proves nothing: clients leave markers.
"""

import errno
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestra.storage.clients import REMEDIES, client, without_secrets
from orchestra.storage.store import Bytes, Store

RETRY_DELAYS_S = (0.2, 0.5, 1.0, 2.0, *[4.0] * 44)
_PART_BYTES = 16 << 20
_REFUSED = re.compile(
    "ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_BUCKET|PERMISSION_DENIED"
    r"|UNAUTHENTICATED|INVALID_ARGUMENT|HTTP status (301|400|401|403|404)|Bucket '.*' not found"
)


@dataclass(frozen=True)
class Listed:
    uri: str
    size: int
    modified_ns: int


class Buckets(Store):
    def __init__(self, scheme: str) -> None:
        self._scheme = scheme

    def retry_delays_s(self, error: OSError) -> Sequence[float]:
        final = isinstance(error, FileNotFoundError) or _REFUSED.search(str(error))
        return () if final else RETRY_DELAYS_S

    def explain(self, error: OSError) -> str:
        return f"{without_secrets(str(error)).rstrip('. ')}. {REMEDIES[self._scheme]}"

    def exists(self, uri: str) -> bool:
        return bool(self.files(uri))

    def size(self, uri: str) -> int:
        if not (info := self._info(uri)).is_file:
            raise _missing(uri)
        return int(info.size)

    def free_bytes(self, uri: str) -> None:
        return None

    def names(self, uri: str) -> list[str]:
        # pyarrow's GCS client passes over a directory that has no marker, unless it goes deep.
        path, found = self._split(uri)[1], self._list(uri, recursive=self._scheme == "gs")
        return list({info.path.removeprefix(f"{path}/").partition("/")[0] for info in found} - {""})

    def files(self, uri: str) -> list[Listed]:
        """The object of that name, or else all below it."""
        found = [info] if (info := self._info(uri)).is_file else self._list(uri, recursive=True)
        return [
            Listed(f"{self._scheme}://{info.path}", info.size, info.mtime_ns or 0)
            for info in found
            if info.is_file
        ]

    def tag(self, uri: str) -> str:
        """What the server changes with the content."""
        with self._reading(uri) as file:
            metadata = file.metadata()
        return repr(metadata.get("ETag") or metadata.get("etag"))

    def read(self, uri: str) -> bytes:
        with self._reading(uri) as file:
            return bytes(file.read())

    def read_range(self, uri: str, start: int, size: int) -> bytes:
        with self._reading(uri) as file:
            return bytes(file.read_at(size, start))

    def write(self, uri: str, data: Bytes, durable: bool) -> None:
        self._upload(uri, lambda stream: stream.write(data))

    @contextmanager
    def staging(self, uri: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="orchestra-") as directory:
            yield Path(directory, "staged")

    def take(self, uri: str, staged: Path) -> None:
        with staged.open("rb") as file:
            self._upload(uri, lambda stream: shutil.copyfileobj(file, stream, _PART_BYTES))

    def publish(self, uri: str, files: Sequence[tuple[str, Bytes]]) -> None:
        self.remove(uri, files[-1][0])
        for name, data in files:
            self.write(f"{uri}/{name}", data, durable=True)

    def is_published(self, uri: str, seal: str) -> bool:
        return bool(self._info(f"{uri}/{seal}").is_file)

    def move(self, uri: str, target: str, seal: str) -> None:
        if not self.is_published(target, seal):
            system, path = self._split(uri)
            names = [file.uri.removeprefix(f"{uri}/") for file in self.files(uri)]
            for name in sorted(names, key=lambda name: name == seal):
                system.copy_file(f"{path}/{name}", f"{self._split(target)[1]}/{name}")
        self.remove(uri, seal)

    def remove(self, uri: str, seal: str | None) -> None:
        if seal:
            self.remove(f"{uri}/{seal}", None)
        (system, path), info = self._split(uri), self._info(uri)
        with suppress(FileNotFoundError):
            if info.is_file:
                system.delete_file(path)
            elif info.type.name == "Directory":
                system.delete_dir(path)

    def remove_unpublished(self, uri: str, names: str, seal: str) -> None:
        for entry in (f"{uri}/{name}" for name in self.names(uri) if re.fullmatch(names, name)):
            if not self._info(entry).is_file and not self.is_published(entry, seal):
                self.remove(entry, None)

    def _split(self, uri: str) -> tuple[Any, str]:
        path = uri.partition("://")[2]
        return client(self._scheme, path.partition("/")[0]), path

    def _info(self, uri: str) -> Any:
        system, path = self._split(uri)
        return system.get_file_info(path)

    def _list(self, uri: str, recursive: bool) -> list[Any]:
        from pyarrow.fs import FileSelector

        system, path = self._split(uri)
        return list(system.get_file_info(FileSelector(path, True, recursive)))

    @contextmanager
    def _reading(self, uri: str) -> Iterator[Any]:
        system, path = self._split(uri)
        try:
            with system.open_input_file(path) as file:
                yield file
        except FileNotFoundError:
            raise _missing(uri) from None

    def _upload(self, uri: str, fill: Callable[[Any], object]) -> None:
        """pyarrow cannot abandon an upload: a dropped one replaces the object with what it has.

        So it runs on a thread, where no signal can interrupt it, and leaving waits for that.
        """
        system, path = self._split(uri)

        def upload() -> None:
            stream = system.open_output_stream(path, compression=None)
            try:
                fill(stream)
            except OSError:
                with suppress(OSError):
                    stream.close()
                    system.delete_file(path)
                raise
            stream.close()

        if threading.current_thread() is not threading.main_thread():
            return upload()
        with ThreadPoolExecutor(1) as shielded:
            shielded.submit(upload).result()


def _missing(uri: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such object", uri)
