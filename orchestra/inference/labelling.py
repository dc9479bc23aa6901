"""Where items get their labels, groups and split: a table, a column of their own, or folders."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

import pyarrow as pa

from orchestra.contract.inputs import InputFile, find_files
from orchestra.contract.registry import is_users
from orchestra.contract.tables import plain_heading
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, InputError
from orchestra.inference.labels import PEOPLE, LabelTable, class_of
from orchestra.inference.listing import PLACE, REASON
from orchestra.inference.transcripts import LIBRISPEECH, Transcripts, holds_transcripts
from orchestra.storage import Location

log = logging.getLogger(__name__)
NO_GROUPS = "none"
TRAIN, VALID, TEST = SPLITS = ("train", "valid", "test")
_SPLIT_WORDS = {"training": TRAIN, "testing": TEST, **{name: name for name in SPLITS}}
_SPLIT_WORDS |= dict.fromkeys(("dev", "val", "validation"), VALID)
_LIKE_A_FILE = re.compile(r"/|\.([ct]sv|txt|xlsx?|gz|bed)$", re.IGNORECASE)
_TABLES = [kind + packing for kind in (".csv", ".tsv") for packing in ("", ".gz")]
_NAMING = ("file", "name", "start", "end", "interval", "strand", "bases")


@dataclass(frozen=True)
class Labels:
    where: str | None = None
    """The path of a table or of several, or a column of the input."""
    column: str | None = None
    groups: str | None = None
    missing: Sequence[str] | None = None

    @classmethod
    def of(
        cls,
        where: str | os.PathLike[str] | None,
        column: str | None,
        groups: str | None,
        missing: Sequence[str] | None,
    ) -> Self:
        listed = [missing] if isinstance(missing, str) else missing
        return cls(None if where is None else os.fspath(where), column, groups, listed)

    @property
    def is_file(self) -> bool:
        where = self.where or ""
        if os.path.isdir(where):  # A column may be called as a folder is.
            return "/" in where or any(name.endswith(tuple(_TABLES)) for name in os.listdir(where))
        return bool(
            where and (_LIKE_A_FILE.search(where) or os.path.isfile(Location.of(where).uri))
        )


@dataclass(frozen=True)
class Labelled:
    """Each list has a text for every item, which is empty where there is none."""

    columns: dict[str, list[str]]
    origin: str
    """Of the labels, for messages."""
    listed: list[bool]
    """Whether an item could have had a label there."""
    groups: list[str] | None
    grouped_by: str | None
    splits: list[str] | None


class Labelling:
    def __init__(self, labels: Labels, workload: Workload) -> None:
        self._labels, self._is_users = labels, is_users(workload)
        self.files: list[InputFile] = []
        if labels.is_file:
            self.files = find_files(labels.where, [*_TABLES, LIBRISPEECH], key="--labels")
        elif labels.where is None:
            self.files = _tables_in(workload.config.data.path)
        elif labels.column:
            raise ConfigError(
                f"--column chooses a column of a table, but {labels.where} is not a file. "
                "Correct --labels, or leave --column out."
            )
        is_text = getattr(workload.config.finetune, "task", None) == "text"
        self._tables = [LabelTable(file, is_text) for file in self.files]
        if self.files and all(holds_transcripts(file, is_text) for file in self.files):
            self._tables = [Transcripts(self.files)]

    def asked(self) -> list[str]:
        """The columns that are wanted of the input."""
        labels, tables = self._labels, self._tables
        asked = [] if tables else _names(labels.where or labels.column or "")
        by = labels.groups
        if by and by != NO_GROUPS and not any(table.may_have(by) for table in tables):
            asked.append(by)
        if labels.where and not self._is_users and any(table.has_bases() for table in tables):
            asked.append("bases")
        return asked

    def of(self, items: pa.Table, paths: Mapping[str, str]) -> Labelled:
        """`paths` has each file's path, by its name among the items."""
        labels, own = self._labels, _Columns(items)
        files = [paths.get(name, name) for name in own.text("file")]
        wanted = None if labels.is_file else labels.where or labels.column
        usual = own.find(r"labels?|class|target")
        is_own = not {file.uri.rpartition("/")[2] for file in self.files}.isdisjoint(
            path.rpartition("/")[2] for path in paths.values()
        )
        groups = by = splits = None
        listed = [True] * len(items)
        if self._tables and (labels.is_file or not (is_own or (usual and not wanted))):
            origin = labels.where or ", ".join(file.name for file in self.files)
            columns, listed, groups, by, splits = self._from_tables(own)
        elif name := wanted or usual:
            names = [name] if own.has(name) else _names(name)
            origin, columns = f"the column {name}", {one: own.text(one) for one in names}
        elif any(folders := list(map(_class_folder, files))):
            origin, columns = "the folders' names", {"folder": folders}
        elif own.has("interval"):
            origin, columns = "the intervals' names", {"name": own.text("interval")}
        else:
            raise InputError(
                f"The input has no labels: no column called label, and no folder for each class. "
                f"Give --labels (for `evaluate`, finetune.labels) a table, or one of its columns: "
                f"{own}."
            )
        if not labels.where:
            log.info("The labels are from %s. --labels chooses others.", origin)
        groups, by = self.groups(items, next(iter(columns.values())), groups, by)
        return Labelled(columns, origin, listed, groups, by, splits or given_splits(items, paths))

    def groups(
        self,
        items: pa.Table,
        classes: Sequence[str] | None = None,
        groups: list[str] | None = None,
        by: str | None = None,
    ) -> tuple[list[str] | None, str | None]:
        """Each item's group and their column, where a table has not given `groups` already."""
        asked, own = self._labels.groups, _Columns(items)
        if asked == NO_GROUPS:
            return None, None
        by = asked or by or own.find(PEOPLE)
        if by and groups is None:
            if self._tables and not own.has(by):
                raise InputError(
                    f"'{by}' is a column neither of {self.files[0]} nor of the input, which has "
                    f"{own}. Correct --groups."
                )
            groups = own.text(by)
        if groups is not None and not asked:
            # Unknown people may all be one.
            groups = [class_of(group) or "unknown" for group in groups]
            labels = map(class_of, classes or ["any"] * len(groups))
            pairs = {pair for pair in zip(groups, labels, strict=True) if pair[1]}
            people = len({group for group, _ in pairs})
            if people < 2 or people == len(pairs) == len({label for _, label in pairs}):
                return None, None  # There is only one, or they are what is asked for.
        if by:
            log.info("Items of one %s are held out together. --groups chooses another.", by)
        return groups, by

    def _from_tables(
        self, own: "_Columns"
    ) -> tuple[dict[str, list[str]], list[bool], list[str] | None, str | None, list[str] | None]:
        labels, first = self._labels, self._tables[0]
        origins = {name: own.text(name) for name in _NAMING if own.has(name)}
        by = None if labels.groups == NO_GROUPS else labels.groups
        column = labels.column
        names = _names(column) if column and not first.may_have(column) else [column or ""]
        read = {
            name: [one.columns(origins, name, by, labels.groups is None) for one in self._tables]
            for name in names
        }
        owners = list(map(self._owner, origins["name"], *(one.listed for one in self._tables)))

        def merged(parts: Sequence[Sequence[str]]) -> list[str]:
            return ["" if at is None else parts[at][item] for item, at in enumerate(owners)]

        columns = {name or "label": merged([one[0] for one in read[name]]) for name in names}
        grouped = [one[1] for one in read[names[0]] if one[1] is not None]
        splits = None
        if all(table.may_have("split") for table in self._tables):
            parts = [table.columns(origins, "split", None)[0] for table in self._tables]
            splits = _known_splits(merged(parts), str(first.file))
        elif named := _splits_of_paths([table.file.name for table in self._tables]):
            splits = ["" if at is None else named[at] for at in owners]
        listed = [at is not None for at in owners]
        if len(grouped) < len(self._tables):
            return columns, listed, None, None, splits
        return columns, listed, merged(grouped), first.grouped_by, splits

    def _owner(self, name: str, *listed: bool) -> int | None:
        found = [at for at, has in enumerate(listed) if has]
        if len(found) > 1:
            one, other = (self.files[at] for at in found[:2])
            raise InputError(f"{name!r} is in both {one} and {other}. Remove it from one.")
        return found[0] if found else None


