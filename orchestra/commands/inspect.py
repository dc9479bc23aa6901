"""The verb `inspect`: what a directory of blocks holds."""

from collections.abc import Iterator
from typing import Any

from orchestra.blocks.format import SPLITS, batch_columns, open_block
from orchestra.blocks.manifest import MANIFEST, Manifest
from orchestra.contract.registry import known_source
from orchestra.errors import StorageError
from orchestra.runs.journal import json_safe


def first_rows(manifest: Manifest, count: int) -> Iterator[dict[str, Any]]:
    """Rows with their origin, decoded if the source is a built-in one."""
    source = known_source(manifest.source)
    origin = [column.name for column in manifest.columns if column.origin]
    for block in (block for split in SPLITS for block in manifest.blocks[split]):
        if count <= 0:
            return
        batch = open_block(manifest.directory, block)
        columns = batch_columns(batch, manifest.columns, manifest.directory)
        for index in range(min(count, block.rows)):
            row = {name: values[index] for name, values in columns.items()}
            place = {name: batch[name][index].as_py() for name in origin}
            try:
                decoded = source.decode(row, manifest.dataset)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise StorageError(
                    f"{manifest.directory / MANIFEST} is damaged: its metadata does not decode the "
                    f"rows ({error!r}). Delete it and prepare again."
                ) from None
            yield json_safe({**place, **decoded})
        count -= block.rows
