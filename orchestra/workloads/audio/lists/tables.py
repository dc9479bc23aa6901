"""Tables with a column of paths, fairseq's lists, and plain lists of paths."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice, pairwise

from orchestra import InputError, InputFile, Table
from orchestra.workloads.audio.lists.entries import (
    PATH_COLUMNS,
    SPEAKER_COLUMNS,
    Entry,
    is_audio,
    suffix_of,
    unquoted,
)
from orchestra.workloads.audio.lists.times import TIME_COLUMNS, segment, time_columns, units_of

_COLUMNS = {
    "path": PATH_COLUMNS,
    "id": (r"(utt(erance)?_?|segment_)?id",),
    "speaker": SPEAKER_COLUMNS,
    **TIME_COLUMNS,
}


def read_table(file: InputFile) -> Iterable[Entry]:
    is_csv = suffix_of(file) == ".csv"

    def leads(cells: list[str]) -> bool:
        return _is_path(cells[0]) and not (is_csv and cells[1:] == [] and "," in cells[0])

    # A path may hold any separator, so it is looked for further along only if no line begins so.
    table = Table(file, _COLUMNS, is_row=leads)
    if not any(leads(cells) for _, cells in islice(table, 100)):
        table = Table(file, _COLUMNS, is_row=lambda cells: any(map(_is_path, cells)))
    rows = list(table)
    at = {name: n for name, n in table.columns.items() if name not in TIME_COLUMNS}
    headings = {name: table.header[n] for name, n in table.columns.items()}
    first = dict(zip(table.header, rows[0][1], strict=False)) if rows else {}
    times = time_columns(headings, first, str(file)) if rows else {}
    at |= {name: table.header.index(heading) for name, heading in times.items()}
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
        # fairseq's first line is the folder in which the paths start.
        above = [cells[0] for _, cells in reversed(table.titles)]
        if above and (suffix_of(file) == ".tsv" or any(any(cells[1:]) for _, cells in rows)):
            root = next((cell for cell in above if cell.startswith(("/", ".", "~"))), above[0])
        _require_no_times(table, rows, has_sizes=bool(root))
    is_speechbrain = {"wav", "start", "stop"} <= set(map(str.lower, table.header))
    in_samples = is_speechbrain and all(cells[at["end"]].isdecimal() for _, cells in rows)
    units = units_of(times, in_samples, str(file))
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
        yield segment(entry, {times[name]: row[name] for name in times}, times, units)


def _is_path(cell: str) -> bool:
    return "\t" not in cell and is_audio(
        re.sub(r"(\.zip)?(:\d+)+$", lambda m: ".wav" * bool(m[1]), unquoted(cell))
    )


def _require_no_times(table: Table, rows: list[tuple[int, list[str]]], has_sizes: bool) -> None:
    """fairseq's whole numbers are sizes."""
    columns = list(zip(*(cells for _, cells in rows), strict=False))[table.index :]
    for starts, ends in pairwise(columns):
        cells = [cell.replace(",", ".") for cell in starts + ends]
        if not all(re.fullmatch(r"\d+(\.\d+)?", cell) for cell in cells):
            continue
        numbers = list(map(float, cells))
        rise = all(a < b for a, b in zip(numbers, numbers[len(starts) :], strict=False))
        if all("." in cell for cell in ends) or (rise and not has_sizes):
            raise InputError(
                f"{table.file} has two numbers beside each path, which may be times. "
                "Give it a header that names its columns, such as path, start and end."
            )
