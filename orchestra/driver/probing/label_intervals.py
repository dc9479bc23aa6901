"""Telling a table's ends from its starts: where intervals adjoin, an end is also a start."""

import re
from collections.abc import Iterable, Sequence

from orchestra.driver.probing.label_tables import Line

_END = re.compile(r"(chrom|tx|seg|segment)?[\W_]*(end|stop)([\W_]*(pos|position|time|bp|s))?")


def holds_ends(
    column: int,
    above: Sequence[Line],
    named: Sequence[tuple[str, Line]],
    items: Iterable[tuple[str, str, str]],
) -> bool:
    """`named` are the table's lines with their names. An item is a name, a start and an end."""
    width = max(len(line.cells) for _, line in named)
    # R leaves out the name of its first column.
    headings = (line.cell(column - (len(line.cells) == width - 1)) for line in above)
    if any(_END.fullmatch(heading.casefold()) for heading in headings):
        return True
    intervals = set(items)
    cells = {(name, line.cell(column)) for name, line in named if line.cell(column)}
    as_starts = len(cells & {(name, start) for name, start, _ in intervals})
    as_ends = len(cells & {(name, end) for name, _, end in intervals})
    if as_ends > as_starts or not column:
        return as_ends > as_starts
    # A table of only some intervals may match both alike. Then their starts stand to the left.
    intervals |= {(name, str(int(at) + 1), end) for name, at, end in intervals if at.isdecimal()}
    pairs = {(name, line.cell(column - 1), line.cell(column)) for name, line in named}
    return 2 * len(pairs & intervals) > as_ends > 0
