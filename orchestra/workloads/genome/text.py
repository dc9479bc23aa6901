"""Reading a text file in blocks, however it was compressed or encoded."""

import bz2
import codecs
import gzip
import lzma
import os
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from typing import Any

from orchestra import InputError, InputFile

CHUNK = 1 << 20

_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_UNREADABLE = {
    b"PK\x03\x04": "is a ZIP archive or a spreadsheet. Extract the text file, and give that",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it with `zstd -d`",
    b"\x43\x27\x41\x1a": "is a 2bit file. Convert it with `twoBitToFa`",
    b"\x1f\x8b": "is compressed twice. Unpack it once with `gunzip`",
}
_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


def is_verbatim(file: InputFile) -> bool:
    """Whether `blocks` gives the bytes as they lie on disk."""
    head = _head(file)
    return not head.startswith(tuple(_OPENERS)) and not _wide_encoding(head)


def blocks(file: InputFile) -> Generator[bytes, None, None]:
    """The file's text. A block ends with a line, unless that line is longer than `CHUNK`."""
    rest = b""
    for chunk in _chunks(file):
        text = rest + chunk
        end = text.rfind(b"\n") + 1
        end = max(end, text.rfind(b"\r", end, -1) + 1)  # The last byte may be half a CRLF.
        if not end and len(text) > CHUNK:
            end = len(text)
        if end:
            yield text[:end]
        rest = text[end:]
    if rest:
        yield rest


def line_at(file: InputFile, offset: int) -> int:
    """The number of the line that holds this byte of `blocks`."""
    line = 1
    for block in blocks(file):
        before = block[:offset]
        line += before.count(b"\n") + before.count(b"\r") - before.count(b"\r\n")
        if (offset := offset - len(block)) <= 0:
            break
    return line


def decode(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("cp1252", errors="replace")


def _chunks(file: InputFile) -> Iterator[bytes]:
    head = _head(file)
    opener = next((_OPENERS[magic] for magic in _OPENERS if head.startswith(magic)), nullcontext)
    try:
        if head[:4] == _BGZF_END[:4] and head[12:14] == b"BC":
            _require_bgzf_end(file)
        with file.open() as raw, opener(raw) as stream:
            chunk = stream.read(max(CHUNK, 4))
            for magic, problem in _UNREADABLE.items():
                if chunk.startswith(magic):
                    raise InputError(f"{file} {problem}.")
            encoding = _wide_encoding(chunk)
            decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
            while chunk:
                yield decoder.decode(chunk).encode() if decoder else chunk
                chunk = stream.read(CHUNK)
    except EOFError:
        raise InputError(f"{file} is truncated. Download or compress it again.") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{file} is damaged: {error}. Download or compress it again.") from None


def _require_bgzf_end(file: InputFile) -> None:
    """BGZF that was cut between two blocks is still valid gzip; only its end marker tells."""
    with file.open() as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - len(_BGZF_END)))
        if stream.read() != _BGZF_END:
            raise EOFError


def _head(file: InputFile) -> bytes:
    try:
        with file.open() as stream:
            return stream.read(16)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Repair or remove it.") from None


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = "".join("x" if byte else "0" for byte in head[:4])
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros)
