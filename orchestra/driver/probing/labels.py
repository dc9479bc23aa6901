"""Giving each item its label. The table's layout is found from which cells name the items."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from orchestra.contract.inputs import InputFile
from orchestra.driver.probing.label_intervals import holds_ends
from orchestra.driver.probing.label_tables import Line, readings
from orchestra.errors import InputError

log = logging.getLogger(__name__)
Origins = Mapping[str, Sequence[str]]
"""The items' `file`, `name`, `start` and `end`, as text."""

_LABEL_NAMES = ("label", "labels", "class")
_MISSING = re.compile(r"na|#?n/a|nan|null|<na>|#[a-z/0]+[!?]")  # The last is a spreadsheet's error.
_SHOWN = 3


def _exact(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _folded(name: str) -> str:
    """R writes the barcode AAAC-1 as AAAC.1."""
    return _exact(name).casefold().replace("\\", "/").replace("-", ".")


def _base(name: str) -> str:
    return _folded(name).rpartition("/")[2]


def _stem(name: str) -> str:
    return re.sub(r"\.[a-z][a-z0-9]{1,4}(\.(gz|bz2|xz))?$", "", _base(name))


_FORMS = (_exact, _folded, _base, _stem)
"""From strict to loose. One is used only if it keeps the items apart."""


@dataclass(frozen=True)
class _Key:
    """A column of the table that names a field of the items."""

    field: str
    column: int
    form: Callable[[str], str]
    known: frozenset[str]

    def of(self, line: Line) -> str:
        return self.form(line.cell(self.column))


class LabelTable:
    def __init__(self, file: InputFile) -> None:
        self._file, self._readings = file, readings(file)

    def may_have(self, column: str) -> bool:
        """Before the items are known. A word that is on several different lines is a label."""
        for lines in self._readings:
            cells = {cell for line in lines for cell in line.cells}
            spellings = {cell for cell in cells if _plain(cell) == _plain(column)}
            if len({tuple(line.cells) for line in lines if spellings & set(line.cells)}) == 1:
                return True
        return False

    def columns(
        self, origins: Origins, label: str | None, group: str | None
    ) -> tuple[list[str], list[str] | None]:
        """Each item's label and group. They are empty for an item that the table lacks.

        The groups are None if the table has no such column.
        """
        lines, keys = self._layout(origins)
        first = next(n for n, line in enumerate(lines) if keys[0].of(line) in keys[0].known)
        above, rows = lines[:first], lines[first:]
        matching = [line for line in rows if keys[0].of(line) in keys[0].known]
        others = [c for c in _filled(matching) if c not in {key.column for key in keys}]
        wanted = ({label} if label else set(_LABEL_NAMES)) | ({group} if group else set())
        header = _header(above, matching, others, wanted)
        groups = _headed(group, header, _filled(matching)) if group else None
        others = [column for column in others if column != groups]
        if label:
            labels = self._named(label, header, others)
        else:
            labels = self._guess(header, rows, others, _places(matching, keys, origins, others))

        def values(column: int) -> list[str]:
            by_key = self._by_key(matching, keys, column)
            fields = [map(key.form, origins[key.field]) for key in keys]
            return [by_key.get(item, "") for item in zip(*fields, strict=True)]

        return values(labels), None if groups is None else values(groups)

    def _layout(self, origins: Origins) -> tuple[list[Line], list[_Key]]:
        options = [
            (score, lines, key)
            for lines in self._readings
            for score, key in _keys(lines, origins, ("name", "file"))
        ]
        if not options:
            some = ", ".join(map(repr, list(dict.fromkeys(origins["name"]))[:_SHOWN]))
            raise InputError(
                f"No line of {self._file} has both a label and the name of an item of the input, "
                f"such as {some}. Give it a column of those names, or of the files' names."
            )
        _, lines, key = max(options, key=lambda option: option[0])
        keys = [key]
        for field in ("file", "start") if key.field == "name" else ():
            named = [origins[one.field] for one in keys]
            if _distinct(*named) == _distinct(*named, origins[field]):
                continue
            taken = {one.column for one in keys}
            own = [line for line in lines if key.of(line) in key.known]
            found = [
                (score, other)
                for score, other in _keys(own, origins, (field,))
                if other.column not in taken and _is_no_accident(other, own)
            ]
            if field == "start":
                ends = _ends({other.column for _, other in found}, lines, key, origins)
                found = [(score, other) for score, other in found if other.column not in ends]
            if not found:
                raise InputError(
                    f"Some items share a name and differ in their {field}, which {self._file} "
                    f"does not give. Add a column '{field}', as `orchestra embed` writes it"
                    + (": starts count from 0, as in a BED file." if field == "start" else ".")
                )
            keys.append(max(found, key=lambda option: option[0])[1])
        return lines, keys

    def _named(self, name: str, header: Mapping[int, str], others: Sequence[int]) -> int:
        if (column := _headed(name, header, others)) is not None:
            return column
        known = ", ".join(header[column] for column in others if header.get(column))
        raise InputError(
            f"{self._file} has no column '{name}' of labels. "
            + (f"Choose among {known}." if known else "Give it a header line that names one.")
        )

    def _guess(
        self, header: Mapping[int, str], rows: list[Line], others: Sequence[int], places: set[int]
    ) -> int:
        for column in others:
            if header.get(column, "").casefold() in _LABEL_NAMES:
                return column
        others = [column for column in others if column not in places]
        if not others:
            raise InputError(f"{self._file} has names but no labels. Add a column of them.")
        # Row numbers and other identifiers never repeat, and a constant is no label.
        sizes = {column: len({line.cell(column) for line in rows}) for column in others}
        chosen, *rest = [column for column in others if 1 < sizes[column] < len(rows)] or others
        if rest:
            names = [header.get(column) or f"number {column + 1}" for column in (chosen, *rest)]
            log.warning(
                f"The labels are the column {names[0]} of {self._file}. "
                f"--column chooses another: {', '.join(names[1:10])}."
            )
        return chosen

    def _by_key(
        self, lines: list[Line], keys: list[_Key], column: int
    ) -> dict[tuple[str, ...], str]:
        found: dict[tuple[str, ...], Line] = {}
        for line in (line for line in lines if class_of(line.cell(column))):
            earlier = found.setdefault(tuple(key.of(line) for key in keys), line)
            if class_of(earlier.cell(column)) != class_of(line.cell(column)):
                raise InputError(
                    f"{self._file}, lines {earlier.number} and {line.number}: "
                    f"{line.cell(keys[0].column)!r} is both {earlier.cell(column)!r} and "
                    f"{line.cell(column)!r}. Remove one of them."
                )
        return {key: line.cell(column) for key, line in found.items()}


def class_of(label: str) -> str:
    """The same for every spelling of a label; empty for a missing one."""
    words = unicodedata.normalize("NFKC", label).casefold().split()
    label = re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(words))
    return "" if _MISSING.fullmatch(label) else label


