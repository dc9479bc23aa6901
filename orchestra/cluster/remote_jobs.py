"""The driver's end of the two kinds of job: one that answers calls, and an attempt's ranks."""

import pickle
import queue
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from orchestra.cluster import job as inside
from orchestra.cluster.base import Group, Process, drain
from orchestra.cluster.hosts import Host, Hosts, Job
from orchestra.cluster.job import CRASHED, KILLED, Outcome, attempt
from orchestra.cluster.mailbox import Exited, Message
from orchestra.cluster.shipping import dumps
from orchestra.training.messages import NCCL_SETTINGS, Begin, Command, Lost, Quit, Report

T = TypeVar("T")


class RemoteProcess(Process):
    def __init__(
        self, hosts: Hosts, host: Host, function: Callable[..., Any], environment: Mapping[str, str]
    ) -> None:
        super().__init__(function)
        self._hosts, self._host, self._environment = hosts, host, environment
        self._job: Job | None = None
        self._answers: list[Future[Outcome]] = []
        """Those that the job still owes."""
        self._ended = threading.Event()

    @property
    def is_lost(self) -> bool:
        return self._host.loss is not None

    def call(self, *arguments: Any) -> Future[Outcome]:
        answer: Future[Outcome] = Future()
        with self._hosts.changed:
            if is_new := self._job is None or self._ended.is_set():
                self._answers, self._ended = [], threading.Event()
            answers, ended, job = self._answers, self._ended, self._job
            answers.append(answer)

        def listen(news: Message | Exited) -> None:
            if isinstance(news, Message):
                loaded = attempt(pickle.loads, news.data)
                answers.pop(0).set_result(loaded.value or loaded)
                return
            ended.set()
            while answers:
                answers.pop(0).set_result(_post_mortem(news))

        if is_new or job is None:
            entry = inside.answer_calls, self._function
            job = self._job = self._hosts.start(self._host, listen, self._environment, *entry)
        self._hosts.send([job], arguments)
        return answer

    def end(self) -> None:
        job, self._job = self._job, None
        self._hosts.kill([job] if job else [])


def _post_mortem(exited: Exited) -> Outcome:
    is_killed = exited.status in (None, -signal.SIGKILL)
    how = "the kernel found no memory" if exited.out_of_memory and exited.status else exited.how
    said = [] if is_killed else exited.output.strip().splitlines()[-1:]
    error = ": ".join([f"its process {'died' if is_killed else 'crashed'} ({how})", *said])
    return Outcome(error=error, kinds=(KILLED if is_killed else CRASHED,))


class RemoteGroup(Group):
    def __init__(self, hosts: Hosts, members: Sequence[Host], device: str, threads: int) -> None:
        self.nodes = [host.node for host in members]
        self._hosts = hosts
        self._inbox: queue.SimpleQueue[tuple[int, Message | Exited]] = queue.SimpleQueue()
        environment = {
            "OMP_NUM_THREADS": str(threads),
            **(NCCL_SETTINGS if device == "cuda" else {}),
        }

        def start(rank: int, host: Host) -> Job:
            place = rank, len(members), device, host.node, host.hello.result().address
            own = {
                **environment,
                "RANK": str(rank),
                "WORLD_SIZE": str(len(members)),
                "LOCAL_RANK": "0",
            }
            return hosts.start(
                host, lambda news: self._inbox.put((rank, news)), own, inside.train, *place
            )

        self._jobs = [start(rank, host) for rank, host in enumerate(members)]

    def attend(self, watch: Callable[[], T]) -> T:
        try:
            return watch()
        finally:
            self.send(Quit())

    def receive(self, timeout_s: float) -> list[tuple[int, Report]]:
        return [
            (rank, report)
            for rank, news in drain(self._inbox, timeout_s)
            for report in (pickle.loads(news.data) if isinstance(news, Message) else [_lost(news)])
        ]

    def send(self, command: Command) -> None:
        if isinstance(command, Quit):  # A job that is stuck in a collective can only be killed.
            jobs, self._jobs = self._jobs, []
            self._hosts.kill(jobs)
        elif isinstance(command, Begin):
            self._hosts.send(self._jobs, replace(command, plan=dumps(command.plan)))
        else:
            self._hosts.send(self._jobs, command)

    def dump_and_kill(self, rank: int) -> None:
        self._hosts.kill([self._jobs[rank]], dump=True)


def _lost(exited: Exited) -> Lost:
    crashed = exited.status not in (None, -signal.SIGKILL, -signal.SIGTERM)
    return Lost(exited.how, exited.out_of_memory, crashed, exited.output)
