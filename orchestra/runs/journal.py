"""`metrics.jsonl` and `events.jsonl`: one JSON object a line."""

import io
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from orchestra.runs.lines import open_lines
from orchestra.storage import Location

METRICS, EVENTS = "metrics.jsonl", "events.jsonl"

Record = dict[str, Any]


def read_records(location: Location) -> Iterator[Record]:
    """A line that a crash cut short is passed over."""
    with suppress(FileNotFoundError):
        yield from _parse(location.read_bytes())


def _parse(content: bytes) -> Iterator[Record]:
    for line in io.BytesIO(content):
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
        self._metrics, self._events = open_lines(run / METRICS), open_lines(run / EVENTS)
        self.latest: dict[str, Record] = {}
        """Each split's last record."""
        self.valid_losses: dict[int, float] = {}
        self.listeners: list[Callable[[Record], None]] = []
        """Told of each new event and metric record. They must neither block nor raise."""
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
        self._events.add(_line(record))
        self._tell(record)

    def metric(self, record: Record) -> None:
        """Write the record, unless its split has reached that step already."""
        if record["step"] > self.last_step(record["split"]):
            self._metrics.add(_line(record := json_safe(record)))
            self._note(record)
            self._tell(record)

    def rewind(self, step: int) -> None:
        """Forget the metrics of steps that were lost and will be made again."""
        if all(record["step"] <= step for record in self.latest.values()):
            return
        kept = [record for record in _parse(self._metrics.content()) if record["step"] <= step]
        self._metrics.replace(b"".join(map(_line, kept)))
        self.latest, self.valid_losses = {}, {}
        for record in kept:
            self._note(record)

    def flush(self) -> None:
        self._metrics.flush()
        self._events.flush()

    def _tell(self, record: Record) -> None:
        for listener in self.listeners:
            listener(record)

    def _note(self, record: Record) -> None:
        self.latest[record["split"]] = record
        self.valid_losses.update(valid_losses([record]))


def valid_losses(records: Iterable[Record]) -> dict[int, float]:
    return {
        record["step"]: record["loss"]
        for record in records
        if record["split"] == "valid" and record.get("loss") is not None
    }


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"
