"""The process that holds a tracker's client.

Its standard input is a socket to the driver. It reads the run's description and then lists of
records, and answers each with lines that end in a `done` or an `error`. It outlives a driver
that is killed, for long enough to close the tracker's run.
"""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module

from orchestra.errors import masked
from orchestra.runs.feed import BEHIND
from orchestra.runs.journal import Record, read_metrics
from orchestra.runs.mixture import mix_of
from orchestra.runs.trackers.base import Bookmark, Client
from orchestra.storage import Location

_BATCH = 1000
_ORPHAN_S = 60.0


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler's; the driver has more to send.
    driver = socket.socket(fileno=os.dup(0))
    driver.setblocking(True)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_when_orphaned, args=[os.getppid()], daemon=True).start()

    def answer(fields: Record) -> None:
        with suppress(OSError):
            driver.sendall(json.dumps(fields).encode() + b"\n")

    try:
        _serve(_messages(driver), answer)
    except Exception as error:
        answer({"error": _without_credentials(f"{type(error).__name__}: {error}")})


def _serve(messages: Iterable[list[Record]], answer: Callable[[Record], None]) -> None:
    client, status = None, "failed"
    for message in messages:
        if client is None:
            client = _client(**message[0])
            answer({"where": _without_credentials(client.open())})
        elif message[0].get("event") == "ended":
            status = message[0]["status"]
            break
        else:
            if BEHIND in message:
                _forward(client, read_metrics(client.run), answer)
            _forward(client, message, answer)
        answer({"done": True})
    if client:
        client.close(status)
    answer({"done": True})


def _messages(driver: socket.socket) -> Iterable[list[Record]]:
    with suppress(OSError, ValueError):  # The driver died, perhaps in the middle of a line.
        for line in driver.makefile("rb"):
            yield json.loads(line)


def _client(tracker: str, run: str, settings: Record, extensions: int) -> Client:
    made: type[Client] = import_module(f"orchestra.runs.trackers.to_{tracker}").Tracker
    bookmark = Bookmark.of(Location(run), tracker)
    if bookmark.extensions != extensions:  # It has the shorter run's decay, and cannot drop it.
        bookmark = Bookmark(bookmark.location, extensions=extensions)
    return made(Location(run), settings, bookmark)


def _forward(client: Client, records: Iterable[Record], answer: Callable[[Record], None]) -> None:
    sent = client.bookmark.sent
    for batch in _batches(_beyond(dict(sent), records)):
        client.send(batch)
        sent.update({record["split"]: record["step"] for record in batch})
        client.bookmark.save()
        answer({"alive": True})


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """A mixture's source takes about as long to send as a record."""
    batch, size = [], 0
    for record in records:
        batch.append(record)
        if (size := size + 1 + len(mix_of(record))) >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _beyond(reached: dict[str, int], records: Iterable[Record]) -> Iterator[Record]:
    """A step that was lost and made again is not sent again: no tracker can take one back."""
    for record in records:
        if record != BEHIND and record["step"] > reached[record["split"]]:
            reached[record["split"]] = record["step"]
            yield record


def _without_credentials(text: str) -> str:
    return masked(" ".join(text.split())).replace("://***@", "://")[:500]


def _end_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_ORPHAN_S)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
