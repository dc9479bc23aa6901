"""`metrics.jsonl` and `events.jsonl`: one JSON object a line.

A line that is no record, such as one that a crash cut short, is passed over. A record that lacks
what its readers rely on is an error.
"""

import io
import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeGuard

from orchestra.errors import StorageError
from orchestra.runs.entries import EVENT_FIELDS, AnyEvent, Figures
from orchestra.runs.lines import open_lines, stored_lines
from orchestra.storage import Location
from orchestra.storage.documents import LONGEST_S, MisfitError, conform

METRICS, EVENTS = "metrics.jsonl", "events.jsonl"
MIX_SINCE = "mix_since"
"""In an evaluation, the step at which a mixture's weights last changed. Other weights give another
mean, so no earlier evaluation is compared with it."""

Record = dict[str, Any]
Ranks = dict[int, tuple[float, float]]
"""For each evaluated step. The least is the best."""


def read_metrics(run: Location) -> Iterator[Record]:
    return _records(run / METRICS, stored_lines(run / METRICS), _is_metric)


def mix_changes(events: Iterable[Record]) -> list[Record]:
    """Not those of the steps that were given up when the run was made longer."""
    standing: list[Record] = []
    for event in events:
        if event["event"] == "mix_changed":
            standing.append(event)
        elif event["event"] == "extended":
            standing = [change for change in standing if change["step"] <= event["step"]]
    return standing


def read_events(run: Location) -> list[Record]:
    content = stored_lines(run / EVENTS) if (run / EVENTS).exists() else b""
    return list(_records(run / EVENTS, content, _is_event))


def _records(file: Location, content: bytes, belongs: Callable[[Record], bool]) -> Iterator[Record]:
    for number, line in enumerate(io.BytesIO(content), 1):
        try:
            record = json.loads(line)
            if not (isinstance(record, dict) and _is_timed(record) and belongs(record)):
                continue
        except MisfitError as misfit:
            raise StorageError(
                f"Line {number} of {file} is damaged: {misfit}. Correct or delete that line."
            ) from None
        except (ValueError, RecursionError):
            continue
        yield record


def _is_timed(record: Record) -> bool:
    return type(record.get("time")) in (float, int) and abs(record["time"]) < LONGEST_S


def _is_metric(record: Record) -> bool:
    step, split = record.get("step"), record.get("split")
    if not (type(step) is int and 0 <= step < 2**63 and split in SPLITS):
        return False
    if split == "valid" or type(record.get("loss")) is not float or "baselines" in record:
        conform(Figures, record)  # The millions of plain training records are spared this.
    return True


def _is_event(record: Record) -> bool:
    if not isinstance(name := record.get("event"), str):
        return False
    conform(AnyEvent, record)
    conform(EVENT_FIELDS.get(name, AnyEvent), record)
    return True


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
        self._run = run
        self._metrics, self._events = open_lines(run / METRICS), open_lines(run / EVENTS)
        self.latest: dict[str, Record] = {}
        """Each split's last record."""
        self.ranks: Ranks = {}
        self.listeners: list[Callable[[Record], None]] = []
        """Told of each new event and metric record. They must neither block nor raise."""
        self.events = read_events(run)
        for record in read_metrics(run):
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
            if record["split"] == "valid" and "mix" in record:
                changes = (one["step"] for one in mix_changes(self.events))
                if since := max((at for at in changes if at <= record["step"]), default=0):
                    record = {**record, MIX_SINCE: since}
            self._metrics.add(_line(record := json_safe(record)))
            self._note(record)
            self._tell(record)

    def rewind(self, step: int) -> None:
        """Forget the metrics of steps that were lost and will be made again."""
        if all(record["step"] <= step for record in self.latest.values()):
            return
        records = _records(self._run / METRICS, self._metrics.content(), _is_metric)
        kept = [record for record in records if record["step"] <= step]
        self._metrics.replace(b"".join(map(_line, kept)))
        self.latest, self.ranks = {}, {}
        for record in kept:
            self._note(record)

    def flush(self) -> None:
        self._metrics.flush()
        self._events.flush()

    def _tell(self, record: Record) -> None:
        for listener in self.listeners:
            listener(record)

    def _note(self, record: Record) -> None:
        note_latest(self.latest, record)
        self.ranks.update(ranks([record]))


def note_latest(latest: dict[str, Record], record: Record) -> None:
    """Many sources are not counted in every training record, so their last count is kept."""
    split = record["split"]
    if split == "train" and "mix" not in record and "mix" in latest.get(split, ()):
        record = {**record, "mix": latest[split]["mix"]}
    latest[split] = record


def ranks(records: Iterable[Record]) -> Ranks:
    return {
        record["step"]: (-(task_score(record) or record.get(MIX_SINCE, 0.0)), record["loss"])
        for record in records
        if record["split"] == "valid"
        and record.get("loss") is not None
        and not has_collapsed(record)
    }


def has_collapsed(evaluation: Record) -> bool:
    """A collapsed codebook has a low loss, and has learnt nothing."""
    return any(
        isinstance(one, dict) and one.get("collapsed") is True for one in evaluation.values()
    )


def task_score(evaluation: Record) -> float | None:
    """The figure by which a fine-tuning's checkpoint is chosen."""
    task = evaluation.get("task")
    if not (isinstance(task, dict) and is_number(score := task.get(str(task.get("chosen_by"))))):
        return None
    return higher_is_better(task["chosen_by"], score)


def higher_is_better(metric: str, score: float) -> float:
    """The score, negated if it is an error rate."""
    return -score if metric == "wer" else score


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


SPLITS = ("train", "valid")
_LARGEST = sys.float_info.max


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) <= _LARGEST


def scalars(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """A nested one is named by its path, such as `baselines/markov`."""
    for name, value in record.items():
        if is_number(value):
            if prefix or name not in ("step", "time"):
                yield prefix + name, value
        elif isinstance(value, dict):
            yield from scalars(value, f"{prefix}{name}/")
