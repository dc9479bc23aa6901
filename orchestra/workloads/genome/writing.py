"""What the writers of scores and tracks share."""

import io
import os
import struct
import zlib
from pathlib import Path
from typing import Any, TextIO

from orchestra import InputError, InputFile, find_files

PARQUET = (".parquet", ".pq")
_BLOCK_BYTES = 0xFF00
_BLOCK_HEADER = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x06\0BC\x02\0"


def existing(name: str) -> InputFile | None:
    try:  # It may be in a bucket.
        return (
            find_files(name)[0]
            if "://" in name or os.path.isfile(Path(name).expanduser())
            else None
        )
    except InputError:
        return None


def open_text(path: Path, name: str) -> TextIO:
    """If `name` asks for gzip, it is bgzip's, which `tabix` can index."""
    if not name.lower().endswith((".gz", ".bgz")):
        return open(path, "w", encoding="utf-8", newline="")
    return io.TextIOWrapper(io.BufferedWriter(_Bgzf(path), _BLOCK_BYTES), "utf-8", newline="")


class _Bgzf(io.FileIO):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "w")

    def write(self, data: Any) -> int:
        data = data[:_BLOCK_BYTES]
        packed = zlib.compress(data, wbits=-15)
        sums = struct.pack("<II", zlib.crc32(data), len(data))
        block = _BLOCK_HEADER + struct.pack("<H", len(packed) + 25) + packed + sums
        while block:
            block = block[super().write(block) :]
        return len(data)

    def close(self) -> None:
        try:
            if not self.closed:
                self.write(b"")  # An empty block marks the end.
        finally:
            super().close()
