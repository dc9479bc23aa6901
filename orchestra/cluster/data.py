"""Ray Data as an ordered map over a list."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import pyarrow as pa
import ray
import ray.data
from ray import cloudpickle

from orchestra.cluster.base import among
from orchestra.cluster.shipping import dumps_whole
from orchestra.errors import OrchestraError, users_code

T = TypeVar("T")
_MAX_TASKS = 10_000
_FEWEST_QUEUED = 32


def ordered_map(
    function: Callable[[Any], T], items: list[Any], nodes: frozenset[str] | None
) -> Iterator[T]:
    if not items:
        return
    # Importing Ray Data gave its logger a handler that prints.
    logging.getLogger("ray.data").handlers = list(logging.getLogger("ray").handlers)
    shared = ray.put(dumps_whole(function))
    size = -(-len(items) // _MAX_TASKS)
    tables = [
        pa.table({"item": pa.array(map(cloudpickle.dumps, items[i : i + size]), pa.large_binary())})
        for i in range(0, len(items), size)
    ]

    def run(table: pa.Table) -> pa.Table:
        call = cloudpickle.loads(ray.get(shared))
        results = [_outcome(call, cloudpickle.loads(item)) for item in table["item"].to_pylist()]
        return pa.table({"result": pa.array(map(cloudpickle.dumps, results), pa.large_binary())})

    # Ray Data's own budget allows one task in the first second, and is looked at only ten times a
    # second. With a task queued behind each running one, no core waits for it.
    queued = max(_FEWEST_QUEUED, 2 * int(ray.cluster_resources().get("CPU", 0)))
    dataset = ray.data.from_blocks(tables).map_batches(
        run,
        compute=ray.data.TaskPoolStrategy(size=min(queued, len(tables))),
        batch_size=None,
        batch_format="pyarrow",
        **({"label_selector": among(nodes)} if nodes else {}),
    )
    dataset.context.execution_options.preserve_order = True
    dataset.context.op_resource_reservation_enabled = False
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for packed in table["result"].to_pylist():
            result, error = cloudpickle.loads(packed)
            if error:
                raise error
            yield result


def _outcome(function: Callable[[Any], T], item: Any) -> tuple[T | None, OrchestraError | None]:
    """Errors travel as values, so that they arrive without Ray's wrapping."""
    try:
        with users_code("Preparing the data failed"):
            return function(item), None
    except OrchestraError as error:
        return None, error
