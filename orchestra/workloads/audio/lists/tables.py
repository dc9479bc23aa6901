"""Tables with a column of paths, fairseq's lists, and plain lists of paths."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from orchestra import InputError, InputFile, Table
from orchestra.workloads.audio.lists.entries import (
    OVERSHOOT_S,
    PATH_COLUMNS,
    SPEAKER_COLUMNS,
    Entry,
    is_audio,
    seconds_of,
    suffix_of,
    unquoted,
)

_UNIT = r"(_?time)?(_?(in_)?(s|secs?|seconds|ms|msec|milliseconds|samples?))?"
_COLUMNS = {
    "path": PATH_COLUMNS,
    "id": (r"(utt(erance)?_?|segment_)?id",),
    "speaker": SPEAKER_COLUMNS,
    "start": (rf"(seg(ment)?_?)?(start|begin|onset){_UNIT}", rf"offset{_UNIT}"),
    "end": (rf"(seg(ment)?_?)?(end|stop){_UNIT}",),
    "offset": (rf"offset{_UNIT}",),
    "duration": (rf"dur(ation)?{_UNIT}",),
    "other time": (r"(start|begin|end|stop)_?(frames?|index|idx|min\w*|us)",),
}
_MISSING = {"", "na", "nan", "none", "null"}
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d\d?):(\d\d(?:\.\d+)?)")


def read_table(file: InputFile) -> Iterable[Entry]:
    is_csv = suffix_of(file) == ".csv"

    def leads(cells: list[str]) -> bool:
        return _is_path(cells[0]) and not (is_csv and cells[1:] == [] and "," in cells[0])

    # A path may hold any separator, so it is looked for further along only if no line begins so.
    table = Table(file, _COLUMNS, is_row=leads)
    if not any(leads(cells) for _, cells in islice(table, 100)):
        table = Table(file, _COLUMNS, is_row=lambda cells: any(map(_is_path, cells)))
    rows, at = list(table), dict(table.columns)
    if "other time" in at:
        raise InputError(
            f"{file}: the unit of {table.header[at['other time']]!r} is not known. "
            "Give times in columns called start and end (seconds), start_ms or start_sample."
        )
    if (offset := at.pop("offset", None)) != at.get("start") and offset is not None:
        at.setdefault("end", offset)  # A sound's onset and offset.
    found = Counter(n for _, cells in rows[:1000] for n, cell in enumerate(cells) if _is_path(cell))
    if len(found) > 1 and at.get("path") not in found:
        raise InputError(f"{file} has {len(found)} columns of recordings. Head one of them 'path'.")
    if found and at.get("path") not in found:
        (at["path"],) = found
    if "path" not in at and (table.header or is_csv) and rows:
        raise InputError(f"{file} has no column of paths. Head that column 'path'.")
    column, root = at.setdefault("path", 0), ""
    names = [cells[at["id"]] for _, cells in rows] if "id" in at else []
    if len(set(names)) < len(rows) or at.get("id") == column or (table.index and not at.get("id")):
        at.pop("id", None)
    if not table.header:
        _require_no_times(table, rows, column)
        # fairseq's first line is the folder in which the paths start.
        above = [cells[0] for _, cells in reversed(table.titles)]
        if above and (suffix_of(file) == ".tsv" or any(any(cells[1:]) for _, cells in rows)):
            root = next((cell for cell in above if cell.startswith(("/", ".", "~"))), above[0])
    units: dict[str, str] = {
        name: _unit(table, at, name, rows) for name in ("start", "end", "duration") if name in at
    }
    if (
        len({unit for name, unit in units.items() if name != "duration" or "end" not in at}) > 1
        and "samples" in units.values()
    ):
        raise InputError(f"{file} has times both in samples and not. Give all in seconds.")
    table.report(
        at, *(f"{name} in {unit}" for name, unit in units.items()), root and f"the root {root}"
    )
    for number, cells in rows:
        place = f"{file}, line {number}"
        row = {name: "".join(cells[n : n + 1]) for name, n in at.items()}
        if not table.header and row["path"].lower() in PATH_COLUMNS:
            raise InputError(f"{file}, line {rows[0][0]} stands above the header. Move it below.")
        if not row["path"]:
            heading = table.header[column] if table.header else "path"
            raise InputError(f"{place} has nothing under '{heading}'. Add a path, or remove it.")
        entry = Entry(
            unquoted(row["path"]), place, row.get("id"), row.get("speaker") or None, root=root
        )
        yield _segment(entry, row, units) if units else entry


def _is_path(cell: str) -> bool:
    return "\t" not in cell and is_audio(
        re.sub(r"(\.zip)?(:\d+)+$", lambda m: ".wav" * bool(m[1]), unquoted(cell))
    )


def _require_no_times(table: Table, rows: list[tuple[int, list[str]]], column: int) -> None:
    spans = [cells[column + 1 : column + 3] for _, cells in rows]
    if spans and all(re.fullmatch(r"[\d.]+ \d+\.\d+", " ".join(span)) for span in spans):
        raise InputError(
            f"{table.file} has two numbers after each path, which may be times. "
            "Give it a header that names its columns, such as path, start and end."
        )


def _unit(table: Table, at: dict[str, int], name: str, rows: list[tuple[int, list[str]]]) -> str:
    heading = table.header[at[name]].lower()
    if re.search(r"ms|milli", heading):
        return "milliseconds"
    # SpeechBrain's `start` and `stop` count samples, beside a duration in seconds.
    if name != "duration" and {"wav", "start", "stop"} <= {one.lower() for one in table.header}:
        return "samples" if all(cells[at["end"]].isdecimal() for _, cells in rows) else "seconds"
    return "samples" if "sample" in heading else "seconds"


def _segment(entry: Entry, row: dict[str, str], units: dict[str, str]) -> Entry:
    times = {
        name: _time(row[name], entry.place, name) / (1000 if unit == "milliseconds" else 1)
        for name, unit in units.items()
        if row[name].lower() not in _MISSING
        and not (name == "end" and re.fullmatch(r"-1(\.0*)?", row[name]))
    }
    start, end = times.get("start", 0.0), times.get("end")
    entry = replace(entry, in_samples="samples" in units.values())
    if "duration" in times and "end" not in units:
        end = start + times["duration"]
        if "start" not in units:  # It most often repeats the file's length, rounded.
            digits = len(re.split("[.,]", f"{row['duration']}.")[1])
            slack = 10.0**-digits if units["duration"] == "seconds" else 0
            return replace(entry, end=end or None, slack=max(slack, 0.05), overshoot=math.inf)
    if end is not None and end < start:
        raise InputError(f"{entry.place}: the end, {end:g}, is before the start. Swap the two.")
    return replace(entry, start=start, end=end, overshoot=OVERSHOOT_S)


def _time(cell: str, place: str, name: str) -> float:
    if clock := _CLOCK.fullmatch(cell):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    # A comma before three digits may separate thousands.
    grouped = re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)
    return seconds_of(cell if grouped or "." in cell else cell.replace(",", "."), place, name)
