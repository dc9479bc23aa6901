"""A text file's content, however it was compressed or encoded, and the limits on it."""

import bz2
import codecs
import gzip
import lzma
import os
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any, BinaryIO

from orchestra.errors import InputError

CHUNK_BYTES = 1 << 20
MAX_LINE_BYTES = 1 << 24
"""Unless a reader sets its own."""
MAX_EXPANSION = 500
ALWAYS_UNPACKED_BYTES = 1 << 28
"""Up to here any expansion is allowed: a chromosome may be all N."""

_READ_AHEAD = 1 << 17  # An unpacker may have read this much more than it has unpacked.
_UNPACKERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    b"PK\x03\x04": "is a ZIP archive or a workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is a workbook. Open it, and save it as CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it with `zstd -d`",
    b"\x1f\x8b": "is compressed twice. Unpack it once with `gunzip`",
}
# Its five unassigned bytes keep their numbers, so a name in any other code page loses nothing.
_WINDOWS_1252 = {n: bytes([n]).decode("cp1252", "ignore") or n for n in range(0x80, 0xA0)}
_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


def read_chunks(label: str, open_file: Callable[[], BinaryIO]) -> Generator[bytes, None, None]:
    try:
        with open_file() as stored:
            yield from _cut_at_lines(_narrowed(label, _unpacked(label, stored)))
    except EOFError:
        raise InputError(f"{label} is truncated. Download or compress it again.") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {label}: {reason}. Repair or remove it.") from None
        raise InputError(f"{label} is damaged: {error}. Download or compress it again.") from None


def read_lines(label: str, chunks: Iterator[bytes], max_bytes: int) -> Generator[str, None, None]:
    count = 0
    held = bytearray()  # A line may span many chunks.
    for chunk in chunks:
        if (at := chunk.find(0)) >= 0:
            raise InputError(
                f"{label}, line {count + len(chunk[: at + 1].splitlines())} is not text: it holds "
                "a zero byte. Check that this is the right file, and save it as UTF-8."
            )
        held += chunk
        if chunk.endswith((b"\n", b"\r")) or len(held) > max_bytes:
            lines = _checked_lines(label, bytes(held), count, max_bytes)
            count += len(lines)
            held.clear()
            yield from lines
    yield from _checked_lines(label, bytes(held), count, max_bytes)


def _checked_lines(label: str, chunk: bytes, before: int, max_bytes: int) -> list[str]:
    lines = chunk.splitlines()
    for number, line in enumerate(lines if len(chunk) > max_bytes else (), before + 1):
        if len(line) > max_bytes:
            raise InputError(
                f"{label}, line {number} is longer than {max_bytes:,} bytes. "
                "Check that this is the right file, and that it has its line breaks."
            )
    if chunk.isascii() and b"\x1a" not in chunk:
        return list(map(bytes.decode, lines))
    # Files that were joined have byte-order marks inside, and DOS ended a file with Ctrl-Z.
    return [_decoded(line.replace(codecs.BOM_UTF8, b"").replace(b"\x1a", b"")) for line in lines]


def _decoded(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("latin-1").translate(_WINDOWS_1252)


def _unpacked(label: str, stored: BinaryIO) -> Iterator[bytes]:
    head = stored.read(16)
    if head[:4] == _BGZF_END[:4] and head[12:14] == b"BC":
        # BGZF that was cut between two blocks is still valid gzip; only its end marker tells.
        stored.seek(max(0, stored.seek(0, os.SEEK_END) - len(_BGZF_END)))
        if stored.read() != _BGZF_END:
            raise EOFError
    stored.seek(0)
    unpack = next((_UNPACKERS[key] for key in _UNPACKERS if head.startswith(key)), nullcontext)
    size = 0
    # What expands too much is held back, so that a bomb is refused before any of it is parsed.
    held: list[bytes] = []
    with unpack(stored) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            size += len(chunk)
            held.append(chunk)
            is_large = size > ALWAYS_UNPACKED_BYTES
            if is_large and size > MAX_EXPANSION * stored.tell():
                raise InputError(
                    f"{label} unpacks to over {ALWAYS_UNPACKED_BYTES:,} bytes and over "
                    f"{MAX_EXPANSION} times its size. If it is the right file, unpack it yourself."
                )
            if is_large or size <= MAX_EXPANSION * (stored.tell() - _READ_AHEAD):
                yield from held
                held.clear()
    yield from held


def _narrowed(label: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """UTF-16 and UTF-32 become UTF-8."""
    first = next(chunks, b"")
    for magic, problem in _NOT_TEXT.items():
        if first.startswith(magic):
            raise InputError(f"{label} {problem}.")
    chunks = chain([first], chunks)
    if encoding := _wide_encoding(first):
        return map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))
    return chunks


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = "".join("x" if byte else "0" for byte in start[:4])
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros)


def _cut_at_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        text = rest + chunk
        end = text.rfind(b"\n") + 1
        end = max(end, text.rfind(b"\r", end, -1) + 1)  # The last byte may be half a CRLF.
        if not end and len(text) > CHUNK_BYTES:
            end = len(text.removesuffix(b"\r"))
        if end:
            yield text[:end]
        rest = text[end:]
    if rest:
        yield rest
