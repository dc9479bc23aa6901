"""From a source to a directory of blocks, with whatever runs the tasks."""

import logging
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestra.blocks import receipts
from orchestra.blocks.fingerprint import digest
from orchestra.blocks.format import SPLITS, Block, Column, batch_columns, open_block
from orchestra.blocks.manifest import MANIFEST, Manifest
from orchestra.blocks.piece import Receipt, read_piece
from orchestra.blocks.trees import add_into, pack, unpack
from orchestra.contract.copies import SPLIT_BY_CONTENT, hashes_of_long_rows
from orchestra.contract.registry import name_of
from orchestra.contract.source import Dataset, Source
from orchestra.errors import DamagedBlockError, InputError
from orchestra.storage import Location

log = logging.getLogger(__name__)
TaskMap = Callable[[str, Callable[[Any], Any], list[Any]], Iterable[Any]]
"""Takes a label, a function and items; gives the function's results in the items' order."""


def directory_for(root: Location, fingerprint: str | None) -> Location:
    return root / (fingerprint or f".unnamed-{secrets.token_hex(6)}")


def build(
    source: Source,
    directory: Location,
    fingerprint: str | None,
    tasks: TaskMap,
    metadata: Mapping[str, Any] | None = None,
    piece_keys: Callable[[list[Any], Mapping[str, Any]], list[str | None]] | None = None,
) -> Manifest:
    """Write the blocks and then the manifest. Pieces that an earlier try finished are kept."""
    pieces = list(source.pieces())
    inherits = metadata is not None
    if metadata is None:
        metadata = source.metadata(_statistics(source, pieces, tasks))
    # As it will be when read back, so that a block made again comes out the same.
    metadata = unpack(*pack(metadata, "metadata"))
    keys = piece_keys(pieces, metadata) if piece_keys else [None] * len(pieces)
    items = list(zip(range(len(pieces)), pieces, keys, strict=True))
    total, leaks = _write_pieces(source, metadata, directory, items, tasks, by_content=False)
    if leaks:
        log.info("Some held-out rows have copies, so rows are split again, by their content.")
        for block in total.blocks:
            (directory / block.file).remove()
        total, _ = _write_pieces(source, metadata, directory, items, tasks, by_content=True)
    blocks = {split: [b for b in total.blocks if b.file.startswith(split)] for split in SPLITS}
    dataset = _describe(total, blocks, metadata)
    name, kind = fingerprint or digest(total.blocks, dataset), name_of(type(source))
    manifest = Manifest(directory, name, kind, total.columns, blocks, dataset, inherits)
    source.review(dataset)
    if not total.blocks:
        skipped = "; ".join(f"{count:,} {why}" for why, count in total.skipped.items()) or "nothing"
        raise InputError(f"The input gave no rows (skipped: {skipped}). Check the data.* settings.")
    manifest.write()
    if not any(keys):
        (directory / receipts.FOLDER).remove()
    if fingerprint is None:
        manifest = replace(manifest, directory=directory.parent / manifest.fingerprint)
        directory.move_to(manifest.directory, MANIFEST)
    return manifest


def has_own_metadata(source: Source) -> bool:
    """Whether its metadata depends on its input. A built-in source says so itself."""
    kind = type(source)
    is_made = kind.statistics is not Source.statistics or kind.metadata is not Source.metadata
    return bool(getattr(source, "_metadata_varies", is_made))


def joint_metadata(sources: Sequence[Source], tasks: Sequence[TaskMap]) -> Mapping[str, Any]:
    """The first source's, from the statistics of all."""
    pieces, sums = [list(source.pieces()) for source in sources], dict[str, Any]()
    if join := getattr(sources[0], "_join", None):
        join(sources)
    for own in zip(sources, pieces, tasks, strict=True):
        add_into(sums, _statistics(*own))
    metadata: Mapping[str, Any] = unpack(*pack(sources[0].metadata(sums), "metadata"))
    return metadata


