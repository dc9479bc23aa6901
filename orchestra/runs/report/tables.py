"""The page's tables. Each is cut to a bounded length, and says what it left out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestra.contract.source import Dataset
from orchestra.runs.differences import spelled_out
from orchestra.runs.journal import Record, is_number
from orchestra.runs.report.timeline import Timeline
from orchestra.runs.report.wording import NOTHING, duration, figure, some, text

_MOST_ROWS = 100
_MOST_TRACES = 10
_MOST_NAMES = 30
_SEVERITY = {"fail": 0, "warn": 1, "pass": 2}


def incidents(events: Sequence[Record], faults: Sequence[Record], clock: Timeline) -> list[Record]:
    """Faults, restarts and all else that disturbed the run, oldest first."""
    found: list[Record] = []
    costs, step = iter(faults), 0
    for event in events:
        name, time, cost_s = event["event"], event["time"], None
        step = event.get("step", step)
        if name == "fault":
            fault = next(costs, {})
            what, time, cost_s = str(event["kind"]), fault.get("time", time), fault.get("cost_s")
            rows = ", ".join(map(str, event.get("rows", [])[:_MOST_NAMES]))
            detail = event.get("detail", f"The update was skipped. First row ids: {rows}")
        elif name == "resumed":
            if found and found[-1]["what"] == "driver died":  # It could not say where it was.
                found[-1]["step"] = step + event["steps_lost"]
            what, detail = name, f"Steps lost: {event['steps_lost']:,}"
            detail += f", since {event['lost_because']}" if "lost_because" in event else ""
        elif name in ("node_excluded", "gpu_excluded"):
            what, detail = name, f"Node {event['node'][:8]}: {event.get('reason', '')}"
        elif name == "ended" and event["status"] != "finished":
            what, detail = event["status"], event.get("error", "Saved, and ready to resume")
        else:
            continue
        found.append(
            {
                "what": what.replace("_", " "),
                "is_fault": what not in ("resumed", "stopped"),
                "step": step,
                "at": round(clock.elapsed(time), 3),
                "cost": duration(cost_s) if cost_s else "",
                "detail": detail,
                "trace": event.get("traceback") or event.get("stack"),
            }
        )
    return found


def incident_rows(found: Sequence[Record]) -> list[Record]:
    shown = found[-_MOST_ROWS:]
    traced = [index for index, row in enumerate(shown) if row["trace"]][-_MOST_TRACES:]
    return [
        {
            **row,
            "at": duration(row["at"]),
            "detail": text(row["detail"], 600),
            "trace": text(row["trace"], 4000) if index in traced else "",
        }
        for index, row in enumerate(shown)
    ]


def node_checks(events: Sequence[Record]) -> Record:
    """Each node's last findings. Passes fold into a row for each check."""
    nodes = {event["node"]: event for event in events if event["event"] == "node_checked"}
    alike: dict[tuple[str, ...], list[tuple[str, Record]]] = defaultdict(list)
    for node, event in nodes.items():
        for check in event["checks"]:
            particular = "" if check["status"] == "pass" else check["detail"]
            alike[check["status"], check["name"], particular].append((node, check))
    rows = []
    for key in sorted(alike, key=lambda key: _SEVERITY.get(key[0], 0)):
        node, check = alike[key][0]
        hosts = [nodes[name]["host"] for name in dict.fromkeys(name for name, _ in alike[key])]
        varies = any(other["detail"] != check["detail"] for _, other in alike[key])
        example = f"On {nodes[node]['host']}: " if varies else ""
        rows.append(
            {
                "status": check["status"],
                "name": check["name"],
                "nodes": f"all {len(nodes)}" if len(hosts) == len(nodes) > 1 else some(hosts, 4),
                "detail": text(example + check["detail"], 600),
                "remedy": text(check["remedy"], 600),
            }
        )
    troubles = sum(row["status"] != "pass" for row in rows)
    return {"nodes": len(nodes), "troubles": troubles, **_cut(rows)}


def contents(dataset: Dataset, rows_label: str) -> Record:
    held = [
        (rows_label, figure(dataset.rows.get("train"))),
        ("Held-out rows", figure(dataset.rows.get("valid"))),
    ]
    for name, shape in dataset.shapes.items():
        size = " × ".join(f"{length:,}" for length in shape) or "1"
        held.append((f"Column {name}", f"{size} {dataset.dtypes.get(name, '')}"))
    return _cut([*held, *_described(dataset.totals), *_described(dataset.metadata)])


def skipped(dataset: Dataset) -> Record:
    rows = [
        (
            text(reason),
            f"{round(count, 2):,}",
            some(dataset.skipped_names.get(reason, []), _MOST_NAMES),
        )
        for reason, count in dataset.skipped.items()
    ]
    return _cut(rows)


def settings(of_runs: Sequence[Mapping[str, Any]]) -> tuple[Record, list[Any]]:
    """The keys on which the runs differ, with each run's value; and the rest, by group."""
    differing, groups = [], defaultdict(list)
    of_runs = [spelled_out(own) for own in of_runs]
    for key in dict.fromkeys(key for own in of_runs for key in own):
        values = [text(own[key], 600) if key in own else NOTHING for own in of_runs]
        if len(set(values)) == 1:
            group, _, name = key.partition(".") if "." in key else ("run", "", key)
            groups[group].append((name, values[0]))
        elif key != "run.name":
            differing.append((key, values))
    return _cut(differing), [(group, _cut(pairs)) for group, pairs in groups.items()]


def _described(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Numbers and lists of names. Arrays and zeros say nothing to a reader."""
    for key, value in values.items():
        name = text(key).replace("_", " ").capitalize()
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if is_number(value) and value:
            yield name, figure(value)
        elif isinstance(value, str):
            yield name, text(value, 200)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], str):
            yield name, some(value, 12)


def _cut(rows: list[Any]) -> Record:
    return {"rows": rows[:_MOST_ROWS], "left_out": max(0, len(rows) - _MOST_ROWS)}
