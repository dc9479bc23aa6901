"""A stand-in with no Ray: tasks and the one worker run in the caller's thread, for a debugger."""

import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from orchestra.cluster.base import Cluster, Group, Node, Placement, Station
from orchestra.cluster.private import usable_cores
from orchestra.config.schema import ClusterSettings
from orchestra.training.messages import Command, Quit, Report

T = TypeVar("T")
NODE_ID = "local"


class InProcessCluster(Cluster):
    isolated = False
    fixed = True

    def __init__(self, settings: ClusterSettings) -> None:
        self._settings = settings

    def nodes(self) -> list[Node]:
        gpus = 0
        # Importing torch takes seconds, and preparing data does not need it.
        if self._settings.device != "cpu" and any(map(os.path.exists, _GPU_DEVICES)):
            import torch

            gpus = min(1, torch.cuda.device_count())
        return [Node(NODE_ID, socket.gethostname(), 1, gpus, usable_cores())]

    def run_on(self, node: str, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return in_thread(lambda: function(*arguments))

    def station(self, node: str, make: Callable[..., object], *arguments: Any) -> Station:
        return _InProcessStation(make(*arguments))

    def map(self, function: Callable[[Any], T], items: list[Any]) -> Iterator[T]:
        return map(function, items)

    def launch(self, placement: Placement) -> Group:
        return _InProcessGroup(placement.device)


_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class _InProcessStation(Station):
    def __init__(self, kept: object) -> None:
        self._kept = kept

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return in_place(lambda: getattr(self._kept, method)(*arguments))

    def close(self) -> None:
        pass


class _InProcessGroup(Group):
    def __init__(self, device: str) -> None:
        self._device = device
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()

    def attend(self, watch: Callable[[], T]) -> T:
        import torch

        from orchestra.training.loop import work

        def release_worker(watched: Future[T]) -> None:
            if watched.exception():
                self.send(Quit())

        watching = in_thread(watch)
        watching.add_done_callback(release_worker)
        threads = torch.get_num_threads()
        device = torch.device("cuda:0" if self._device == "cuda" else "cpu")
        try:
            work(0, 1, device, NODE_ID, self._exchange)
        finally:
            torch.set_num_threads(threads)
        return watching.result()

    def receive(self, timeout_s: float) -> list[tuple[int, Report]]:
        first = []
        with suppress(queue.Empty):
            first = [self._reports.get(timeout=timeout_s)]
        return [(0, report) for report in first + _drain(self._reports)]

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def _exchange(self, reports: list[Report]) -> list[Command]:
        for report in reports:
            self._reports.put(report)
        return _drain(self._commands)


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread does not keep the interpreter from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_place(function: Callable[[], T]) -> Future[T]:
    """In the calling thread, where a debugger and Ctrl-C reach it."""
    future: Future[T] = Future()
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
    return future


def _drain(items: queue.SimpleQueue[T]) -> list[T]:
    return [items.get() for _ in range(items.qsize())]
