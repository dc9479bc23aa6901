"""From the journal to a thread that may be slow: a queue that never blocks and never grows."""

import threading

from orchestra.runs.journal import Record

CAPACITY = 10_000
BEHIND: Record = {"event": "behind"}
"""Stands in for records that were dropped. The journal's files have them."""


class Feed:
    def __init__(self) -> None:
        self._waiting: list[Record] = []
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def put(self, record: Record) -> None:
        with self._lock:
            if len(self._waiting) >= CAPACITY:
                self._waiting = [BEHIND]
            self._waiting.append(record)

    def close(self) -> None:
        self._closed.set()

    def gather(self, seconds: float) -> tuple[list[Record], bool]:
        """What has come within that time, and whether it is the last. Closing ends the wait."""
        closed = self._closed.wait(seconds)
        with self._lock:
            taken, self._waiting = self._waiting, []
        return taken, closed
