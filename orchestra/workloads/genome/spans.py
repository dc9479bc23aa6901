"""A large plain FASTA file as spans of whole contigs, so that tasks can share its scan."""

import io
from dataclasses import dataclass
from typing import Any

from orchestra import InputError, InputFile

SPAN_BYTES = 1 << 28
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Span(InputFile):
    """The bytes from `start` to `stop`. `size` is the whole file's, as a bucket's stream needs."""

    start: int = 0
    stop: int = 0

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Window(super().open(), self.start, self.stop))


def span_from(file: InputFile, first: int) -> Span:
    """The contigs whose '>' begins a line in the `SPAN_BYTES` from `first`. There may be none."""
    last = min(file.size, first + SPAN_BYTES)
    try:
        with file.open() as stream:
            start = first and _next_header(stream, first, last)
            stop = _next_header(stream, last, file.size) if start < last else last
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error}. Every node must see the file.") from None
    return Span(file.uri, file.name, file.size, start=start, stop=stop)


def _next_header(stream: io.BufferedReader, first: int, last: int) -> int:
    for at in range(first, last, _READ_BYTES):
        stream.seek(at - 1)
        text = stream.read(1 + min(_READ_BYTES, last - at))
        # One byte is found much faster than two.
        if b">" in text and (found := text.find(b"\n>")) >= 0:
            return at + found
    return last


class _Window(io.RawIOBase):
    def __init__(self, stream: io.BufferedReader, start: int, stop: int) -> None:
        self._stream, self._start, self._stop = stream, start, stop
        stream.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto(memoryview(buffer)[: max(0, self._stop - self._stream.tell())])

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = self._start, self._stream.tell(), self._stop
        return self._stream.seek(origin[whence] + offset) - self._start

    def close(self) -> None:
        self._stream.close()
        super().close()
