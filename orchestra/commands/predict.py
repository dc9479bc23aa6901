"""The verb `predict`: a tuned model's answer for each item of an input, in a new file."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from orchestra.config.recipes import Layer
from orchestra.errors import InputError
from orchestra.inference.items import Paths, count_reasons, open_for_input
from orchestra.inference.load import GivenWorkload
from orchestra.inference.output import revision_of, write_items
from orchestra.inference.pooling import Items
from orchestra.inference.settings import as_layer
from orchestra.inference.tasks import PREDICTED
from orchestra.inference.tuning.predictions import prediction_tables, write_text
from orchestra.inference.tuning.task import Task
from orchestra.inference.tuning.workload import Tuned
from orchestra.runs.progress import Progress, notices_shown
from orchestra.runs.settings import Overrides
from orchestra.storage import Location

FORMAT_VERSION = 1
_TEXT = {".csv": partial(write_text, ","), ".tsv": partial(write_text, "\t")}


def predict(
    path: str | os.PathLike[str],
    input: Paths,
    out: str | os.PathLike[str],
    settings: Overrides = None,
    *,
    checkpoint: str | int | None = None,
    workload: GivenWorkload = None,
) -> dict[str, Any]:
    """Write a fine-tuned model's prediction for each item of `input` to `out`.

    Returns the counts of what was written, as `orchestra predict --json` prints them.
    After an interruption, the same call goes on from the rows that were finished.
    """
    layers = [Layer({"data.path": input}), as_layer(settings)]
    with notices_shown():
        return run_predict(path, layers, out, checkpoint, workload, Progress())


def run_predict(
    path: str | os.PathLike[str],
    layers: Sequence[Layer],
    out: str | os.PathLike[str],
    checkpoint: str | int | None,
    given: GivenWorkload,
    progress: Progress,
) -> dict[str, Any]:
    saved, size = open_for_input(path, layers, checkpoint, given)
    if not isinstance(saved.workload, Tuned):
        raise InputError(
            f"{path} is not fine-tuned, so it has no labels to predict. Give the path that "
            "`orchestra finetune` printed, or use `orchestra embed`."
        )
    task, target = saved.workload.task, Location.of(out)
    result: dict[str, Any] = {"path": str(target), "step": saved.step, "task": task.kind}
    result |= revision_of(saved)
    result |= {"classes": task.classes, "rows": 0, "skipped": {}}
    tables = partial(_tables, task, result)
    write_items(saved, size, target, PREDICTED, task.by_position, tables, _TEXT, progress)
    return result


def _tables(task: Task, result: dict[str, Any], stream: Iterable[Items]) -> Iterator[pa.Table]:
    """The output's rows. They are counted into `result` as they pass."""
    about = {"format_version": FORMAT_VERSION, "step": result["step"], "task": task.kind}
    about |= {"revision": result["revision"]} if "revision" in result else {}
    for table in prediction_tables(task, stream):
        result["rows"] += len(table)
        count_reasons(result["skipped"], table)
        yield table.replace_schema_metadata({f"orchestra.{k}": str(v) for k, v in about.items()})
