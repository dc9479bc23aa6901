"""A user's `ray.data.Dataset` as a source."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from orchestra.contract.columns import numeric_column, single_precision
from orchestra.contract.source import Rows, Source

SPLIT_COLUMN = "split"


def is_ray_dataset(thing: object) -> bool:
    return "ray.data" in sys.modules and isinstance(thing, sys.modules["ray.data"].Dataset)


class DatasetSource(Source):
    """It has no identity. Ray Data runs it in order, and the driver cuts its rows into blocks."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def pieces(self) -> list[None]:
        return [None]

    def read(self, piece: None, metadata: Mapping[str, Any]) -> Iterator[Rows]:
        self._dataset.context.execution_options.preserve_order = True
        for batch in self._dataset.iter_batches(batch_size=None, batch_format="numpy"):
            split = batch.pop(SPLIT_COLUMN, None)
            if any(len(values) for values in batch.values()):
                yield Rows(
                    {n: single_precision(numeric_column(n, v)) for n, v in batch.items()}, split
                )
