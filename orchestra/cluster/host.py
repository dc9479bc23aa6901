"""A host: a Ray worker that forks jobs and relays their messages. It never touches a device."""

import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import ray

from orchestra.cluster.fork_server import Descriptors, ForkServer, read_number
from orchestra.cluster.job import DUMP_SIGNAL
from orchestra.cluster.mailbox import DRIVER, Close, Exited, Heard, Hello, Kill, Message, Start

_DUMP_S = 0.1
EXIT_S = 30.0  # Inside a broken GPU driver, a process may never go.
_OUTPUT_BYTES = 16 << 10
_COUNT_S = 1.0
Post = Callable[[object, bool], None]


def serve(
    mailbox: Any,
    name: str,
    server: Callable[[str], ForkServer],
    group: str | None = None,
    rank: int = 0,
) -> None:
    """Until the driver says to close, or is gone. `server` is called with the node's id."""
    context, outbox = ray.get_runtime_context(), queue.SimpleQueue[tuple[object, bool]]()
    node, jobs = context.get_node_id(), dict[int, _Job]()
    gpus = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    address, reservation = ray.util.get_node_ip_address(), ray.util.get_current_placement_group()
    # For a job that turns out to need Ray.
    joining = {"RAY_ADDRESS": context.gcs_address, "RAY_NAMESPACE": context.namespace}

    def post(letter: object, urgent: bool = True) -> None:
        outbox.put((letter, urgent))
        if isinstance(letter, Exited):
            jobs.pop(letter.job, None)

    with ExitStack() as stack, suppress(ray.exceptions.RayError):
        forks = stack.enter_context(closing(server(node)))
        threading.Thread(target=_deliver, args=[outbox, mailbox], daemon=True).start()
        stack.callback(post, None)
        post(Hello(name, node, address, os.getpid(), gpus, group, rank, group and reservation))
        for letter in _letters(mailbox, name):
            match letter:
                case Start(number, entry, environment):
                    jobs[number] = _Job(number, entry, joining | dict(environment), post)
                    jobs[number].start(forks)
                case Message(number, data) if job := jobs.get(number):
                    job.send(data)
                case Kill(number, dump):
                    post(Heard(name))
                    if job := jobs.get(number):
                        job.kill(dump)
                case Close():
                    break
    for job in list(jobs.values()):
        job.kill(dump=False)


def _letters(mailbox: Any, name: str) -> Iterator[object]:
    while True:
        yield from ray.get(mailbox.take.remote(name))


def _deliver(outbox: queue.SimpleQueue[tuple[object, bool]], mailbox: Any) -> None:
    """One call at a time, which keeps the letters in order."""
    with suppress(ray.exceptions.RayError):
        while True:
            batch = [outbox.get(), *(outbox.get() for _ in range(outbox.qsize()))]
            if any(letter is None for letter, _ in batch):
                return
            letters: Any = [(DRIVER, letter) for letter, _ in batch]
            if urgent := any(urgent for _, urgent in batch):
                # Evaluation states go through the object store. An object dies with its worker,
                # so the mailbox must have its value before the call returns.
                letters = ray.put(letters)
            ray.get(mailbox.post.remote(letters, urgent))


class _Job:
    def __init__(self, number: int, entry: bytes, environment: dict[str, str], post: Post) -> None:
        self._number, self._post = number, post
        self._line, self._their_line = Pipe()
        self._their_lifeline, self._lifeline = Pipe(duplex=False)
        self._output, self._their_output = Pipe(duplex=False)
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._pid: int | None = None
        self._printed = b""
        self._killed = threading.Lock()
        self._oom_counts = deque([oom_kills()] * 2, maxlen=2)
        self._counted = time.monotonic()
        self._overdue = threading.Timer(EXIT_S, post, [Exited(number, "it does not end"), True])
        self._overdue.daemon = True
        self.send(pickle.dumps(({**os.environ, **environment}, os.getcwd(), sys.path)))
        self.send(entry)

    def start(self, server: ForkServer) -> None:
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._watch, args=[server], daemon=True).start()

    def send(self, data: bytes) -> None:
        self._inbox.put(data)

    def kill(self, dump: bool) -> None:
        if not self._killed.acquire(blocking=False):
            return
        if dump and self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, DUMP_SIGNAL)
                time.sleep(_DUMP_S)
        self._lifeline.close()
        self._overdue.start()

    def _write(self) -> None:
        """A frozen job reads nothing, and must not hold up the order to kill it."""
        with suppress(OSError):
            for data in iter(self._inbox.get, None):
                self._line.send_bytes(data)

    def _watch(self, server: ForkServer) -> None:
        theirs = self._their_line, self._their_lifeline, self._their_output
        try:
            self._pid, watched = server.fork(Descriptors(*(end.fileno() for end in theirs)))
        except OSError as error:
            exited = Exited(self._number, f"it could not be started: {error}")
        else:
            for end in theirs:
                end.close()
            with watched:
                exited = self._exited(self._relay(watched))
        self._inbox.put(None)
        self.kill(dump=False)
        self._overdue.cancel()
        self._post(exited, True)

    def _relay(self, watched: socket.socket) -> int | None:
        """Until the job has ended, and all that it said is passed on. Gives its exit status."""
        sources: list[Connection | socket.socket] = [self._line, self._output, watched]
        status = None
        while sources:
            ready = wait(sources, _COUNT_S if status is None else 0)
            if not ready and status is not None:
                break
            if time.monotonic() - self._counted >= _COUNT_S:
                self._oom_counts.append(oom_kills())
                self._counted = time.monotonic()
            if watched in ready:
                status = read_number(watched)
                sources.remove(watched)
            if self._line in ready and not self._relay_message():
                sources.remove(self._line)
            if self._output in ready and not self._relay_output():
                sources.remove(self._output)
            if sources == [self._output] and status is None and self._pid:
                with suppress(ProcessLookupError):  # The server would have, had it lived.
                    os.killpg(self._pid, signal.SIGKILL)
                break
        return status

    def _relay_message(self) -> bool:
        try:
            data = self._line.recv_bytes()
        except (EOFError, OSError):
            return False
        self._post(Message(self._number, data[1:]), bool(data[0]))
        return True

    def _relay_output(self) -> bool:
        text = os.read(self._output.fileno(), _OUTPUT_BYTES)
        self._printed = (self._printed + text)[-_OUTPUT_BYTES:]
        with suppress(OSError):
            os.write(2, text)
        return bool(text)

    def _exited(self, status: int | None) -> Exited:
        output = self._printed.decode(errors="replace")
        if status is None:
            return Exited(self._number, "its fork server had gone too", output=output)
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        # Every SIGKILL looks alike, so only a kill that the kernel has just counted is for memory.
        by_kernel = status == -signal.SIGKILL and oom_kills() > self._oom_counts[0]
        return Exited(self._number, str(how), status, by_kernel, output)


def oom_kills() -> int:
    """How many processes of this cgroup the kernel has killed for memory."""
    files: list[str] = []
    for entry in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = entry.split(":", 2)
        # A container may see its own cgroup as the root, under the host's name for it.
        if "memory" in controllers.split(","):
            files[:0] = [f"/sys/fs/cgroup/memory{at}/memory.oom_control" for at in (path, "")]
        elif not controllers:
            files += [f"/sys/fs/cgroup{at}/memory.events" for at in (path, "")]
    for file in (*files, "/proc/vmstat"):
        with suppress(OSError, KeyError):
            return int(dict(map(str.split, Path(file).read_text().splitlines()))["oom_kill"])
    return 0
