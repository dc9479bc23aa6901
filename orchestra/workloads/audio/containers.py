"""Finding all the audio in a file whose headers would make libsndfile stop early."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

ID3V1_BYTES = 128
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
# A RIFF chunk's name, perhaps after a byte of padding, or an ID3 tag.
_AFTER_WAV_DATA = re.compile(rb"\0?(?:([ -~]{4})(....)|ID3|TAG)", re.DOTALL)
# Some encoders count a frame or two short.
_MP3_SLACK = 3000
_MAX_WAV_CHUNKS = 1000
# Less than this after a WAV's samples is taken for a writer's padding.
_WAV_SLACK = 512


@dataclass(frozen=True)
class Part:
    """A range of bytes that libsndfile can decode as one file."""

    start: int
    stop: int
    wrong_size_at: int | None = None
    """Where a WAV understates the size of its samples."""
    length_is_guess: bool = False
    """An MP3 with no Xing frame."""


class PartFile:
    """A part as a file object for soundfile. It claims to be `stretch` times its size."""

    def __init__(self, file: BinaryIO, part: Part, stretch: int = 1) -> None:
        self._file, self._part, self._stretch = file, part, stretch
        self._position = 0
        self.size = part.stop - part.start
        self.failed = False

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size * self._stretch)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position > self.size and self._stretch > 1:
            data = bytes(len(buffer))  # The decoder looks for a tag at the claimed end.
        else:
            data = self._read(self._part.start + self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read(self, at: int, count: int) -> bytes:
        try:
            data = _peek(self._file, at, max(0, min(count, self._part.stop - at)))
        except OSError:  # It cannot be raised through the C library that called.
            self.failed = True
            return b""
        field = self._part.wrong_size_at
        if field is not None and at <= field <= at + len(data) - 4:
            # This size stands for "to the end of the file".
            return data[: field - at] + b"\xff" * 4 + data[field - at + 4 :]
        return data


def find_parts(file: BinaryIO, start: int, stop: int) -> list[Part]:
    """One part for a sound file; several for MP3s or Oggs that were joined end to end."""
    head = _peek(file, start, 12)
    if head.startswith(b"RIFF") and head.endswith(b"WAVE"):
        return [Part(start, stop, wrong_size_at=_understated_wav_size(file, start, stop))]
    parts = _ogg_links if head.startswith(b"OggS") else _mp3_streams
    return list(parts(file, start, stop)) or [Part(start, stop)]


def _peek(file: BinaryIO, at: int, count: int) -> bytes:
    file.seek(at)
    return file.read(count)


def _understated_wav_size(file: BinaryIO, start: int, stop: int) -> int | None:
    """A recorder that loses power leaves the size at zero, or at its last update."""
    at = start + 12
    for _ in range(_MAX_WAV_CHUNKS):
        if len(header := _peek(file, at, 8)) < 8:
            break
        size = int.from_bytes(header[4:], "little")
        end = at + 8 + size
        if header.startswith(b"data"):
            if stop - end <= (_WAV_SLACK if size else 0):
                return None
            after = _AFTER_WAV_DATA.match(_peek(file, end, 9))
            if after and int.from_bytes(after[2] or b"", "little") <= stop - end:
                return None
            return at + 4
        at = end + size % 2
    return None


def _ogg_links(file: BinaryIO, start: int, stop: int) -> Iterator[Part]:
    at, in_headers = start, True
    while at < stop and len(page := _peek(file, at, 27 + 255)) >= 27 and page.startswith(b"OggS"):
        begins_stream = bool(page[5] & 2)
        if begins_stream and not in_headers:
            yield Part(start, at)
            start = at
        in_headers = begins_stream
        at += 27 + page[26] + sum(page[27 : 27 + page[26]])
    yield Part(start, stop)


def _mp3_streams(file: BinaryIO, start: int, stop: int) -> Iterator[Part]:
    while start < stop:
        head = _peek(file, start, 64)
        if head.startswith(b"ID3") and len(head) >= 10:
            size = sum(
                byte << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=True)
            )
            start += size + (20 if head[5] & 16 else 10)
        elif head.startswith(b"TAG"):
            start += ID3V1_BYTES
        elif not _MP3_FRAME.match(head):
            return
        # A Xing frame that gives both the number of frames and of bytes.
        elif xing := re.search(
            rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", head, re.DOTALL
        ):
            end = start + max(int.from_bytes(xing[1]), len(head))
            follows = re.match(rb"ID3|TAG|" + _MP3_FRAME.pattern, _peek(file, end, 3))
            if not follows or stop - end < _MP3_SLACK:
                end = stop  # Nothing follows, or the count is wrong.
            yield Part(start, end)
            start = end
        else:
            yield Part(start, stop, length_is_guess=True)
            return
