"""The verb `embed`: a vector for each item of an input, in a new file."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from orchestra.config.recipes import Layer
from orchestra.inference.items import Paths, count_reasons, open_for_input
from orchestra.inference.listing import REASON
from orchestra.inference.load import GivenWorkload
from orchestra.inference.output import revision_of, write_items
from orchestra.inference.pooling import Items
from orchestra.inference.settings import as_layer
from orchestra.inference.tasks import PRETRAINED
from orchestra.runs.progress import Progress, notices_shown
from orchestra.runs.settings import Overrides
from orchestra.storage import Location

FORMAT_VERSION = 1


def embed(
    path: str | os.PathLike[str],
    input: Paths,
    out: str | os.PathLike[str],
    settings: Overrides = None,
    *,
    windows: bool = False,
    checkpoint: str | int | None = None,
    workload: GivenWorkload = None,
) -> dict[str, Any]:
    """Write a row for each item of `input` to `out`, or with `windows` one for each window.

    `input` takes the forms of `data.path`; None suits a workload that finds its own data.
    Returns the counts of what was written, as `orchestra embed --json` prints them.
    After an interruption, the same call goes on from the rows that were finished.
    """
    layers = [Layer({"data.path": input}), as_layer(settings)]
    with notices_shown():
        return run_embed(path, layers, out, windows, checkpoint, workload, Progress())


def run_embed(
    path: str | os.PathLike[str],
    layers: Sequence[Layer],
    out: str | os.PathLike[str],
    windows: bool,
    checkpoint: str | int | None,
    given: GivenWorkload,
    progress: Progress,
) -> dict[str, Any]:
    saved, size = open_for_input(path, layers, checkpoint, given)
    target = Location.of(out)
    result: dict[str, Any] = {"path": str(target), "step": saved.step, **revision_of(saved)}
    result |= {"rows": 0, "width": 0, "skipped": {}}
    write_items(saved, size, target, PRETRAINED, windows, partial(_tables, result), {}, progress)
    return result


def _tables(result: dict[str, Any], stream: Iterable[Items]) -> Iterator[pa.Table]:
    """The output's rows. They are counted into `result` as they pass."""
    for items in stream:
        table, vectors = items.table, items.vectors[PRETRAINED]
        missing, width = table[REASON].is_valid().to_numpy(), vectors.shape[1]
        # Not of a fixed size: readers disagree about a null among those in Parquet.
        offsets = pa.array(np.append(0, np.cumsum(~missing)) * width, pa.int32())
        values = pa.array(vectors[~missing].ravel())
        embedding = pa.ListArray.from_arrays(offsets, values, mask=pa.array(missing))
        reasons, table = table[REASON], table.drop_columns(REASON)
        table = table.add_column(4, "embedding", embedding).add_column(5, REASON, reasons)
        result.update(rows=result["rows"] + len(table), width=width)
        count_reasons(result["skipped"], table)
        about = {"format_version": FORMAT_VERSION, "step": result["step"], "width": width}
        about |= {"revision": result["revision"]} if "revision" in result else {}
        yield table.replace_schema_metadata({f"orchestra.{k}": str(v) for k, v in about.items()})
