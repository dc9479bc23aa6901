"""From labels as they are written to a kind of task, its classes, and each item's target."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestra.config.schema import AUTO
from orchestra.errors import ConfigError, InputError
from orchestra.inference.labelling import Labelled
from orchestra.inference.labels import class_of, named_classes
from orchestra.inference.tuning.task import CLASS, LABELS, NUMBER, TEXT

_MOST_WHOLE_CLASSES = 20
"""With more, whole numbers are measurements, unless they count up without a gap."""
_FEWEST_IN_A_CLASS = 5
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}(([\s'’]\d{3})+([.,]\d+)?|(\.\d{3})+,\d+)")
_MARKS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}


@dataclass(frozen=True)
class Targets:
    kind: str
    classes: list[str]
    values: NDArray[Any]
    """A class's place, a mark for each label, a number or a text."""
    known: NDArray[np.bool_]


def read_targets(
    found: Labelled,
    names: Sequence[str],
    kind: str,
    missing: Collection[str] | None,
    is_sound: bool,
) -> Targets:
    """`names` are the items', for messages."""
    if len(found.columns) > 1:
        if kind not in (AUTO, LABELS):
            raise ConfigError(f"--task {kind} takes one column of labels. Name one.")
        return _from_marks(found, names)
    (written,) = found.columns.values()
    if kind == TEXT or (kind == AUTO and is_sound and _are_sentences(written)):
        # "null" and "1.0" may be what was said.
        texts = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in written]
        known = np.array([bool(text) and text not in (missing or ()) for text in texts])
        return Targets(TEXT, [], np.array(texts, object), known)
    if kind in (AUTO, NUMBER):
        written = _without_thousands(written, found.origin)
    labels = named_classes(written, missing)
    if not (sizes := Counter(filter(None, labels))):
        raise InputError(f"No item has a label in {found.origin}. Choose another column or table.")
    kind = _kind(sizes, found.origin) if kind == AUTO else kind
    known = np.array([bool(label) for label in labels])
    if kind == NUMBER:
        for name, label in zip(names, labels, strict=True):
            if label and _number(label) is None:
                raise InputError(
                    f"The label of {name!r} in {found.origin} is {label[:60]!r}, which is not a "
                    "number. Correct it, or leave it out with --missing; for classes, give "
                    "--task class."
                )
        return Targets(kind, [], np.array([_number(one) or 0.0 for one in labels]), known)
    if kind == CLASS:
        classes = in_order(sizes)
        places = {name: place for place, name in enumerate(classes)}
        return Targets(kind, classes, np.array([places.get(one, 0) for one in labels]), known)
    # A space is part of a name, unless the words around it are labels by themselves.
    are_words = any(" " in label and set(label.split()) <= sizes.keys() for label in sizes)
    usual = " " if are_words else ";"
    separator = next((one for one in ";|," if any(one in label for label in sizes)), usual)
    parts = {label: _parts(label, separator) for label in sizes}
    classes = in_order({part for own in parts.values() for part in own})
    marks = {label: [name in own for name in classes] for label, own in [*parts.items(), ("", [])]}
    known |= np.array(found.listed) & [not cell for cell in written]  # It has none of them.
    return Targets(kind, classes, np.array([marks[one] for one in labels], np.uint8), known)


def in_order(classes: Collection[str]) -> list[str]:
    are_numbers = all(_number(name) is not None for name in classes)
    return sorted(classes, key=lambda name: (_number(name) if are_numbers else 0, name))


def _without_thousands(written: list[str], origin: str) -> list[str]:
    if grouped := next(filter(_GROUPED.fullmatch, map(str.strip, written)), None):
        raise InputError(
            f"The label {grouped!r} in {origin} seems to be a number with a separator of "
            "thousands. Save the numbers without; for classes, give --task class."
        )
    commas = [cell.strip() for cell in written if "," in cell]
    if not commas or not all(map(_THOUSANDS.fullmatch, commas)):
        return written
    if not any("." in cell or cell.count(",") > 1 for cell in written):
        raise InputError(
            f"In the labels in {origin}, such as {commas[0]!r}, the comma may mark thousands or "
            "decimals. Save them with no separator of thousands, and with a decimal point; for "
            "lists, give --task labels."
        )
    return [cell.replace(",", "") for cell in written]


def _are_sentences(written: Sequence[str]) -> bool:
    """Most are of several words, and occur once."""
    sizes = Counter(filter(None, written))
    alone = [label for label, size in sizes.items() if size == 1 and not re.search("[;|]", label)]
    return 2 * sum(len(label.split()) > 2 for label in alone) > sizes.total()


def _kind(sizes: Counter[str], origin: str) -> str:
    numbers = [value for label in sizes if (value := _number(label)) is not None]
    for separator in ";|,":
        parts = {part for label in sizes if separator in label for part in _parts(label, separator)}
        alone = 2 * len(parts & sizes.keys()) > len(parts)
        if not parts or not (alone or (separator != "," and len(parts) < len(sizes))):
            continue
        if separator == "," and len(numbers) == len(sizes):
            raise InputError(
                f"The labels in {origin}, such as {next(one for one in sizes if ',' in one)!r}, "
                "may be numbers or lists. Give --task number or --task labels."
            )
        return LABELS
    if 2 * len(numbers) <= len(sizes) or len(sizes) <= 2:
        return CLASS
    if not all(value.is_integer() for value in numbers):
        return NUMBER
    count_up = min(numbers) in (0, 1) and max(numbers) - min(numbers) + 1 == len(sizes)
    are_codes = count_up and min(sizes.values()) >= _FEWEST_IN_A_CLASS
    return CLASS if len(sizes) <= _MOST_WHOLE_CLASSES or are_codes else NUMBER


def _from_marks(found: Labelled, names: Sequence[str]) -> Targets:
    columns = []
    for column, cells in found.columns.items():
        marks = {cell: _MARKS.get(class_of(cell).casefold(), -1) for cell in set(cells)}
        for name, cell in zip(names, cells, strict=True):
            if marks[cell] < 0 and class_of(cell):
                raise InputError(
                    f"The label {column!r} of {name!r} in {found.origin} is {cell[:60]!r}. With "
                    "several columns of labels, each must hold 0 or 1."
                )
        columns.append([marks[cell] for cell in cells])
    values = np.array(columns).T
    return Targets(LABELS, list(found.columns), (values > 0).astype(np.uint8), values.min(1) >= 0)


def _parts(label: str, separator: str) -> list[str]:
    return [name for part in label.split(separator) if (name := class_of(part, ()))]


def _number(label: str) -> float | None:
    label = label.strip().replace("−", "-")
    value = float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else math.nan
    return value if math.isfinite(value) else None
