"""Giving each item its label, from a table."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

from orchestra.contract.inputs import InputFile
from orchestra.contract.tables import Row, Table, plain_heading
from orchestra.errors import InputError
from orchestra.inference.names import Names

log = logging.getLogger(__name__)
Origins = Mapping[str, Sequence[str]]
"""The items' `file`, `name`, `start` and `end`, and any `interval`, `strand` and `bases`."""
_Keys = dict[str, tuple[int, dict[str, str]]]
"""For a field of the items: the table's column, and the value that each of its cells stands for."""

MAX_COLUMNS = 100_000
PEOPLE = r"(speaker|spk|donor|patient|subject|individual|participant)(_?id)?|client_id"
_PLACE = r"(chrom|tx|seg|segment)?_?({})(_?(pos|position|time|bp|s))?"
_NAMES = (
    r"(\w+_)?(name|id|accession|barcode|path|file(name|path)?)|header|cell|wav|audio"
    r"|chr(om(osome)?)?|contig|seq(uence|names?)?"
)
_CLASSES, _TRANSCRIPTS = r"labels?|class", r"text|transcript(ion)?|sentence"
LABEL_COLUMNS = {
    "names": (_NAMES,),
    "labels": (_CLASSES, _TRANSCRIPTS),
    "groups": (PEOPLE,),
    "start": (_PLACE.format("start|begin"),),
    "end": (_PLACE.format("end|stop"),),
    "strand": ("strand",),
    "split": ("split",),
}
_MISSING = re.compile(r"na|#?n/a|nan|null|<na>|#[a-z/0]+[!?]")  # The last is a spreadsheet's error.


