"""A user's `ray.data.Dataset` as a source."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from orchestra.contract.columns import not_one_shape, numeric_column, single_precision
from orchestra.contract.copies import MOVED_COPIES, StreamSplit, hashes_of_long_rows
from orchestra.contract.documents import DOCUMENT
from orchestra.contract.source import Rows, Source, Totals
from orchestra.errors import InputError

SPLIT_COLUMN = "split"


def is_ray_dataset(thing: object) -> bool:
    return "ray.data" in sys.modules and isinstance(thing, sys.modules["ray.data"].Dataset)


class DatasetSource(Source):
    """It has no identity. Ray Data runs it in order, and the driver cuts its rows into blocks."""

    _on_driver = True

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def pieces(self) -> list[None]:
        return [None]

    def read(self, piece: None, metadata: Mapping[str, Any]) -> Iterator[Rows | Totals]:
        from ray.data.block import BlockAccessor

        shapes: dict[str, tuple[int, ...]] = {}
        copies = StreamSplit(self.workspace.valid_fraction)
        options = self._dataset.context.execution_options
        ordered, options.preserve_order = options.preserve_order, True
        try:
            for table in self._dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                if not len(table):
                    continue
                for name in table.column_names:
                    _require_values(name, table[name])
                batch: Any = BlockAccessor.for_block(table).to_numpy()
                split = batch.pop(SPLIT_COLUMN, None)
                columns = {n: single_precision(numeric_column(n, v)) for n, v in batch.items()}
                for name, values in columns.items():
                    if shapes.setdefault(name, values.shape[1:]) != values.shape[1:]:
                        raise not_one_shape(name)
                if split is None and DOCUMENT not in columns:
                    hashes = hashes_of_long_rows(columns)
                    split = None if hashes is None else copies.held_out(hashes)
                yield Rows(columns, split)
            if copies.moved:
                yield Totals({MOVED_COPIES: copies.moved})
        finally:
            options.preserve_order = ordered


def _require_values(name: str, column: Any) -> None:
    """numpy would turn a null into NaN, and a column of integers into one of floats."""
    import pyarrow.compute

    while not column.null_count:
        if not hasattr(column.type, "value_field"):
            return
        column = pyarrow.compute.list_flatten(column)
    raise InputError(
        f"The column '{name}' has missing values. Fill them, or filter those rows out."
    )
