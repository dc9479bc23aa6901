"""A tuned model's outputs as the columns that `predict` writes, and those as a file."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestra.contract.outputs import escape_formula
from orchestra.inference.listing import PLACE, REASON
from orchestra.inference.pooling import WEIGHT, Items
from orchestra.inference.tasks import PREDICTED
from orchestra.inference.tuning.stretches import spans_of
from orchestra.inference.tuning.task import LABELS, NUMBER, POSITIONS, TEXT, Task
from orchestra.inference.tuning.text import transcribed


def prediction_tables(task: Task, stream: Iterable[Items]) -> Iterator[pa.Table]:
    """The `stream` is of windows if the task has outputs for each position."""
    if task.kind == TEXT:
        yield from map(text_columns, transcribed(task, stream, PREDICTED))
        return
    for items in stream:
        sized = items.table.append_column(WEIGHT, [items.weights])
        yield predicted(task, sized, items.vectors[PREDICTED])


def text_columns(items: pa.Table) -> pa.Table:
    texts = pc.if_else(items[REASON].is_valid(), None, items["prediction"].cast(pa.string()))
    return items.select([*PLACE, REASON]).append_column("prediction", texts)


def predicted(task: Task, items: pa.Table, outputs: NDArray[Any]) -> pa.Table:
    """A row for each item; for positions, for each stretch of a window that has one class."""
    from scipy.special import expit, softmax

    outputs = outputs.astype(np.float64)
    if task.kind == POSITIONS:
        items, shares = _stretches(
            items, softmax(outputs.reshape(len(items), -1, task.outputs), -1)
        )
    else:
        shares = expit(outputs) if task.kind == LABELS else softmax(outputs, -1)
    missing, classes = items[REASON].is_valid().to_numpy(), np.array(task.classes, object)
    if task.kind == NUMBER:
        answers = pa.array(outputs[:, 0], pa.float32(), mask=missing)
    elif task.kind == LABELS:
        answers = pa.array([";".join(classes[row >= 0]) for row in outputs], mask=missing)
    else:
        answers = pa.array(classes[shares.argmax(1)], pa.string(), mask=missing)
    columns = {name: items[name] for name in (*PLACE, REASON)} | {"prediction": answers}
    for place, name in enumerate(task.classes):
        columns[f"probability.{name}"] = pa.array(shares[:, place], pa.float32(), mask=missing)
    described = [n for n in items.column_names if n in ("interval", "strand") or n[:4] == "obs."]
    return pa.table(columns | {name: items[name] for name in described})


def _stretches(windows: pa.Table, shares: NDArray[Any]) -> tuple[pa.Table, NDArray[Any]]:
    sizes = windows[WEIGHT].fill_null(1).to_numpy().astype(np.int64)
    sizes[windows[REASON].is_valid().to_numpy()] = 1
    owner, position = np.nonzero(np.arange(shares.shape[1]) < sizes[:, None])
    shares = shares[owner, position]
    firsts = np.flatnonzero((position == 0) | (np.diff(shares.argmax(1), prepend=0) != 0))
    lengths, owner = np.diff(firsts, append=len(owner)), owner[firsts]
    first, last = spans_of(windows)[owner].T
    edges = np.array([position[firsts], position[firsts] + lengths]) / sizes[owner]
    table = windows.take(owner)
    for name, values in zip(
        ("start", "end"), np.sort(first + edges * (last - first), 0), strict=True
    ):
        kind = windows[name].type
        own = pa.array(values.round(0 if pa.types.is_integer(kind) else 6), from_pandas=True)
        table = table.set_column(table.column_names.index(name), name, own.cast(kind))
    return table, np.add.reduceat(shares, firsts) / lengths[:, None]


def write_text(separator: str, path: Path, tables: Iterable[pa.Table]) -> None:
    rest = iter(tables)
    first = next(rest)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(map(escape_formula, first.column_names))
        for table in chain([first], rest):
            writer.writerows(zip(*map(_cells, table.columns), strict=True))


def _cells(column: pa.ChunkedArray) -> list[Any]:
    if column.type == pa.float32():  # With no more digits than it has.
        return list(column.cast(pa.string()).to_pylist())
    return list(map(escape_formula, column.to_pylist()))