class LabelTable:
    def __init__(self, file: InputFile, is_text: bool = False) -> None:
        self.file = file
        self._preferred = {"labels": (_TRANSCRIPTS, _CLASSES)} if is_text else {}
        self.grouped_by: str | None = None
        """The heading of the groups that `columns` gave."""
        self.listed: list[bool] = []
        """Whether it has a line for each of those items."""

    def may_have(self, column: str) -> bool:
        """Before the items are known."""
        return "it" in self._table({"it": [re.escape(plain_heading(column))]}).columns

    def has_bases(self) -> bool:
        first = next(iter(self._table(LABEL_COLUMNS)), (0, []))[1]
        return any(re.fullmatch("(?i)[ACGTUN]{20,}", cell) for cell in first)

    def columns(
        self, origins: Origins, label: str | None, group: str | None, people: bool = False
    ) -> tuple[list[str], list[str] | None]:
        """Each item's label and group. They are empty for an item that the table lacks.

        The groups are None if the table has no such column. With `people`, they are by default
        its speakers or donors.
        """
        asked = {
            key: [re.escape(plain_heading(v))]
            for key, v in (("labels", label), ("groups", group))
            if v
        }
        fields = [one for one in ("name", "file", "interval", "bases") if one in origins]
        if "interval" in fields and 2 * len(set(origins["interval"])) <= len(origins["interval"]):
            fields.remove("interval")  # The BED file has labels, not names.
        names = {field: Names(origins[field]) for field in fields}
        table = self._table(LABEL_COLUMNS | self._preferred | asked, names.values())
        at, rows = table.columns, list(table)
        width = max((len(cells) for _, cells in rows), default=0)
        if width < 2:
            raise InputError(
                f"{self.file} is not a table. Give each item a line, with its name and its label "
                "separated by a comma or a tab."
            )
        for _, cells in rows:
            cells += [""] * (width - len(cells))
        keys = self._keys(table, rows, origins, names)
        own = [(item, row) for row in rows if all(item := _item(keys, row))]
        groups = at.get("groups") if group or people else None
        taken = {*(column for column, _ in keys.values()), *table.numbering}
        others = [
            c
            for c in range(width)
            if c not in taken and (c == at.get("labels") or any(row[1][c] for _, row in own))
        ]
        if label and at.get("labels") not in others:
            known = ", ".join(filter(None, (_heading(table, c) for c in others)))
            raise InputError(
                f"{self.file} has no column '{label}' of labels. "
                + (f"Choose among {known}." if known else "Give it a header line that names one.")
            )
        items = list(zip(*(origins[field] for field in keys), strict=True))
        if (labels := at.get("labels", -1)) not in others:
            unlikely = {at.get(name) for name in ("start", "end", "strand", "split")}
            for field in "start", "end":
                places = {pair for pair in zip(items, origins[field], strict=True) if pair[1]}
                unlikely |= {
                    c for c in others if all((item, row[1][c]) in places for item, row in own)
                }
            others = [c for c in others if c not in unlikely]
            labels = self._guess(
                table, rows, [c for c in others if c != groups] or others[: not group]
            )
        groups = None if groups == labels and not group else groups
        self.grouped_by = None if groups is None else table.header[groups]
        table.report(
            {field: key[0] for field, key in keys.items()} | {"labels": labels, "groups": groups}
        )

        known_items = {item for item, _ in own}
        self.listed = [item in known_items for item in items]

        def values(column: int) -> list[str]:
            found = self._by_item(own, next(iter(keys.values()))[0], column)
            return [found.get(item, "") for item in items]

        return values(labels), None if groups is None else values(groups)

    def _table(self, columns: Mapping[str, Sequence[str]], names: Collection[Names] = ()) -> Table:
        def is_row(cells: list[str]) -> bool:
            return len(cells) > 1 and any(cell in one for one in names for cell in cells[:50])

        return Table(self.file, columns, is_row=is_row, max_columns=MAX_COLUMNS)

    def _keys(
        self, table: Table, rows: list[Row], origins: Origins, names: dict[str, Names]
    ) -> _Keys:
        at, columns = table.columns, range(len(rows[0][1]))
        headed = {c for c in columns if re.fullmatch(_NAMES, plain_heading(_heading(table, c)))}
        headed -= {c for c in headed if re.fullmatch(PEOPLE, plain_heading(table.header[c]))}
        barred = {at.get(name) for name in ("labels", "start", "end")}
        # Row numbers name the items only in a table that has nothing else.
        barred |= table.numbering if headed - barred - table.numbering else set()
        options = [
            ((c in headed, len(set(found.values())), c not in table.numbering), field, c, found)
            for field in names
            for c in columns
            if c not in barred and (found := names[field].match(cells[c] for _, cells in rows))
        ]
        unnumbered = [option for option in options if option[2] not in table.numbering]
        if any(2 * len(found) > len(rows) for *_, found in unnumbered):
            options = unnumbered
        if not options:
            some = ", ".join(map(repr, list(dict.fromkeys(origins["name"]))[:3]))
            raise InputError(
                f"No line of {self.file} has both a label and the name of an item of the input, "
                f"such as {some}. Give it a column of those names, or of the files' names."
            )
        _, named_by, column, found = max(options, key=lambda option: option[0])
        keys: _Keys = {named_by: (column, found)}
        # A file's label is that of all its items, unless the table gives their places.
        fields = {"name": ["file", "start", "strand"], "file": ["start"] * ("start" in at)}
        for field in filter(origins.__contains__, fields.get(named_by, ())):
            known = [origins[one] for one in keys]
            if len(set(zip(*known, strict=True))) == len(
                set(zip(*known, origins[field], strict=True))
            ):
                continue
            own = [row for row in rows if all(_item(keys, row))]
            values = Names(origins[field], numbers=field != "file")
            free = [c for c in columns if c not in {*barred, *(key[0] for key in keys.values())}]
            choices = []
            for c in [at[field]] if field in at else free:
                found = values.match(cells[c] for _, cells in own)
                # The label B does not name the file b.h5ad.
                most = 2 * sum(cells[c] in found for _, cells in own) > len(own)
                if most or set(found.values()) == set(origins[field]):
                    choices += (
                        []
                        if field == "start"
                        and field not in at
                        and _holds_ends(c, own, keys, origins)
                        else [(c, found)]
                    )
            if not choices:
                raise InputError(
                    f"Some items share a name and differ in their {field}, which {self.file} "
                    f"does not give. Add a column '{field}', as `orchestra embed` writes it"
                    + (": starts count from 0, as in a BED file." if field == "start" else ".")
                )
            keys[field] = max(choices, key=lambda choice: len(choice[1]))
        return keys

    def _guess(self, table: Table, rows: list[Row], others: list[int]) -> int:
        if not others:
            raise InputError(f"{self.file} has names but no labels. Add a column of them.")
        # Identifiers never repeat, and a constant is no label.
        sizes = {column: len({cells[column] for _, cells in rows}) for column in others}
        chosen, *rest = [column for column in others if 1 < sizes[column] < len(rows)] or others
        if rest:
            names = [_heading(table, c) or f"number {c + 1}" for c in (chosen, *rest)]
            log.warning(
                f"The labels are the column {names[0]} of {self.file}. "
                f"--column chooses another: {', '.join(names[1:10])}."
            )
        return chosen

    def _by_item(
        self, own: list[tuple[tuple[str, ...], Row]], named_by: int, column: int
    ) -> dict[tuple[str, ...], str]:
        found: dict[tuple[str, ...], Row] = {}
        # What may be a missing label comes last, and contradicts no other.
        for item, (number, cells) in sorted(own, key=lambda one: not class_of(one[1][1][column])):
            line, earlier = found.setdefault(item, (number, cells))
            if class_of(cells[column]) not in ("", class_of(earlier[column])):
                raise InputError(
                    f"{self.file}, lines {line} and {number}: {cells[named_by][:80]!r} is both "
                    f"{earlier[column]!r} and {cells[column]!r}. Remove one of them."
                )
        return {item: cells[column] for item, (_, cells) in found.items()}


