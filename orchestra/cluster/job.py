"""The inside of a job: a forked process that calls one function, with a line to the driver."""

import faulthandler
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from orchestra.cluster.shipping import dumps_whole
from orchestra.training.messages import Beat, Report, Trained, kinds_of

DUMP_SIGNAL = signal.SIGUSR1
HUNG, CRASHED, KILLED = "Hung", "Crashed", "Killed"


@dataclass(frozen=True)
class Outcome:
    """How a call on a node ended. An error is text, since the object may not survive pickling."""

    value: Any = None
    error: str = ""
    kinds: tuple[str, ...] = ()
    """The names of the error's class and its bases; or `HUNG`, `CRASHED` or `KILLED`."""

    @classmethod
    def of_error(cls, error: BaseException) -> "Outcome":
        kinds = kinds_of(error)
        text = " ".join(str(error).split())[:400]
        return cls(error=f"{kinds[0]}: {text}" if text else kinds[0], kinds=kinds)


def attempt(function: Callable[..., Any], *arguments: Any) -> Outcome:
    try:
        return Outcome(function(*arguments))
    except (Exception, SystemExit) as error:
        return Outcome.of_error(error)


class Line:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def send(self, message: object, urgent: bool = True) -> None:
        try:
            data = pickle.dumps(message)
        except (pickle.PicklingError, AttributeError, TypeError):  # A class from a script, say.
            data = dumps_whole(message)
        self._connection.send_bytes(bytes([urgent]) + data)

    def receive(self) -> Any:
        return pickle.loads(self._connection.recv_bytes())


def run(connection: Connection) -> NoReturn:
    faulthandler.register(DUMP_SIGNAL)
    status = 0
    try:
        function, arguments = (line := Line(connection)).receive()
        if (threads := int(os.environ["OMP_NUM_THREADS"])) > 1:  # The server's libraries have one.
            import_module("threadpoolctl").threadpool_limits(threads)
        function(line, *arguments)
    except BaseException:
        traceback.print_exc()
        status = 1
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)  # A thread may be stuck in a collective.


def answer_calls(line: Line, function: Callable[..., Any]) -> None:
    """A job that checks a node, or applies a model."""
    while True:
        line.send(attempt(lambda: function(*line.receive())))


def train(line: Line, rank: int, workers: int, device: str, node: str, address: str) -> None:
    """A job that is one rank of an attempt."""
    from orchestra.training.loop import work

    def send(reports: list[Report]) -> None:
        line.send(reports, urgent=not all(isinstance(one, Beat | Trained) for one in reports))

    work(rank, workers, device, node, send, line.receive, address)
