"""A mixture's table, and the changes that its curves are marked with."""

from collections.abc import Mapping, Sequence

from orchestra.runs.journal import Record, mix_changes
from orchestra.runs.mixture import beats_baselines, by_rows, passes, share
from orchestra.runs.report.timeline import Timeline
from orchestra.runs.report.wording import figure, some, text

_MOST_SOURCES, _MOST_CHANGES, _MOST_BASELINES, _MOST_WEIGHTS = 1000, 100, 6, 8


def source_table(mix: Mapping[str, Record]) -> Record:
    shown = by_rows(mix)[:_MOST_SOURCES]
    marks = [_baselines(source["valid"] or {}) for _, source in shown]
    names = list(dict.fromkeys(name for own in marks for name in own))[:_MOST_BASELINES]
    rows = [
        {
            "name": text(name, 120),
            "weight": share(source["weight"]),
            "rows": figure(source["rows"]),
            "passes": passes(source["passes"]),
            "loss": figure((source["valid"] or {}).get("loss")),
            "tone": {True: "good", False: "bad", None: ""}[beats_baselines(source["valid"] or {})],
            "baselines": [figure(own.get(baseline)) for baseline in names],
        }
        for (name, source), own in zip(shown, marks, strict=True)
    ]
    baselines = [text(name, 40) for name in names]
    return {"baselines": baselines, "rows": rows, "left_out": len(mix) - len(rows)}


def changes(events: Sequence[Record], clock: Timeline) -> list[Record]:
    """The last ones that the user made to the run, oldest first."""
    extensions = [event for event in events if event["event"] == "extended"]
    found = sorted(extensions + mix_changes(events), key=lambda event: event["time"])
    return [
        {
            "what": event["event"].replace("_", " "),
            "step": event["step"],
            "at": round(clock.elapsed(event["time"]), 3),
            "detail": _extension(event) if event["event"] == "extended" else _new_weights(event),
        }
        for event in found[-_MOST_CHANGES:]
    ]


def _baselines(figures: Record) -> Record:
    return given if isinstance(given := figures.get("baselines"), dict) else {}


def _extension(event: Record) -> str:
    kept = f" The shorter run's weights are in {text(event['kept'])}." if event.get("kept") else ""
    return f"From {event['from_steps']:,} steps to {event['steps']:,}.{kept}"


def _new_weights(event: Record) -> str:
    added = f"Added {some(event['added'], _MOST_WEIGHTS)}. " if event["added"] else ""
    ranked = sorted(event["weights"].items(), key=lambda one: -one[1])
    return f"{added}Shares: {some([f'{n} {share(w)}' for n, w in ranked], _MOST_WEIGHTS)}."
