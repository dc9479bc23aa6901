"""`summary.json`, and the same figures for a run that is still going, from the journals."""

from collections.abc import Mapping, Sequence
from typing import Any

from orchestra.runs.claim import live_driver
from orchestra.runs.entries import Summary
from orchestra.runs.journal import Record, note_latest, read_events, read_metrics
from orchestra.runs.mixture import sources, without_mix
from orchestra.runs.record import RECORD, RunRecord
from orchestra.storage import Location
from orchestra.storage.documents import conform, document
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.step_file import read_step_file

SUMMARY, REPORT = "summary.json", "report.html"
_FAULT_FIELDS = ("kind", "step", "rank", "ranks", "node", "detail")


def summarize(
    status: str, step: int, events: Sequence[Record], latest: Mapping[str, Record]
) -> dict[str, Any]:
    def last(name: str, field: str, default: Any = None) -> Any:
        return next((e[field] for e in reversed(events) if e["event"] == name), default)

    def figures(split: str) -> Record | None:
        record = latest.get(split)
        own = record and without_mix(record)
        return own and {k: v for k, v in own.items() if k not in ("split", "time")}

    tests = [e["test"] for e in events if e["event"] == "tested" and e["step"] == step]
    wall_s = sum(end - start for start, end in command_spans(events, latest))
    return {
        "status": status,
        "step": step,
        "parameters": last("model_built", "parameters"),
        "workers": last("group_started", "workers", 0),
        "peak_memory_bytes": last("peak_memory", "bytes"),
        "restarts": sum(event["event"] == "restart" for event in events),
        "steps_lost": sum(event.get("steps_lost", 0) for event in events),
        "train": figures("train"),
        "valid": figures("valid"),
        **({"mix": mix} if (mix := sources(latest)) else {}),
        **({"test": tests[-1]} if tests else {}),
        "faults": _faults(events),
        "wall_s": wall_s,
        "kept_share": last("checkpoint", "train_s", 0.0) / wall_s if wall_s else 0.0,
    }


def current_status(run: Location, latest: dict[str, Record] | None = None) -> dict[str, Any]:
    """The summary as of now. A run whose driver died without a word counts as `stopped`.

    `latest` is each split's last record, if the caller has read the metrics already.
    """
    events = read_events(run)
    steps = RunRecord.read(run).steps if (run / RECORD).exists() or not events else None
    if events and events[-1]["event"] == "ended" and (run / SUMMARY).exists():
        return {**read_summary(run), "steps": steps, "path": str(run)}
    running = live_driver(run) is not None
    if latest is None:
        latest = {}
        for one in read_metrics(run):
            note_latest(latest, one)
    step = max((checkpoint.step for checkpoint in Checkpoint.all_of(run)), default=0)
    if running:
        step = max(step, read_step_file(run), *(record["step"] for record in latest.values()))
    summary = summarize("running" if running else "stopped", step, events, latest)
    return {**summary, "steps": steps, "path": str(run)}


def read_summary(run: Location) -> dict[str, Any]:
    remedy = "Delete it: the run's own command writes it again."
    with document(run / SUMMARY, None, remedy) as stored:
        return dict(conform(Summary, stored))


def _faults(events: Sequence[Record]) -> list[Record]:
    """A fault costs the time until the run has passed the step that it had reached."""
    faults: list[Record] = []
    unrecovered: list[Record] = []

    def settle(until: float) -> None:
        for fault in unrecovered:
            fault["cost_s"] = until - fault["time"]
        unrecovered.clear()

    for event in events:
        if event["event"] == "fault":
            fault = {key: event[key] for key in _FAULT_FIELDS if key in event}
            faults.append({**fault, "time": event.get("since", event["time"]), "cost_s": 0.0})
            if "since" in event:  # It interrupted training.
                settle(event["since"])
                unrecovered.append(faults[-1])
        elif event["event"] == "resumed" and "lost_because" in event and unrecovered:
            unrecovered[-1].update({key: event[key] for key in ("steps_lost", "lost_because")})
        elif event["event"] in ("recovered", "ended"):
            settle(event["time"])
    return faults


def command_spans(events: Sequence[Record], latest: Mapping[str, Record]) -> list[list[float]]:
    """When each of the run's commands had a driver at work: its start and its end."""
    spans: list[list[float]] = []
    for event in events:
        if event["event"] == "started" or not spans:
            spans.append([event.get("since") or event["time"], event["time"]])
        spans[-1][1] = event["time"]
    if spans:
        spans[-1][1] = max(spans[-1][1], *(record["time"] for record in latest.values()), 0)
    return spans