def rebuild(source: Source, manifest: Manifest, pieces: set[int], tasks: TaskMap) -> None:
    """Write those pieces' blocks again. One that no longer matches the manifest is not written."""
    expected: dict[int, set[Block]] = {index: set() for index in pieces}
    for block in (b for blocks in manifest.blocks.values() for b in blocks if b.piece in pieces):
        expected[block.piece].add(block)
    items = [(i, piece, expected[i]) for i, piece in enumerate(source.pieces()) if i in pieces]
    metadata, by_content = manifest.dataset.metadata, SPLIT_BY_CONTENT in manifest.dataset.totals
    rewrite = partial(_rewrite_piece, source, metadata, manifest.directory, by_content)
    list(tasks("Repairing", rewrite, items))


def _rewrite_piece(
    source: Source,
    metadata: Mapping[str, Any],
    directory: Location,
    by_content: bool,
    item: tuple[int, Any, set[Block]],
) -> None:
    index, piece, expected = item
    store = partial(_store_if_expected, directory, expected)
    read_piece(source, metadata, index, piece, store, by_content)


def _statistics(source: Source, pieces: list[Any], tasks: TaskMap) -> dict[str, Any]:
    sums: dict[str, Any] = {}
    if type(source).statistics is not Source.statistics:
        for values in tasks("Measuring", source.statistics, pieces):
            add_into(sums, values)
    return sums


def _write_pieces(
    source: Source,
    metadata: Mapping[str, Any],
    directory: Location,
    items: list[tuple[int, Any, str | None]],
    tasks: TaskMap,
    by_content: bool,
) -> tuple[Receipt, bool]:
    """All that came of them, and whether a row held out by its position is trained on too."""
    total, held, taken = Receipt(), [np.empty(0, np.uint64)], 0
    write = partial(_write_piece, source, metadata, directory, by_content)
    for receipt, is_taken in tasks("Preparing", write, items):
        total.add(receipt)
        taken += is_taken * sum(block.rows for block in receipt.blocks)
        held += [] if receipt.held_by_position is None else [receipt.held_by_position]
    if taken:
        rows = sum(block.rows for block in total.blocks)
        log.info("%s of %s rows were prepared before, and are kept.", f"{taken:,}", f"{rows:,}")
    if not len(hashes := np.unique(np.concatenate(held))):
        return total, False
    trained = [block for block in total.blocks if block.file.startswith("train")]
    has_copy = partial(_has_any, directory, total.columns, hashes)
    return total, any(list(tasks("Looking for copies", has_copy, trained)))


def _has_any(
    directory: Location, columns: list[Column], sought: NDArray[np.uint64], block: Block
) -> bool:
    try:
        rows = batch_columns(open_block(directory, block), columns, directory)
    except DamagedBlockError:  # Another job has found copies, and cleared the first pass.
        return True
    hashes = hashes_of_long_rows(rows)
    assert hashes is not None
    return bool((sought[np.searchsorted(sought, hashes) % len(sought)] == hashes).any())


def _write_piece(
    source: Source,
    metadata: Mapping[str, Any],
    directory: Location,
    by_content: bool,
    item: tuple[int, Any, str | None],
) -> tuple[Receipt, bool]:
    """Also gives whether it was taken over from other blocks."""
    index, piece, key = item
    if receipt := receipts.finished(directory, index, by_content):
        return receipt, False
    key = key and key + "-by-content" * by_content
    taken = receipts.taken_over(directory, index, by_content, key) if key else None
    store = partial(_store, directory)
    receipt = taken or read_piece(source, metadata, index, piece, store, by_content)
    receipts.keep(directory, index, by_content, receipt, key)
    return receipt, taken is not None


def _store(directory: Location, block: Block, content: memoryview) -> None:
    (directory / block.file).write_bytes(content, durable=False)


def _store_if_expected(
    directory: Location, expected: set[Block], block: Block, content: memoryview
) -> None:
    if block in expected:
        _store(directory, block, content)


def _describe(
    total: Receipt, blocks: dict[str, list[Block]], metadata: Mapping[str, Any]
) -> Dataset:
    in_batch = [column for column in total.columns if not column.origin]
    return Dataset(
        shapes={column.name: column.shape for column in in_batch},
        dtypes={column.name: column.dtype for column in in_batch},
        rows={split: sum(block.rows for block in blocks[split]) for split in SPLITS},
        metadata=metadata,
        totals=unpack(*pack(total.totals, "totals")),
        skipped=total.skipped,
        skipped_names=total.skipped_names,
    )
