"""A stand-in with no Ray: tasks and the one worker run in the caller's thread, for a debugger."""

import os
import queue
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from orchestra.cluster.base import Cluster, Group, Node, Placement, drain, in_thread
from orchestra.cluster.private import usable_cores
from orchestra.config.schema import ClusterSettings
from orchestra.training.messages import Command, Lost, Quit, Report

T = TypeVar("T")
NODE_ID = "local"
_WATCHER_S = 2.0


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

    def map(self, function: Callable[[Any], T], items: list[Any]) -> Iterator[T]:
        return map(function, items)

    def launch(self, placement: Placement) -> Group:
        return _InProcessGroup(placement.device)


_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class _InProcessGroup(Group):
    def __init__(self, device: str) -> None:
        self._device, self.nodes = device, [NODE_ID]
        self._reports: queue.SimpleQueue[list[Report]] = queue.SimpleQueue()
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
        try:
            work(0, 1, self._device, NODE_ID, self._reports.put, self._commands.get)
        except BaseException:  # A second Ctrl-C, say. The watcher must not outlive the call.
            self._reports.put([Lost("it was interrupted")])
            wait([watching], _WATCHER_S)
            raise
        finally:
            self.send(Quit())
            torch.set_num_threads(threads)
        return watching.result()

    def receive(self, timeout_s: float) -> list[tuple[int, Report]]:
        return [(0, report) for sent in drain(self._reports, timeout_s) for report in sent]

    def send(self, command: Command) -> None:
        self._commands.put(command)
