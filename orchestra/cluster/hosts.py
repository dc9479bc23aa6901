"""The driver's end of the hosts: which there are, their jobs, and what those say."""

import itertools
import os
import pickle
import secrets
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestra.cluster.base import in_thread
from orchestra.cluster.fork_server import ForkServer
from orchestra.cluster.host import serve
from orchestra.cluster.mailbox import (
    DRIVER,
    Broken,
    Close,
    Exited,
    Heard,
    Hello,
    Kill,
    Mailbox,
    Message,
    Start,
)
from orchestra.cluster.shipping import dumps

# With a job's own pause between beats, this keeps the journals current within a second.
_LISTEN_S = 0.4
_FROZEN_S = _RETRY_S = 5.0
_ANSWER_S, _NO_JOB = 2.0, -1
_MEMORY_MONITOR = "running low on memory"
_NO_MAILBOX = "the driver's process ray::Mailbox is gone, and every worker ends with it"
Listener = Callable[[Message | Exited], None]


@dataclass(eq=False)
class Host:
    name: str
    node: str
    hello: Future[Hello] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)
    loss: str | None = None
    """Why it is gone."""
    asked_at: float | None = None
    """When it was sent a `Kill` that it has not answered."""


@dataclass(frozen=True)
class Job:
    number: int
    host: Host
    listener: Listener


