"""Finished pieces: those of an interrupted preparation, and those that an earlier input shares."""

import os
import zlib
from contextlib import suppress
from dataclasses import asdict, replace

from safetensors import SafetensorError

from orchestra.blocks.format import Block
from orchestra.blocks.piece import Receipt
from orchestra.blocks.trees import from_bytes, to_bytes
from orchestra.contract.notes import read_note, write_note
from orchestra.storage import Location
from orchestra.storage.documents import conform

FOLDER = "pieces"


def finished(directory: Location, index: int, by_content: bool) -> Receipt | None:
    with suppress(FileNotFoundError, KeyError, SafetensorError, ValueError, zlib.error):
        receipt = conform(Receipt, from_bytes(_place(directory, index, by_content).read_bytes()))
        if all(block.place(directory).size() == block.size for block in receipt.blocks):
            return receipt
    return None


def keep(
    directory: Location, index: int, by_content: bool, receipt: Receipt, key: str | None
) -> None:
    """With a `key`, a preparation of other input that has this piece will find it."""
    content = to_bytes(asdict(receipt), "totals")
    _place(directory, index, by_content).write_bytes(content, durable=False)
    if key:
        write_note(directory.parent, key, f"{directory.name} {index}".encode())


def taken_over(directory: Location, index: int, by_content: bool, key: str) -> Receipt | None:
    """The piece's blocks from where they were last made, under the names that they have here."""
    with suppress(FileNotFoundError, ValueError):
        name, number = (read_note(directory.parent, key) or b"").decode().split()
        earlier = directory.parent / os.path.basename(name)
        receipt = finished(earlier, int(number), by_content)
        if receipt and not (receipt.by_position and int(number) != index):
            blocks = [_renumbered(block, index) for block in receipt.blocks]
            for old, new in zip(receipt.blocks, blocks, strict=True):
                _share(old.place(earlier), new.place(directory))
            return replace(receipt, blocks=blocks)
    return None


def _place(directory: Location, index: int, by_content: bool) -> Location:
    return directory / f"{FOLDER}/{index:06d}{'-by-content' * by_content}"


def _renumbered(block: Block, index: int) -> Block:
    file = block.file.replace(f"/{block.piece:06d}-", f"/{index:06d}-")
    return replace(block, file=file, piece=index)


def _share(old: Location, new: Location) -> None:
    """A hard link takes no room, and either directory can be deleted."""
    if not new.is_remote:
        with suppress(OSError):
            new.local().parent.mkdir(parents=True, exist_ok=True)
            return os.link(old.local(), new.local())
    new.write_bytes(old.read_bytes(), durable=False)