def _keys(
    lines: list[Line], origins: Origins, fields: Sequence[str]
) -> Iterator[tuple[tuple[int, bool], _Key]]:
    """Each way that a column names items, the likeliest first, with a score."""
    columns = defaultdict(list)
    for line in lines:
        for column, cell in enumerate(line.cells):
            if cell and len(line.cells) > 1:
                columns[column].append(cell)
    distinct = {column: set(columns[column]) for column in sorted(columns)}
    for form in _FORMS:
        formed = {column: set(map(form, cells)) for column, cells in distinct.items()}
        for field in fields:
            values = set(origins[field]) - {""}
            known = frozenset(map(form, values))
            for column, cells in formed.items():
                if len(known) == len(values) and (count := len(known & cells)):
                    score = count, not _counts_lines(columns[column])
                    yield score, _Key(field, column, form, known)


def _is_no_accident(key: _Key, lines: list[Line]) -> bool:
    """The label B does not name the file b.h5ad."""
    named = [value for value in map(key.of, lines) if value in key.known]
    return 2 * len(named) > len(lines) or key.known == set(named)


def _ends(columns: set[int], lines: list[Line], key: _Key, origins: Origins) -> set[int]:
    named = [(name, line) for line in lines if (name := key.of(line)) in key.known]
    above = [line for line in lines if line.number < named[0][1].number]
    items = list(zip(map(key.form, origins["name"]), origins["start"], origins["end"], strict=True))
    return {column for column in columns if holds_ends(column, above, named, items)}


def _places(
    lines: list[Line], keys: list[_Key], origins: Origins, columns: Sequence[int]
) -> set[int]:
    """The columns that only repeat the items' `start` or `end`."""
    items = list(zip(*(map(key.form, origins[key.field]) for key in keys), strict=True))
    known, found = set(items), set()
    own = [(item, line) for line in lines if (item := tuple(k.of(line) for k in keys)) in known]
    for field in ("start", "end") if own else ():
        places = {pair for pair in zip(items, origins[field], strict=True) if pair[1]}
        found |= {c for c in columns if all((item, line.cell(c)) in places for item, line in own)}
    return found


def _headed(name: str, header: Mapping[int, str], columns: Sequence[int]) -> int | None:
    return next((c for c in columns if _plain(header.get(c, "")) == _plain(name)), None)


def _header(
    above: list[Line], rows: list[Line], others: Sequence[int], wanted: set[str]
) -> dict[int, str]:
    """Above the first item there may be titles, the header, and lines for other items."""
    width = max(len(line.cells) for line in rows)
    values = {(column, line.cell(column)) for line in rows for column in others}
    headers = [
        # R leaves out the name of its first column.
        dict(enumerate(line.cells, int(len(line.cells) == width - 1)))
        for line in above
        if not any((column, line.cell(column)) in values for column in others if line.cell(column))
    ]
    names = set(map(_plain, wanted))
    return max(
        headers,
        key=lambda one: (
            len(names.intersection(map(_plain, one.values()))),
            sum(bool(one.get(column)) for column in others),
        ),
        default={},
    )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def _filled(lines: list[Line]) -> list[int]:
    return sorted({column for line in lines for column, cell in enumerate(line.cells) if cell})


def _counts_lines(cells: list[str]) -> bool:
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 19]
    return len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _distinct(*fields: Sequence[str]) -> int:
    return len(set(zip(*fields, strict=True)))