def given_splits(items: pa.Table, paths: Mapping[str, str]) -> list[str] | None:
    """From a column of the input, or from the names of its files or folders."""
    own = _Columns(items)
    if column := own.find("split"):
        return _known_splits(own.text(column), f"The column {column}")
    return _splits_of_paths([paths.get(name, name) for name in own.text("file")])


class _Columns:
    def __init__(self, items: pa.Table) -> None:
        self._items = items

    def __str__(self) -> str:
        return ", ".join(name for name in self._items.column_names if name != REASON)

    def has(self, name: str) -> bool:
        return self._stored(name) is not None

    def find(self, pattern: str) -> str | None:
        names = (name.removeprefix("obs.") for name in self._items.column_names)
        return next((name for name in names if re.fullmatch(pattern, plain_heading(name))), None)

    def text(self, name: str) -> list[str]:
        if (stored := self._stored(name)) is None:
            raise InputError(
                f"'{name}' is neither a file nor a column of the input, which has {self}. "
                "Name one of those, or give --labels a table."
            )
        return ["" if value is None else str(value) for value in self._items[stored].to_pylist()]

    def _stored(self, name: str) -> str | None:
        names = self._items.column_names
        exact = [one for one in (f"obs.{name}", name) if one in names]
        alike = [n for n in names if plain_heading(n) == plain_heading(name) and n not in PLACE]
        return next(iter(exact or alike), None)