def class_of(label: str, missing: Collection[str] | None = None) -> str:
    """The same for every spelling of a label; empty for a `missing` one, or the usual such."""
    words = unicodedata.normalize("NFKC", label).split()
    label = re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(words))
    absent = _MISSING.fullmatch(label.casefold()) if missing is None else label in missing
    return "" if absent else label


def named_classes(labels: Sequence[str], missing: Collection[str] | None = None) -> list[str]:
    """Each label as its class is spelt; empty for none."""
    spellings = {"": ""}  # A class goes by its first.
    missing = missing_words(labels) if missing is None else missing
    classes = [spellings.setdefault(class_of(label, missing), label) for label in labels]
    by_case: dict[str, str] = {}
    alike = [
        (by_case[n.casefold()], n) for n in spellings if by_case.setdefault(n.casefold(), n) != n
    ]
    if alike:
        log.warning(
            "The labels %r and %r differ only in letter case, and are two classes.", *alike[0]
        )
    return classes


def missing_words(labels: Iterable[str]) -> set[str]:
    """Those of these labels that stand for none. Among other short codes, NA is one more."""
    distinct = {class_of(label, ()) for label in set(labels)} - {""}
    missing = {label for label in distinct if not class_of(label)}
    others = distinct - missing
    codes = all(re.fullmatch(r"[A-Z][A-Z0-9]{0,2}", label) for label in others)
    if "NA" in missing and codes and 2 * sum(len(label) > 1 for label in others) > len(others):
        log.warning("NA is taken as a class, like the other codes. --missing NA leaves it out.")
        return missing - {"NA"}
    if missing:
        log.info(f"{', '.join(sorted(missing))}: taken as no label. --missing '' keeps them.")
    return missing


def _heading(table: Table, column: int) -> str:
    return "".join(table.header[column : column + 1])


def _item(keys: _Keys, row: Row) -> tuple[str, ...]:
    return tuple(found.get(row[1][column], "") for column, found in keys.values())


def _holds_ends(column: int, rows: list[Row], keys: _Keys, origins: Origins) -> bool:
    """Where intervals adjoin, an end is also a start."""
    items = zip(*(origins[field] for field in keys), strict=True)
    intervals = set(zip(items, origins["start"], origins["end"], strict=True))
    cells = {(_item(keys, row), row[1][column - 1], row[1][column]) for row in rows}
    own = {(item, cell) for item, _, cell in cells}
    as_starts, as_ends = (len(own & {(one[0], one[n]) for one in intervals}) for n in (1, 2))
    # A table of only some intervals may match both alike. Then their starts stand to the left.
    intervals |= {(item, str(int(at) + 1), end) for item, at, end in intervals if at.isdecimal()}
    return as_ends > as_starts or 2 * len(cells & intervals) > as_ends > 0
