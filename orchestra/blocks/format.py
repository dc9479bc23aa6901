"""One block: an uncompressed Arrow IPC file of scalar and fixed-size list columns."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from orchestra.errors import DamagedBlockError, InputError
from orchestra.storage import Bytes, Location
from orchestra.storage.cache import node_cache
from orchestra.storage.documents import Positive, Rule

SPLITS = ("train", "valid")
BLOCK_BYTES = 16 << 20
_BLOCK_FILE = Rule(
    "a block's name", re.compile(r"([\w-]{1,200}/)?(train|valid)/[\w-]{1,200}\.arrow").fullmatch
)


@dataclass(frozen=True)
class Column:
    name: str
    dtype: str
    shape: tuple[Positive, ...] = ()
    origin: bool = False
    __required_keys__ = ("shape", "origin")

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{list(self.shape) if self.shape else ''}"

    @property
    def row_bytes(self) -> int:
        return 0 if self.origin else math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Block:
    file: Annotated[str, _BLOCK_FILE]
    rows: Positive
    size: Positive
    checksum: str
    piece: int

    def place(self, directory: Location) -> Location:
        """A mixture's blocks lie in its sources' directories, which are beside its own."""
        return (directory.parent if self.file.count("/") > 1 else directory) / self.file


def checksum(data: Bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def encode(columns: Mapping[str, NDArray[Any]], origin: Mapping[str, pa.Array]) -> memoryview:
    arrays = {}
    for name, values in columns.items():
        # Arrow packs booleans into bits, which cannot be mapped as an array.
        flat = pa.array(values.reshape(-1).view(np.uint8 if values.dtype == bool else values.dtype))
        width = math.prod(values.shape[1:])
        arrays[name] = pa.FixedSizeListArray.from_arrays(flat, width) if values.ndim > 1 else flat
    batch = pa.record_batch({**arrays, **origin})
    buffer = pa.allocate_buffer(_write(batch, pa.MockOutputStream()).size())
    _write(batch, pa.FixedSizeBufferWriter(buffer))
    return memoryview(buffer).cast("B")


def _write(batch: pa.RecordBatch, sink: pa.NativeFile) -> pa.NativeFile:
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink


def open_block(directory: Location, block: Block, verify: bool = True) -> pa.RecordBatch:
    """Map a block without copying it. One from a bucket takes room until it is let go."""
    with local_copy(directory, block) as path, pa.memory_map(str(path)) as file:
        content = file.read_buffer()
    if verify:
        try:
            _require_intact(directory, block, memoryview(content))
        except DamagedBlockError:
            if directory.is_remote:
                node_cache().discard(cache_key(block))
            raise
    _require_plain_types(directory, block, memoryview(content))
    batch = pa.ipc.open_file(content).get_batch(0)
    if batch.num_rows != block.rows:
        message = f"The block {block.place(directory)} does not have the rows that are listed."
        raise DamagedBlockError(message, block.file)
    return batch


@contextmanager
def local_copy(directory: Location, block: Block) -> Iterator[Path]:
    """The block's own file, or its entry in the node's cache."""
    location = block.place(directory)

    def fetch(file: BinaryIO) -> None:
        _require_intact(directory, block, content := location.read_bytes())
        file.write(content)

    try:
        if location.is_remote:
            with node_cache().holding(cache_key(block), block.size, fetch) as path:
                yield path
        else:
            yield location.local()
    except FileNotFoundError:
        raise DamagedBlockError(f"The block {location} is missing.", block.file) from None


def cache_key(block: Block) -> str:
    """By content. It is hashed again, since a manifest may hold any text."""
    return f"{checksum(block.checksum.encode())}.arrow"


def _require_intact(directory: Location, block: Block, content: Bytes) -> None:
    if checksum(content) != block.checksum:
        message = f"The block {block.place(directory)} does not match its checksum."
        raise DamagedBlockError(message, block.file)


def _require_plain_types(directory: Location, block: Block, content: memoryview) -> None:
    """Reading an extension type runs its code, which may unpickle. The footer has the schema."""
    footer_size = int.from_bytes(content[-10:-6], "little")
    if b"ARROW:extension:" in bytes(content[-10 - footer_size :]):
        message = f"The block {block.place(directory)} has an Arrow extension type, so is not ours."
        raise DamagedBlockError(message, block.file)


def batch_columns(
    batch: pa.RecordBatch, columns: Sequence[Column], directory: Location
) -> dict[str, NDArray[Any]]:
    """Views of the columns that enter a batch."""
    with suppress(AttributeError, TypeError, ValueError):
        if {column.name for column in columns} <= set(batch.schema.names):
            return {column.name: _view(batch, column) for column in columns if not column.origin}
    raise InputError(
        f"{directory}/manifest.json is damaged: the blocks' columns have other names, types or "
        "shapes. Delete it and prepare again."
    )


def _view(batch: pa.RecordBatch, column: Column) -> NDArray[Any]:
    values = batch[column.name].flatten() if column.shape else batch[column.name]
    view: NDArray[Any] = values.to_numpy().view(column.dtype)
    return view.reshape(batch.num_rows, *column.shape)
