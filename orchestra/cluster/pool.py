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
    limit_s: float,
) -> Generator[T]:
    """The results in the tasks' order.

    A task goes to another worker if its own dies, or gives no answer in `limit_s`.
    """
    with ExitStack() as stack:
        fence = Fence()
        stack.callback(fence.close)
        fence.hold(placement.bad_gpus, gpus_on)
        pool = _Pool(function, tasks, placement, settings, limit_s)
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
        limit_s: float,
    ) -> None:
        self._tasks, self._settings, self._limit_s = tasks, settings, limit_s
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
        self._deadlines: dict[Any, float] = {}
        """Of the calls that have a task."""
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
            call = worker.run.remote(self._tasks[number])
            self._calls[call] = worker, number
            self._deadlines[call] = time.monotonic() + self._limit_s

    def _collect(self) -> None:
        call, overdue = self._next_call()
        worker, number = self._calls.pop(call)
        self._deadlines.pop(call, None)
        try:
            answer = ray.get(call, timeout=0 if overdue else None)
        except ray.exceptions.GetTimeoutError:
            remedy = "If the work really takes that long, raise cluster.stall_timeout_s."
            self._replace(worker, number, f"gave no answer in {self._limit_s:.0f} s", remedy)
        except ray.exceptions.RayError as error:
            remedy = "If memory ran out, lower train.batch_size or cluster.workers."
            self._replace(worker, number, "died", f"{remedy} Ray said: {error}")
        else:
            self._idle.append(worker)
            if number is not None:
                self._results[number] = answer

    def _next_call(self) -> tuple[Any, bool]:
        """One that has ended or is overdue, and whether it is the latter."""
        patience_s = max(self._settings.patience_s, self._settings.stall_timeout_s)
        deadline = time.monotonic() + patience_s
        while not (done := ray.wait(list(self._calls), timeout=1.0)[0]):
            now = time.monotonic()
            if overdue := [call for call, due in self._deadlines.items() if now > due]:
                return overdue[0], True
            if not self._deadlines and now > deadline:
                raise NodeCheckError(
                    f"No worker could start within {patience_s:.0f} s: the checked nodes are "
                    "busy or gone. Run the command again, or raise cluster.wait_s."
                )
        return done[0], False

    def _replace(self, worker: Any, number: int | None, fate: str, remedy: str) -> None:
        ray.kill(worker)
        self._deaths += 1
        # One lost node takes all of its workers at once.
        if self._deaths > self._settings.max_restarts * self._size:
            raise OrchestraError(
                f"A worker {fate}, and cluster.max_restarts={self._settings.max_restarts} allows "
                f"no more restarts without progress. {remedy}"
            ) from None
        log.warning("A worker %s. Another takes its rows.", fate)
        if number is not None:
            heapq.heappush(self._waiting, number)
        self._start()
