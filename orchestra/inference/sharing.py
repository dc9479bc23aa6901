"""Sharing tasks among jobs that each hold a model. They never talk to one another."""

import heapq
import logging
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from typing import Any

from orchestra.cluster.base import Process
from orchestra.cluster.job import Outcome
from orchestra.errors import OrchestraError

log = logging.getLogger(__name__)
_TASKS_AHEAD = 4
"""For each worker. It bounds the results that wait for an earlier one."""
_INTERRUPTIBLE_S = 0.2


def shared_out(
    tasks: Iterable[Any], start: Callable[[], list[Process]], limit_s: float, max_restarts: int
) -> Generator[Any]:
    """The results in the tasks' order. A result that is an `OrchestraError` is raised.

    A job that dies, or gives no answer in `limit_s`, is forked again, and its task is given anew.
    Tasks are drawn only a few ahead of the results.
    """
    workers, waiting, results = start(), list[int](), dict[int, Any]()
    coming, drawn = enumerate(tasks), dict[int, Any]()
    running: dict[Future[Outcome], tuple[Process, int, float]] = {}
    needed = deaths = 0
    try:
        while True:
            for number, task in islice(coming, max(0, _TASKS_AHEAD * len(workers) - len(drawn))):
                drawn[number] = task
                heapq.heappush(waiting, number)
            if not drawn:
                return
            if not running and any(worker.is_lost for worker in workers):
                _end(workers)
                workers = start()
            busy = [worker for worker, _, _ in running.values()]
            for worker in [] if any(one.is_lost for one in workers) else workers:
                if waiting and worker not in busy:
                    number = heapq.heappop(waiting)
                    running[worker.call(drawn[number])] = worker, number, time.monotonic()
            wait(running, _INTERRUPTIBLE_S, FIRST_COMPLETED)
            for answer, (worker, number, since) in list(running.items()):
                if not answer.done() and time.monotonic() - since <= limit_s:
                    continue
                del running[answer]
                if answer.done() and not answer.result().error:
                    results[number] = answer.result().value
                    continue
                deaths += 1
                # One lost node takes all of its workers at once.
                _forgive(answer, limit_s, max_restarts, deaths <= max_restarts * len(workers))
                worker.end()
                heapq.heappush(waiting, number)
            while needed in results:
                if isinstance(result := results.pop(needed), OrchestraError):
                    raise result
                del drawn[needed]
                needed, deaths = needed + 1, 0
                yield result
    finally:
        _end(workers)


def _end(workers: list[Process]) -> None:
    for worker in workers:
        worker.end()


def _forgive(answer: Future[Outcome], limit_s: float, max_restarts: int, allowed: bool) -> None:
    if answer.done():
        fate = f"failed: {answer.result().error}"
        remedy = "If memory ran out, lower train.batch_size or cluster.workers."
    else:
        fate = f"gave no answer in {limit_s:.0f} s"
        remedy = "If the work really takes that long, raise cluster.stall_timeout_s."
    if not allowed:
        raise OrchestraError(
            f"A worker {fate}, and cluster.max_restarts={max_restarts} allows no more restarts "
            f"without progress. {remedy}"
        )
    log.warning("A worker %s. Its rows are done again.", fate)
