"""One run as the page shows it."""

import statistics
from dataclasses import dataclass
from typing import Any

from orchestra.runs.journal import Record, higher_is_better
from orchestra.runs.mixture import lowest_baseline, mix_of, without_mix
from orchestra.runs.progress import metric_name, size
from orchestra.runs.record import RECORD, RunRecord
from orchestra.runs.report import mixture, scores, tables
from orchestra.runs.report.curve import MOST_SPANS, Curve, Point
from orchestra.runs.report.history import BASELINE, History
from orchestra.runs.report.timeline import Timeline
from orchestra.runs.report.verdict import best_baseline, loss_unit, tested, verdict
from orchestra.runs.report.wording import NOTHING, amount, duration, figure, text
from orchestra.storage import Location

_MOST_MARKS = 300
_MOST_SPANS_IN_ALL = 12_000


@dataclass(frozen=True)
class RunView:
    facts: Record
    """For the template."""
    drawn: Record
    """For the charts."""


def view_of(run: Location, summary: Record, history: History, among: int = 1) -> RunView:
    """`among` is the number of runs on the page, which share its room."""
    record = RunRecord.read(run) if (run / RECORD).exists() else None
    clock, events = Timeline(history), history.events
    incidents = tables.incidents(events, summary["faults"], clock)
    spent, test = clock.time_spent(), summary.get("test")
    settings, changes = record.settings if record else {}, mixture.changes(events, clock)
    facts = {
        "name": text(run.name),
        "path": text(str(run)),
        "status": summary["status"],
        "error": text(summary.get("error", "")),
        "about": _about(record, summary, history),
        "verdict": tested(test) if test else verdict(history, loss_unit(settings)),
        "test": test and {"caption": text(scores.caption(test)), "rows": scores.score_rows(test)},
        "matrices": scores.matrices(summary, without_mix(history.latest.get("valid", {}))),
        "scatter": test and scores.scatter(test),
        "tiles": _tiles(record, summary, history),
        "sources": mixture.source_table(summary.get("mix", {})),
        "changes": [{**change, "at": duration(change["at"])} for change in changes],
        "spent": [
            (name, duration(seconds), seconds / clock.length_s)
            for name, seconds in spent.items()
            if seconds
        ],
        "incidents": tables.incident_rows(incidents),
        "incident_count": len(incidents),
        "checks": tables.node_checks(events),
        "contents": record and tables.contents(record.dataset, record.training_rows_label),
        "skipped": record and tables.skipped(record.dataset),
        "settings": settings,
        "blocks": record and record.blocks,
    }
    drawn = {
        "curves": _curves(history, clock, among),
        "phases": [(name, round(start, 3), round(end, 3)) for name, start, end in clock.phases()],
        "marks": [
            {"what": text(mark["what"], 60), **{k: mark[k] for k in ("step", "at", "is_fault")}}
            for mark in _spread(incidents, clock.length_s)
        ],
        "changes": [{key: one[key] for key in ("what", "step", "at")} for one in changes],
        "length": clock.length_s,
    }
    return RunView(facts, drawn)


def _about(record: RunRecord | None, summary: Record, history: History) -> list[str]:
    group = next((e for e in reversed(history.events) if e["event"] == "group_started"), None)
    parts = [text(record.workload)] if record else []
    if summary["parameters"]:
        parts.append(f"{amount(summary['parameters'])} parameters")
    if group:
        workers = f"{group['workers']} worker{'s' * (group['workers'] != 1)}"
        parts.append(f"{workers} on {group['device']}, {group['precision']}")
    if peak := summary.get("peak_memory_bytes"):
        parts.append(f"peak memory {size(peak)} a worker")
    return parts


def _tiles(record: RunRecord | None, summary: Record, history: History) -> list[tuple[str, ...]]:
    """Each one's title, figure and footnote."""
    valid, baseline = history.latest.get("valid", {}), best_baseline(history)
    curves = history.curves["train"]
    unit = "tokens" if "tokens_per_s" in curves else "rows"
    rate, use = curves.get(f"{unit}_per_s"), curves.get("mfu")
    evaluated = f"{figure(valid.get('rows'))} rows, step {figure(valid.get('step'))}"
    own = "Held-out loss", figure(valid.get("loss")), evaluated if valid else "not evaluated"
    if test := summary.get("test"):
        metric = test["chosen_by"]
        own = (
            f"Test {text(metric_name(metric))}",
            figure(test.get(metric)),
            f"{test['items']:,} items",
        )
        marks = ((name, one.get(metric) or 0.0) for name, one in test["baselines"].items())
        baseline = max(marks, key=lambda mark: higher_is_better(metric, mark[1]), default=None)
    return [
        own,
        (
            "Best baseline",
            figure(baseline[1]) if baseline else NOTHING,
            text(baseline[0]) if baseline else "none",
        ),
        ("Steps", figure(summary["step"]), f"of {figure(record.steps)}" if record else ""),
        (
            "Throughput",
            amount(_median(rate)) if rate else NOTHING,
            f"{unit}/s, median" + (f"; MFU {_median(use):.0%}" if use else ""),
        ),
        ("Time", duration(summary["wall_s"]), f"{summary['kept_share']:.0%} on kept steps"),
        (
            "Faults",
            figure(len(summary["faults"])),
            f"restarts: {summary['restarts']:,}, steps lost: {summary['steps_lost']:,}",
        ),
    ]


def _median(curve: Curve) -> float:
    return statistics.median(point.value for point in curve.means())


def _curves(history: History, clock: Timeline, among: int) -> Record:
    def columns(points: list[Point]) -> Record:
        return {
            "step": [round(point.step) for point in points],
            "at": [round(clock.elapsed(point.time), 3) for point in points],
            "value": [float(f"{point.value:.6g}") for point in points],
        }

    count = sum(map(len, [*history.curves.values(), *history.sources.values()])) or 1
    most_spans = min(MOST_SPANS, max(20, _MOST_SPANS_IN_ALL // (among * count)))
    drawn: dict[str, Any] = {"train": [], "valid": [], "baselines": [], "sources": []}
    for split, curves in history.curves.items():
        for name, curve in curves.items():
            curve.thin(most_spans)
            lines = {"records": columns(curve.extremes())}
            if split == "train":
                lines["means"] = columns(curve.means())
            group = "baselines" if name.startswith(BASELINE) else split
            drawn[group].append({"name": text(name.removeprefix(BASELINE), 80), **lines})
    held_out = mix_of(history.latest.get("valid"))
    for name, curves in history.sources.items():
        best = lowest_baseline(held_out.get(name, {}))
        source: Record = {"name": text(name, 80), "baseline": best and (text(best[0], 80), best[1])}
        for what, curve in curves.items():
            curve.thin(most_spans)
            source[what] = columns(curve.extremes())
        drawn["sources"].append(source)
    return drawn


def _spread(incidents: list[Record], length_s: float) -> list[Record]:
    """Of many, one of each kind stands for its stretch of the axis."""
    if len(incidents) <= _MOST_MARKS:
        return incidents
    stretch_s = (length_s or 1.0) / _MOST_MARKS * len({mark["what"] for mark in incidents})
    return list({(mark["at"] // stretch_s, mark["what"]): mark for mark in incidents}.values())
