"""`metrics.jsonl` and `events.jsonl`: one JSON object a line."""

import json
import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from orchestra.errors import StorageError
from orchestra.storage import Location

log = logging.getLogger(__name__)
METRICS, EVENTS = "metrics.jsonl", "events.jsonl"
_RETRY_S = 30.0

Record = dict[str, Any]


def read_records(location: Location) -> Iterator[Record]:
    """A line that a crash cut short is passed over."""
    with suppress(FileNotFoundError):
        for line in location.read_bytes().splitlines():
            with suppress(ValueError):
                if isinstance(record := json.loads(line), dict):
                    yield record


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity; those become null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Journal:
    """Only the driver that holds the run's claim makes one."""

    def __init__(self, run: Location) -> None:
        self._metrics, self._events = _Lines(run / METRICS), _Lines(run / EVENTS)
        self.latest: dict[str, Record] = {}
        """Each split's last record."""
        self.valid_losses: dict[int, float] = {}
        self.events = list(read_records(run / EVENTS))
        for record in read_records(run / METRICS):
            self._note(record)

    def last_step(self, split: str) -> int:
        return int(self.latest[split]["step"]) if split in self.latest else 0

    @property
    def last_time(self) -> float:
        return float(max(record["time"] for record in [*self.events[-1:], *self.latest.values()]))

    def event(self, name: str, **fields: Any) -> None:
        self.events.append(record := json_safe({"time": time.time(), "event": name, **fields}))
        self._events.add(record)

    def metric(self, record: Record) -> None:
        """Write the record, unless its split has reached that step already."""
        if record["step"] > self.last_step(record["split"]):
            self._metrics.add(record := json_safe(record))
            self._note(record)

    def rewind(self, step: int) -> None:
        """Forget the metrics of steps that were lost and will be made again."""
        if all(record["step"] <= step for record in self.latest.values()):
            return
        self.flush()
        kept = [record for record in read_records(self._metrics.location) if record["step"] <= step]
        self._metrics.location.write_bytes(b"".join(map(_line, kept)))
        self.latest, self.valid_losses = {}, {}
        for record in kept:
            self._note(record)

    def flush(self) -> None:
        self._metrics.flush()
        self._events.flush()

    def _note(self, record: Record) -> None:
        self.latest[record["split"]] = record
        self.valid_losses.update(valid_losses([record]))


def valid_losses(records: Iterable[Record]) -> dict[int, float]:
    return {
        record["step"]: record["loss"]
        for record in records
        if record["split"] == "valid" and record.get("loss") is not None
    }


class _Lines:
    """While storage fails, lines wait in memory: the journal never stops training."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._lock = threading.Lock()
        self._retry_at = 0.0
        content = location.read_bytes() if location.exists() else b""
        if content and not content.endswith(b"\n"):
            location.write_bytes(content[: content.rfind(b"\n") + 1])
        self._waiting: list[bytes] = []

    def add(self, record: Record) -> None:
        with self._lock:
            self._waiting.append(_line(record))
        if time.monotonic() >= self._retry_at:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            try:
                if self._waiting:
                    self.location.append(b"".join(self._waiting))
                    self._waiting.clear()
            except StorageError as error:
                self._retry_at = time.monotonic() + _RETRY_S
                log.warning("%s", error)


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"
