"""The segment that a table's row or a manifest's object gives: its columns and their units."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from orchestra import InputError
from orchestra.workloads.audio.lists.entries import OVERSHOOT_S, Entry, seconds_of

_OF = r"((seg(ment)?|clip|chunk|utt(erance)?|event|audio|time|t)_?)?"
_UNIT = r"(_?(time|t|offset))?(_?(in_)?(s|secs?|seconds|ms|msec|milliseconds|samples?))?"
TIME_COLUMNS = {
    "start": (rf"{_OF}(start|begin|onset){_UNIT}",),
    "end": (rf"{_OF}(end|stop){_UNIT}",),
    "offset": (rf"{_OF}offset{_UNIT}",),
    "duration": (rf"{_OF}dur(ation)?{_UNIT}",),
    "length": (rf"{_OF}len(gth)?{_UNIT}",),
    "other": (
        r"(\w+_)?(start|begin|onset)(_\w+|frames?|index|idx)?|(end|stop)_?frames?|from|t_?min",
    ),
}
_MISSING = {"", "na", "nan", "none", "null"}
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d\d?):(\d\d(?:\.\d+)?)")


def time_columns(
    found: Mapping[str, str], first: Mapping[str, object], place: str
) -> dict[str, str]:
    """The headings of the start, the end and the duration, among those `found` in a row."""
    at = {name: found[name] for name in ("start", "end", "duration") if name in found}
    if "offset" in found:  # Beside an onset, it is where the sound ends.
        at.setdefault("end" if "start" in at else "start", found["offset"])
    if at.keys() == {"start"} and "length" in found:
        at["duration"] = found["length"]
    other = found.get("other")
    if other and "start" not in at and re.fullmatch(r"[\d.,]+", str(first[other])):
        raise InputError(
            f"{place}: the unit of {other!r} is not known. Give times as start and end (seconds), "
            "start_ms or start_sample; if it is no time within the recording, rename it."
        )
    return at


def units_of(headings: Mapping[str, str], in_samples: bool, place: str) -> dict[str, str]:
    """SpeechBrain's start and stop are `in_samples`, beside a duration in seconds."""
    units = {}
    for name, heading in headings.items():
        if re.search(r"ms|milli", heading.lower()):
            units[name] = "milliseconds"
        elif "sample" in heading.lower() or (in_samples and name != "duration"):
            units[name] = "samples"
        else:
            units[name] = "seconds"
    if "end" in units:
        units.pop("duration", None)
    if len(set(units.values())) > 1 and "samples" in units.values():
        raise InputError(f"{place} has times both in samples and not. Give all in seconds.")
    return units


def segment(
    entry: Entry, row: Mapping[str, object], headings: Mapping[str, str], units: Mapping[str, str]
) -> Entry:
    """`row` has the values by their headings."""
    if not units:
        return entry
    cells = {name: str(row[headings[name]]) for name in units}
    times = {
        name: _time(row[headings[name]], entry.place, headings[name])
        / (1000 if unit == "milliseconds" else 1)
        for name, unit in units.items()
        if cells[name].lower() not in _MISSING
        and not (name != "start" and re.fullmatch(r"-1(\.0*)?", cells[name]))
    }
    start, end = times.get("start", 0.0), times.get("end")
    entry = replace(entry, in_samples="samples" in units.values())
    if times.get("duration"):
        end = start + times["duration"]
        if "start" not in units:  # It most often repeats the file's length, rounded.
            digits = len(re.split("[.,]", f"{cells['duration']}.")[1])
            slack = 10.0**-digits if units["duration"] == "seconds" else 0
            return replace(entry, end=end, slack=max(slack, 0.05), overshoot=math.inf)
    if end is not None and end < start:
        raise InputError(f"{entry.place}: the end, {end:g}, is before the start. Swap the two.")
    return replace(entry, start=start, end=end, overshoot=OVERSHOOT_S)


def _time(cell: object, place: str, name: str) -> float:
    if not isinstance(cell, str):
        return seconds_of(cell, place, name)
    if clock := _CLOCK.fullmatch(cell):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    # A comma before three digits may separate thousands.
    grouped = re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)
    return seconds_of(cell if grouped or "." in cell else cell.replace(",", "."), place, name)
