"""A text file's content, however it was compressed or encoded, and the limits on it."""

import codecs
import io
import json
import logging
import os
import re
from collections.abc import Callable, Generator, Iterator
from functools import lru_cache
from itertools import chain

from orchestra.errors import InputError

log = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 20
MAX_LINE_BYTES = 1 << 24
"""Unless a reader sets its own."""
MAX_EXPANSION = 500
ALWAYS_UNPACKED_BYTES = 1 << 28
"""Up to here any expansion is allowed: a chromosome may be all N."""

_READ_AHEAD = 1 << 20  # An unpacker may have read this much more than it has unpacked.
_NOT_TEXT = {
    b"PK\x03\x04": "is a ZIP archive or a workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is a workbook. Open it, and save it as CSV",
    b"\x1f\x8b": "is compressed twice. Unpack it once with `gunzip`",
}
_UNUSUAL = re.compile(rb"[\x80-\xff]{3,}|[\x81\x8d\x8f\x90\x9d]")
_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


def read_chunks(label: str, open_file: Callable[[], io.BufferedReader]) -> Generator[bytes]:
    try:
        with open_file() as stored:
            yield from _cut_at_lines(_narrowed(label, _unpacked(label, stored)))
    except EOFError:
        raise InputError(f"{label} is truncated. Download or compress it again.") from None
    except Exception as error:
        # Each unpacker has an `error` of its own, and they share no base.
        if not isinstance(error, OSError) and type(error).__module__.startswith(
            ("builtins", "orchestra")
        ):
            raise
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {label}: {reason}. Repair or remove it.") from None
        raise InputError(f"{label} is damaged: {error}. Download or compress it again.") from None


def read_lines(label: str, chunks: Iterator[bytes], max_bytes: int) -> Generator[str]:
    count = 0
    held = bytearray()  # A line may span many chunks.
    for chunk in chain(chunks, [b""]):
        if (at := chunk.find(0)) >= 0:
            raise InputError(
                f"{label}, line {count + len(chunk[: at + 1].splitlines())} is not text: it holds "
                "a zero byte. Check that this is the right file, and save it as UTF-8."
            )
        held += chunk
        if chunk[-1:] in b"\r\n" or len(held) > max_bytes:
            lines = _checked_lines(label, bytes(held), count, max_bytes)
            count += len(lines)
            held.clear()
            yield from lines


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
    lines = [line.replace(codecs.BOM_UTF8, b"").replace(b"\x1a", b"") for line in lines]
    others = {line: None for line in lines if line.decode(errors="ignore").encode() != line}
    # Given more, the library takes French or Finnish for noise, and misses a Russian word.
    if unusual := {line: runs for line in others if (runs := _UNUSUAL.findall(line))}:
        from charset_normalizer import from_bytes

        if not from_bytes(b" ".join(chain(*unusual.values())), cp_isolation=["cp1252"]):
            raise InputError(
                f"{label}, line {before + 1 + lines.index(next(iter(unusual)))} is in none of "
                "UTF-8, UTF-16 and Windows-1252. Save the file as UTF-8."
            )
    if others:
        _warn_of_code_page(label)
    return [line.decode("cp1252" if line in others else "utf-8", "replace") for line in lines]


@lru_cache(64)  # A file is read several times.
def _warn_of_code_page(label: str) -> None:
    """Nothing in their bytes tells the Latin code pages apart."""
    log.warning(
        f"{label} is not UTF-8, so it is read as Windows-1252 (Western European). "
        "If it is in another code page, such as Windows-1250, save it as UTF-8."
    )


def _unpacked(label: str, stored: io.BufferedReader) -> Iterator[bytes]:
    from xopen import xopen

    head = stored.read(16)
    if head[:4] == _BGZF_END[:4] and head[12:14] == b"BC":
        # BGZF that was cut between two blocks is still valid gzip; only its end marker tells.
        stored.seek(max(0, stored.seek(0, os.SEEK_END) - len(_BGZF_END)))
        if stored.read() != _BGZF_END:
            raise EOFError
    stored.seek(0)
    vars(stored.raw)["name"] = ""  # xopen would go by it, and browsers unpack without renaming.
    size = 0
    # What expands too much is held back, so that a bomb is refused before any of it is parsed.
    held: list[bytes] = []
    with xopen(stored, "rb", threads=0) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            size += len(chunk)
            held.append(chunk)
            is_large = size > ALWAYS_UNPACKED_BYTES
            if is_large and size > MAX_EXPANSION * stored.tell():
                raise InputError(
                    f"{label} unpacks to over {ALWAYS_UNPACKED_BYTES:,} bytes and over "
                    f"{MAX_EXPANSION} times its size. If it is the right file, unpack it yourself."
                )
            if (
                is_large
                or stream is stored
                or size <= MAX_EXPANSION * (stored.tell() - _READ_AHEAD)
            ):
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
    if (encoding := json.detect_encoding(first)).startswith("utf-8"):
        return chunks
    return map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))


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
