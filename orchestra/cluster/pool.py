"""Workers that each hold a model and share a list of tasks. They never talk to one another."""

import heapq
import logging
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import ray
from ray import cloudpickle

from orchestra.cluster.base import Placement
from orchestra.cluster.fence import Fence
from orchestra.cluster.ray_cluster import among
from orchestra.cluster.shipping import dumps, dumps_whole
from orchestra.config.schema import ClusterSettings
from orchestra.errors import NodeCheckError, OrchestraError

T = TypeVar("T")
log = logging.getLogger(__name__)
_TASKS_AHEAD = 4
"""For each worker. It bounds the results that wait for an earlier one."""


class _Worker:
    """Errors travel as values, so that they arrive without Ray's wrapping."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed
        self._function: Callable[[Any], Any] | None = None

    def ready(self) -> None:
        pass

    def run(self, task: Any) -> bytes:
        try:
            self._function = self._function or cloudpickle.loads(self._packed)
            return dumps_whole((self._function(task), None))
        except OrchestraError as error:
            return dumps_whole((None, error))


def pooled_map(
    function: Callable[[Any], T],
    tasks: Sequence[Any],
    placement: Placement,
    settings: ClusterSettings,
    gpus_on: dict[str, int],
) -> Generator[T]:
    """The results in the tasks' order. The task of a worker that dies goes to another."""
    with ExitStack() as stack:
        fence = Fence()
        stack.callback(fence.close)
        fence.hold(placement.bad_gpus, gpus_on)
        pool = _Pool(function, tasks, placement, settings)
        stack.callback(pool.close)
        for number in range(len(tasks)):
            result, error = cloudpickle.loads(pool.result(number))
            if error:
                raise error
            yield result


class _Pool:
    def __init__(
        self,
        function: object,
        tasks: Sequence[Any],
        placement: Placement,
        settings: ClusterSettings,
    ) -> None:
        self._tasks, self._settings = tasks, settings
        self._packed = ray.put(dumps(function))
        self._kind: Any = ray.remote(_Worker).options(
            num_cpus=placement.cpus_per_worker,
            num_gpus=int(placement.device == "cuda"),
            label_selector=among(placement.nodes),
        )
        self._size = min(placement.workers, len(tasks))
        self._waiting = list(range(len(tasks)))
        self._results: dict[int, bytes] = {}
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, int | None]] = {}
        """Each call's worker and task. A worker that is starting has no task."""
        self._deaths = 0
        for _ in range(self._size):
            self._start()

    def result(self, number: int) -> bytes:
        self._deal(number)
        while number not in self._results:
            self._collect()
            self._deal(number)
        self._deaths = 0
        return self._results.pop(number)

    def close(self) -> None:
        for worker in [*self._idle, *(worker for worker, _ in self._calls.values())]:
            ray.kill(worker)

    def _start(self) -> None:
        worker = self._kind.remote(self._packed)
        self._calls[worker.ready.remote()] = worker, None

    def _deal(self, needed: int) -> None:
        limit = needed + _TASKS_AHEAD * self._size
        while self._idle and self._waiting and self._waiting[0] < limit:
            worker, number = self._idle.pop(), heapq.heappop(self._waiting)
            self._calls[worker.run.remote(self._tasks[number])] = worker, number

    def _collect(self) -> None:
        call = self._next_answer()
        worker, number = self._calls.pop(call)
        try:
            answer = ray.get(call)
        except ray.exceptions.RayError as error:
            ray.kill(worker)
            self._replace(number, error)
            return
        self._idle.append(worker)
        if number is not None:
            self._results[number] = answer

    def _next_answer(self) -> Any:
        working = any(number is not None for _, number in self._calls.values())
        patience_s = max(self._settings.patience_s, self._settings.stall_timeout_s)
        deadline = time.monotonic() + patience_s
        while not (done := ray.wait(list(self._calls), timeout=1.0)[0]):
            if not working and time.monotonic() > deadline:
                raise NodeCheckError(
                    f"No worker could start within {patience_s:.0f} s: the checked nodes are "
                    "busy or gone. Run the command again, or raise cluster.wait_s."
                )
        return done[0]

    def _replace(self, number: int | None, error: Exception) -> None:
        self._deaths += 1
        # One lost node takes all of its workers at once.
        if self._deaths > self._settings.max_restarts * self._size:
            raise OrchestraError(
                f"Workers died {self._deaths} times without progress. If memory ran out, lower "
                f"train.batch_size or cluster.workers. The last said: {error}"
            ) from None
        log.warning("A worker died. Another takes its rows.")
        if number is not None:
            heapq.heappush(self._waiting, number)
        self._start()
