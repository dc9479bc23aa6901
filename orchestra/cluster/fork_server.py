"""One process on each node that has imported torch, and forks the jobs of all the node's hosts.

It never starts CUDA or a thread, so a fork of it is as good as a new process. Whichever host
needs it first starts it, and it ends when the last has let go.
"""

import errno
import fcntl
import gc
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

_IMPORT_LIMIT_S = 900
_TRIES = 3
_NUMBER = struct.Struct("i")


class Descriptors(NamedTuple):
    """A job's ends of its pipes."""

    line: int
    lifeline: int
    """The job's process group is killed when the other end closes."""
    output: int


class ForkServer:
    """A host's hold on the server of that name."""

    def __init__(self, name: str, modules: Sequence[str]) -> None:
        # An abstract address leaves no file behind, and only one process can bind it.
        self._address, self._modules = f"\0orchestra-{name}", modules
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._hold = self._connect()

    def fork(self, descriptors: Descriptors) -> tuple[int, socket.socket]:
        """The job's pid, and a socket from which `read_number` gets its exit status."""
        for _ in range(_TRIES):
            with self._lock:
                if wait([self._hold], 0):  # The server has gone.
                    self._hold.close()
                    self._hold = self._connect()
                request = self._connect()
            with suppress(ConnectionError):
                socket.send_fds(request, [b"."], descriptors)
            if pid := read_number(request):
                return pid, request
            request.close()
            with self._lock, suppress(subprocess.TimeoutExpired):
                if self._process and self._process.wait(1) not in (0, -signal.SIGKILL):
                    self._modules = ()  # An import crashed it. A job will show which.
        raise ChildProcessError("the fork server keeps ending")

    def close(self) -> None:
        self._hold.close()

    def _connect(self) -> socket.socket:
        while True:
            client = _new_socket()
            if not client.connect_ex(self._address):
                if not _is_ours(client):
                    raise PermissionError("another user has the fork server's address")
                return client
            client.close()
            self._start()

    def _start(self) -> None:
        with _new_socket() as listener:
            try:
                listener.bind(self._address)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:  # Another host was quicker.
                    return
                raise
            listener.listen(socket.SOMAXCONN)
            command = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), *self._modules]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                    "PYTHONUNBUFFERED": "1",
                    "OMP_NUM_THREADS": "1",
                    "JE_ARROW_MALLOC_CONF": "background_thread:false",
                    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking CUDA itself would start it.
                },
            )


def server_of_node(name: str, modules: Sequence[str], among_others: bool, node: str) -> ForkServer:
    """Several nodes may share a machine, each with its own environment."""
    return ForkServer(f"{name}-{node[:16]}" if among_others else name, modules)


def read_number(source: socket.socket) -> int | None:
    with suppress(ConnectionError, struct.error):
        return int(_NUMBER.unpack(source.recv(_NUMBER.size))[0])
    return None


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _is_ours(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def _import(modules: Sequence[str]) -> None:
    """A quarter of the time would go to the collector, walking objects that never die."""
    signal.alarm(_IMPORT_LIMIT_S)
    gc.disable()
    for name in modules:
        with suppress(Exception):  # The job that needs it reports the error.
            import_module(name)
    gc.freeze()
    gc.enable()
    signal.alarm(0)


def _serve(listener: socket.socket) -> Descriptors:
    """Returns only in a job's process."""
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    clients: list[socket.socket] = []
    jobs: dict[int, socket.socket] = {}
    while ready := select.select([listener, woken, *clients], [], [], None if clients else 0.2)[0]:
        for one in ready:
            if one is woken:
                woken.recv(4096)
                _reap(jobs)
            elif one is listener:
                if _is_ours(client := listener.accept()[0]):
                    clients.append(client)
            elif not (descriptors := _request(one)):
                clients.remove(one)
                one.close()
            elif pid := os.fork():
                jobs[pid] = one
                _tell(one, pid)
                for descriptor in descriptors:
                    os.close(descriptor)
            else:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (listener, woken, waker, *clients):
                    inherited.close()
                return Descriptors(*descriptors)
    os._exit(0)


def _request(client: socket.socket) -> list[int]:
    with suppress(ConnectionError):
        return socket.recv_fds(client, 1, len(Descriptors._fields))[1]
    return []


def _tell(client: socket.socket, number: int) -> None:
    with suppress(OSError):
        client.send(_NUMBER.pack(number))


def _reap(jobs: dict[int, socket.socket]) -> None:
    for pid in list(jobs):
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            with suppress(OSError):  # What it started goes with it.
                os.killpg(pid, signal.SIGKILL)
            _tell(jobs.pop(pid), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _die_with_host(lifeline: int) -> None:
    """The kernel does it, so it works while the job is frozen or holds the interpreter."""
    os.setsid()
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if wait([lifeline], 0):
        os._exit(1)


def _become_job(descriptors: Descriptors) -> None:
    _die_with_host(descriptors.lifeline)
    with suppress(OSError):  # Ray gives this to its workers, which would then be killed first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    os.dup2(descriptors.output, 1)
    os.dup2(descriptors.output, 2)
    connection = Connection(descriptors.line)
    environment, directory, sys.path[:] = pickle.loads(connection.recv_bytes())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    import_module("orchestra.cluster.job").run(connection)


if __name__ == "__main__":
    _import(["orchestra.cluster.job", *sys.argv[2:]])
    _become_job(_serve(socket.socket(fileno=int(sys.argv[1]))))