def _names(columns: str) -> list[str]:
    return [name.strip() for name in columns.split(",") if name.strip()]


def _tables_in(path: object) -> list[InputFile]:
    """The input's own list, or the tables in its folder that are named for labels or splits."""
    with suppress(InputError):
        if isinstance(path, str):  # Kaldi keeps the transcripts beside the list of recordings.
            folder = Location.of(path.removesuffix("wav.scp") or ".")
            if (folder / "wav.scp").exists() and (folder / "text").exists():
                return find_files((folder / "text").uri)
        files = find_files(path, [*_TABLES, LIBRISPEECH])
        tables = [file for file in files if file.name.lower().endswith(tuple(_TABLES))]
        if [file.uri for file in tables] == [path]:
            return tables
        top = [file for file in tables if "/" not in file.name]
        by_split = [file for file in top if _split_word(file.name)]
        named = [file for file in top if re.match(r"(?i)(labels|metadata)\.", file.name)]
        return by_split or named[:1] or [file for file in files if holds_transcripts(file, False)]
    return []


def _split_word(name: str) -> str | None:
    found = {_SPLIT_WORDS.get(word) for word in plain_heading(name).split("_")} - {None}
    return found.pop() if len(found) == 1 else None


def _splits_of_paths(paths: Sequence[str]) -> list[str] | None:
    """One level of the paths must name a split for every file, and train for some."""
    distinct = [path for path in dict.fromkeys(paths) if path]
    for level in zip_longest(*(path.split("/") for path in distinct), fillvalue=""):
        words = list(map(_split_word, level))
        if all(words) and TRAIN in words and len(set(words)) > 1:
            found = dict(zip(distinct, words, strict=True))
            return [found.get(path) or "" for path in paths]
    return None


def _known_splits(cells: Sequence[str], where: str) -> list[str] | None:
    """None for a column of something else, such as the numbers of folds."""
    words = {cell: _split_word(cell) for cell in set(cells) if class_of(cell)}
    if TRAIN not in words.values():
        log.warning("%s has a split with no 'train', so that is not used.", where)
        return None
    if unknown := sorted(cell for cell, word in words.items() if not word):
        raise InputError(f"{where} has the split {unknown[0]!r}. Write train, valid or test.")
    return [words.get(cell) or "" for cell in cells]


def _class_folder(path: str) -> str:
    folders = [one for one in path.split("/")[:-1] if plain_heading(one) not in _SPLIT_WORDS]
    return folders[0] if folders else ""