class Hosts:
    """One thread takes in all letters, and calls each job's listener."""

    def __init__(self, server: Callable[[str], ForkServer]) -> None:
        self.server = server
        self.mailbox: Any = (
            ray.remote(Mailbox)
            .options(max_concurrency=100_000, **_on(ray.get_runtime_context().get_node_id()))
            .remote()
        )
        self.failure: str | None = None
        """Set when the mailbox is gone, and with it every host."""
        self._closed = False
        self.changed = threading.Condition()
        self.groups: dict[str, Callable[[Host | Broken], None]] = {}
        """Whom to tell of each Ray Train group's workers."""
        self._hosts: dict[str, Host] = {}
        self._of_nodes: dict[str, Host] = {}
        self._pinged: dict[str, float] = {}
        """When each node was, if nothing on it has answered since."""
        self._jobs: dict[int, Job] = {}
        self._numbers = itertools.count()
        self._thread = threading.Thread(target=self._listen, name="orchestra-hosts", daemon=True)
        self._thread.start()

    @property
    def is_broken(self) -> bool:
        return self.failure is not None and not self._closed

    def of_node(self, node: str) -> Host:
        """The node's host that reserves nothing. It runs the checks, and keeps the server warm."""
        with self.changed:
            if (host := self._of_nodes.get(node)) and not host.loss:
                return host
            host = Host(secrets.token_hex(8), node)
            self._of_nodes[node] = self._hosts[host.name] = host
            if self.failure:
                self.lose([host], self.failure)
                return host
            recipe = pickle.dumps(partial(serve, name=host.name, server=self.server))
            served = _serve.options(**_on(node)).remote(recipe, [self.mailbox]).future()
        # Ray's own thread must not wait for a lock whose holder may be waiting for Ray.
        served.add_done_callback(lambda _: in_thread(partial(self._ended, host, served)))
        return host

    def keep(self, nodes: Collection[str]) -> None:
        """An autoscaler takes back only a node on which nothing runs."""
        for node in nodes:
            if not (host := self._of_nodes.get(node)) or time.monotonic() - host.since > _RETRY_S:
                self.of_node(node)
        with self.changed:
            idle = [self._of_nodes.pop(node) for node in self._of_nodes.keys() - set(nodes)]
        self.post((host.name, Close()) for host in idle)

    def ping(self, node: str) -> None:
        with self.changed:
            self._pinged.setdefault(node, time.monotonic())
        self.post([(self.of_node(node).name, Kill(_NO_JOB))])

    def silent_nodes(self) -> set[str]:
        with self.changed:
            return {n for n, when in self._pinged.items() if time.monotonic() - when > _ANSWER_S}

    def start(
        self, host: Host, listener: Listener, environment: Mapping[str, str], *entry: Any
    ) -> Job:
        """`entry` is a function of a `Line`, and its further arguments."""
        job = Job(next(self._numbers), host, listener)
        with self.changed:
            self._jobs[job.number] = job
            if host.loss:
                self.lose([host], host.loss)
        self.post([(host.name, Start(job.number, dumps((entry[0], entry[1:])), environment))])
        return job

    def send(self, jobs: Iterable[Job], message: object) -> None:
        data = dumps(message)
        self.post((job.host.name, Message(job.number, data)) for job in jobs)

    def kill(self, jobs: Iterable[Job], dump: bool = False) -> None:
        with self.changed:
            running = [job for job in jobs if job.number in self._jobs]
            for job in running:
                job.host.asked_at = job.host.asked_at or time.monotonic()
        self.post((job.host.name, Kill(job.number, dump)) for job in running)

    def is_idle(self, host: Host) -> bool:
        """Its last job is known to be gone. On a node that is cut off, that is never so."""
        with self.changed:
            return not host.loss and all(job.host is not host for job in self._jobs.values())

    def post(self, letters: Iterable[tuple[str, object]]) -> None:
        if (batch := list(letters)) and not self.failure:
            with suppress(ray.exceptions.RayError):  # The listening thread learns of it too.
                ray.get(self.mailbox.post.remote(batch))

    def lose(self, hosts: Collection[Host], reason: str) -> None:
        with self.changed:
            for host in hosts:
                host.loss = host.loss or reason
                self._hosts.pop(host.name, None)
                if not host.hello.done():
                    host.hello.set_exception(ConnectionError(reason))
            for job in [job for job in self._jobs.values() if job.host in hosts]:
                by_ray = _MEMORY_MONITOR in reason
                self._enter(Exited(job.number, _describe_loss(reason), out_of_memory=by_ray))
            self.changed.notify_all()

    def close(self, ray_died: bool) -> None:
        """Every host ends with the mailbox. No thread may wait in Ray when that is shut down."""
        self._closed, self.failure = True, self.failure or "the cluster has been closed"
        if not ray_died:
            ray.kill(self.mailbox)
        self._thread.join()

    def _ended(self, host: Host, served: Future[None]) -> None:
        error = served.exception()
        if isinstance(error, ray.exceptions.RayTaskError):
            error = error.cause
        self.lose([host], f"{type(error).__name__}: {error}" if error else "it was closed")

    def _listen(self) -> None:
        try:
            while not self.failure:
                letters = ray.get(self.mailbox.take.remote(DRIVER, _LISTEN_S))
                with self.changed:
                    for letter in letters:
                        self._enter(letter)
                    self._kill_frozen_hosts()
                    self.changed.notify_all()
        except ray.exceptions.RayActorError as error:
            self.failure = self.failure or f"{_NO_MAILBOX}: {error}"
        except Exception as error:
            self.failure = self.failure or str(error)
        with self.changed:
            self.lose(list(self._hosts.values()), self.failure)

    def _enter(self, letter: object) -> None:
        match letter:
            case Message(number) if job := self._jobs.get(number):
                job.listener(letter)
            case Exited(number) if job := self._jobs.pop(number, None):
                job.listener(letter)
            case Heard(name) if host := self._hosts.get(name):
                host.asked_at = None
                self._pinged.pop(host.node, None)
            case Hello(name, node, group=str(group)):
                host = self._hosts[name] = Host(name, node)
                host.hello.set_result(letter)
                self.groups[group](host)
            case Hello(name) if host := self._hosts.get(name):
                host.hello.set_result(letter)
                self._pinged.pop(host.node, None)
            case Broken(group):
                self.groups[group](letter)

    def _kill_frozen_hosts(self) -> None:
        """Ray would take ten minutes to give one up."""
        for host in self._hosts.values():
            if host.asked_at and host.hello.done() and time.monotonic() - host.asked_at > _FROZEN_S:
                host.asked_at = None
                run_on(host.node, os.kill, host.hello.result().pid, signal.SIGKILL)


def run_on(node: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    future: Future[Any] = _call.options(**_on(node)).remote(function, *arguments).future()
    return future


def _describe_loss(reason: str) -> str:
    if _MEMORY_MONITOR in reason:
        return "Ray's memory monitor ended its host"
    return _NO_MAILBOX if reason.startswith(_NO_MAILBOX) else "its Ray worker is gone"


def _on(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


@ray.remote(max_retries=0)
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@ray.remote(max_retries=0)
def _serve(recipe: bytes, mailbox: list[Any]) -> None:
    """Ray sends this by value, so a node without Orchestra can still say what it lacks."""
    pickle.loads(recipe)(*mailbox)
