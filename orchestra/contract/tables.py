"""The one reader of tables: it finds the separator, titles, the header and a row index."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice

from orchestra.contract.inputs import InputFile
from orchestra.contract.text import MAX_LINE_BYTES
from orchestra.errors import InputError

log = logging.getLogger(__name__)

MAX_COLUMNS = 10_000_000
_HEAD_LINES, _FEWEST_HEAD_LINES, _HEAD_SIZE = 120, 24, 1 << 18
# Commas come late, as they may be decimal.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
_EXCELS_HINT = re.compile(r'"?sep=.?"?[\s,;]*$', re.IGNORECASE)
_INDEX_HEADING = re.compile(r"|unnamed_0(_\d)?|index|level_0|row_?names?")
_COUNTER_HEADINGS = {"x", "x_1", "1", "id", "idx", "n", "no", "nr", "number", "row"}
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")

Row = tuple[int, list[str]]


class Table:
    """A text table, however it was saved. Iterate over it for each row's line number and cells.

    `columns` gives each column that the format knows its usual headings, the best first. These
    are regular expressions for a heading in lower case, with `_` for spaces and punctuation.
    `is_row` tells cells of data from a title or a header. A `headed` table always has a header.
    Lines that begin with `ignore`, a regular expression, are passed over.
    """

    header: list[str]
    """A heading for each column, or nothing."""
    header_line: int | None
    columns: dict[str, int]
    """The place of each known column that the header names."""
    index: bool
    """Whether the first column only numbers the rows, as pandas and R do."""
    numbering: set[int]
    """The places of that column and of older ones, which saving a table again leaves after it."""
    titles: list[Row]
    """What stands above the table, less comments."""
    separator: str

    def __init__(
        self,
        file: InputFile,
        columns: Mapping[str, Sequence[str]] | None = None,
        *,
        is_row: Callable[[list[str]], object] | None = None,
        headed: bool = False,
        ignore: str = "##",
        max_bytes: int = MAX_LINE_BYTES,
        max_columns: int = MAX_COLUMNS,
    ) -> None:
        self.file, self._wanted, self._headed = file, columns or {}, headed
        self._is_row = is_row or (lambda cells: False)
        self._ignore, self._limits = re.compile(f'"?(?:{ignore})'), (max_bytes, max_columns)
        head = dict(_head(self._lines()))
        # How R begins a header, and pandas one with spaces.
        self._marked = {number for number, line in head.items() if line[0] in '" '}

        held = [one for one in _SEPARATORS if one == "\t" or any(one in s for s in head.values())]
        self.separator = max(held, key=lambda separator: self._merit(head, separator))
        rows = list(_records(iter(head.items()), self.separator))
        plain = [row for row in rows if not self._is_comment(row[1])]
        top = self._named_header(rows, self.separator)[1]
        self._top = top = self._other_header(rows, plain, top) if headed or not top else top
        self.header_line = top[0] if top else None
        self._first = top[0] + 1 if top else self._first_row(plain)
        self.titles = [row for row in plain if row[0] < self._first - bool(top)]
        body = [cells for number, cells in plain if number >= self._first]
        self.header = self._aligned(top[1], body, top[0] in self._marked) if top else []
        self.columns = self._find(self.header)
        for place in () if headed else self.columns.values():
            if top and self.header.count(self.header[place]) > 1:
                raise InputError(
                    f"{file}, line {top[0]} has two columns called {self.header[place]!r}. "
                    "Rename or remove one."
                )
        leading, heading = [cells[0] for cells in body], plain_heading("".join(self.header[:1]))
        if top and _INDEX_HEADING.fullmatch(heading):  # It has gaps if rows were filtered.
            numbered = all(map(str.isdecimal, leading))
        else:
            numbered = _counts(leading) and (not top or heading in _COUNTER_HEADINGS)
            numbered &= 0 not in self.columns.values()
        self._wide = _width(body) > 1
        self.index = numbered and self._wide
        self.numbering = {0} if self.index else set()
        for place, heading in enumerate(map(plain_heading, self.header[1:4]), 1):
            is_older = heading in ("x", "x_1") or (heading and _INDEX_HEADING.fullmatch(heading))
            column = ("".join(cells[place : place + 1]) for cells in body)
            if is_older and place - 1 in self.numbering and all(map(str.isdecimal, column)):
                self.numbering.add(place)

    def __iter__(self) -> Iterator[Row]:
        """Each row has at least a cell for every heading, unless the table is `headed`."""
        top, width = self._top and self._top[1], 0 if self._headed else len(self.header)
        for number, cells in _records(self._lines(), self.separator):
            # Files that were joined repeat their header.
            if number >= self._first and cells != top and not self._is_comment(cells):
                cells += [""] * (width - len(cells))
                yield number, cells

    def describe(self, used: Mapping[str, int | None], *notes: str) -> str:
        """How it was read. `used` has the place of each column that the format took."""
        parts = [f"{_SEPARATORS[self.separator]} between columns" if self._wide else "one column"]
        parts += [f"the header in line {self._top[0]}" if self._top else "no header"]
        parts += ["row numbers left out"] * (self.index and 0 not in used.values())
        for name, place in used.items():
            if place is not None:
                heading = "".join(self.header[place : place + 1])[:40]
                parts.append(f"{name} from column {repr(heading) if heading else place + 1}")
        return f"Read {self.file} with {', '.join([*parts, *filter(None, notes)])}."

    def report(self, used: Mapping[str, int | None], *notes: str) -> None:
        """Log what `describe` gives, though not again when a command reads the file twice."""
        _log_once(self.describe(used, *notes))

    @staticmethod
    def find(columns: Mapping[str, Sequence[str]], header: Sequence[str]) -> dict[str, int]:
        """The place of each of the `columns` that these headings name."""
        headings, found = list(map(plain_heading, header[:1000])), {}
        for name, usual in columns.items():
            places = (n for one in usual for n, it in enumerate(headings) if re.fullmatch(one, it))
            if (place := next(places, None)) is not None:
                found[name] = place
        return found

    def _lines(self) -> Iterator[tuple[int, str]]:
        max_bytes, most = self._limits
        for number, line in enumerate(self.file.lines(max_bytes=max_bytes), 1):
            if len(line) >= most and max(map(line.count, _SEPARATORS)) >= most:
                raise InputError(
                    f"{self.file}, line {number} has more than {most:,} columns. "
                    "Check that this is the right file, and that it has its line breaks."
                )
            if line.strip() and not self._ignore.match(line) and not _EXCELS_HINT.match(line):
                yield number, line

    def _merit(self, head: dict[int, str], separator: str) -> tuple[int, ...]:
        rows = [(n, cells) for n, line in head.items() if any(cells := _split(line, separator))]
        named = self._named_header(rows, separator)[0]
        plain = [cells for _, cells in rows if not self._is_comment(cells)]
        fitting = list(filter(self._is_row, plain))
        split = [len(cells) > 1 for cells in (plain if self._headed else fitting or plain)]
        if self._headed:  # Its header may look like data, and a title has spaces.
            return (
                named,
                bool(fitting),
                2 * sum(split) > len(split),
                sum(split) * (separator != " "),
            )
        return named, len(fitting), 2 * sum(split) > len(split)

    def _is_comment(self, cells: list[str]) -> bool:
        first = cells[0]
        return first[:1] == "#" and (first[1:2] in " #" or not self._is_row(cells))

    def _find(self, header: Sequence[str]) -> dict[str, int]:
        return self.find(self._wanted, header)

    def _named_header(self, rows: list[Row], separator: str) -> tuple[int, Row | None]:
        """The line above the data that names most of the known columns, and how many."""
        plain = [row for row in rows if not self._is_comment(row[1])]
        best: tuple[int, Row | None] = (0, None)
        for number, written in rows:
            if self._is_row(written):
                break
            cells = _uncommented(written)
            if not (places := set(self._find(cells).values())):
                continue
            others = [row for _, row in plain if row != written]
            width = _width([row for n, row in plain if n > number] or [cells])
            if cells is not written:  # A comment may hold any word.
                fits = len(cells) == width and (len(places) > 1 or len(written) >= width)
            else:
                is_short = len(cells) == width - 1 and (width > 2 or number in self._marked)
                fits = separator != " " or is_short or len(cells) == width > 1
            # A word that recurs in its column is a value.
            values = any(row[n : n + 1] == [cells[n]] for row in others for n in places)
            if fits and not values and len(places) >= best[0] and written != (best[1] or [0, 0])[1]:
                best = len(places), (number, written)
        return best

    def _other_header(self, rows: list[Row], plain: list[Row], named: Row | None) -> Row | None:
        """One that need name no known column."""
        if not plain:
            return None
        fitting = [] if self._headed else [row for row in plain if self._is_row(row[1])]
        filled = sorted(sum(map(bool, cells)) for _, cells in fitting or plain)
        usual = filled[len(filled) * 3 // 4]
        # Titles fill few cells; a header fills about as many as a row.
        wide = [row for row in plain if sum(map(bool, row[1])) >= usual - 1]
        if self._headed:
            top = named if named and named in wide and _extent(named[1]) > 1 else wide[0]
            above = rows[max(0, rows.index(top) - 1)]
            is_data = self._is_row(top[1]) and top[1][0] and not self._find(top[1][:1])
            spans = 0 <= _extent(top[1]) - _extent(_uncommented(above[1])) <= 1
            return above if is_data and spans and self._is_comment(above[1]) else top
        # What pandas and R call columns that have no names.
        names = (first := plain[0][1])[not first[0] :]
        counted = names[0] == "0" and _counts(names) and [row[1] for row in plain[1:2]] != [["1"]]
        if all(re.fullmatch(r"x|V\d+", name) for name in names) or (
            counted and (len(first) != 2 or not first[0] or not self._is_row(first))
        ):
            return plain[0]
        if (
            wide[1:]
            and not (wide[0][1][0] or self._is_row(wide[0][1]))
            and all(cells[0] for _, cells in wide[1:])
        ):
            return wide[0]  # An index with no name.
        start, numbers = self._first_row(plain), {number for number, _ in plain}
        above_data = [row for row in wide if row[0] < start and min(usual, _extent(row[1])) > 1]
        return max(above_data, key=lambda row: row[0] + 1 in numbers, default=None)

    def _first_row(self, plain: list[Row]) -> int:
        """The first that is data, or so like it that it is a slip and no title."""
        width = _width([cells for _, cells in plain])
        fitting = [row for row in plain if self._is_row(row[1])]
        body = fitting or [row for row in plain if len(row[1]) >= width][1:]
        values = {pair for _, cells in body for pair in enumerate(cells) if pair[1]}
        numeric = {place for place, cell in values if _NUMBER.fullmatch(cell)}
        for number, cells in plain:
            alike = any(
                (place, cell) in values or (place in numeric and _NUMBER.fullmatch(cell))
                for place, cell in enumerate(cells)
            )
            is_wide = _extent(cells) >= width
            if (alike and (is_wide or " " not in cells[0])) or (is_wide and not fitting):
                return number
        return 0

    def _aligned(self, written: list[str], body: list[list[str]], marked: bool) -> list[str]:
        """R leaves out the heading of its row names."""
        header = _uncommented(written)
        header = header[: _extent(header)]
        if not (body and header and header[0]) or _extent(body[0]) != len(header) + 1:
            return header
        if len(written) > len(header) and header[0] == written[0] and not self._headed:
            return header  # The last heading is there, and empty.
        leading = [cells[0] for cells in body]
        leads = self._find(header[:1]).keys() & islice(self._wanted, 1)
        are_names = len(set(leading)) == len(leading) and (
            not leads or "".join(leading).isdecimal()
        )
        short = self._headed or marked or are_names
        return ["", *header] if short else header


def _head(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    count = size = 0
    for number, line in islice(lines, 100 * _HEAD_LINES):
        yield number, line
        count, size = count + (line[0] != "#"), size + len(line)
        if count >= (_FEWEST_HEAD_LINES if size > _HEAD_SIZE else _HEAD_LINES):
            return


def _records(lines: Iterator[tuple[int, str]], separator: str) -> Iterator[Row]:
    """A quoted cell may span lines. A quote that never closes is only a character."""
    opened = re.compile(rf'(^|[{separator}]) *"([^"]|"")*+$')
    ahead: deque[tuple[int, str]] = deque()
    while entry := ahead.popleft() if ahead else next(lines, None):
        number, line = entry
        if separator != "\t" and line.count('"') % 2 and opened.search(line):
            size = len(line)
            while size < csv.field_size_limit() and (more := next(lines, None)):
                ahead.append(more)
                size += len(more[1])
                if '"' in more[1].replace('""', ""):
                    if re.match(rf'([^"]|"")*+" *($|[{separator}])', more[1]):
                        line = " ".join([line, *(text for _, text in ahead)])
                        ahead.clear()
                    break
        if any(cells := _split(line, separator)):
            yield number, cells


def _split(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split() if separator == " " else list(map(str.strip, line.split(separator)))
    line = line.strip() if separator == " " else line
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:  # Its quotation marks are not those of CSV.
        cells = [cell.strip().strip('"') for cell in line.split(separator)]
    return list(map(str.strip, cells))


def _uncommented(cells: list[str]) -> list[str]:
    if not cells[0].startswith("#"):
        return cells
    first = cells[0].lstrip("# ")
    if not any(cells[1:]):
        return first.split() or [""]
    return [first, *cells[1:]] if first else cells[1:]


def plain_heading(heading: str) -> str:
    return re.sub(r"[\W_]+", "_", heading.casefold()).strip("_")


def _counts(column: Sequence[str]) -> bool:
    first = column[:1] == ["1"]
    return bool(column) and all(cell == str(n) for n, cell in enumerate(column, int(first)))


def _extent(cells: list[str]) -> int:
    """Their number, less empty last ones."""
    return next((n + 1 for n in reversed(range(len(cells))) if cells[n]), 0)


def _width(rows: list[list[str]]) -> int:
    """The usual one; of equals, that of the last rows."""
    return Counter(map(_extent, reversed(rows))).most_common(1)[0][0] if rows else 0


@lru_cache(64)
def _log_once(message: str) -> None:
    log.info(message)
