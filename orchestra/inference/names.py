"""Which item a table's cell names, however it spells the name."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache

Keys = Callable[[str], list[str]]


def _exact(name: str) -> list[str]:
    return [unicodedata.normalize("NFC", name)]


def _folded(name: str) -> list[str]:
    """R writes the barcode AAAC-1 as AAAC.1, and pandas the start 100 as 100.0."""
    name = _exact(name)[0].casefold().replace("\\", "/").replace("-", ".")
    return [re.sub(r"^(\d+)[.,](\d*?)0*$", r"\1.\2", name).removesuffix(".")]


def _word(name: str) -> list[str]:
    """A FASTA file's `>` line names its sequence by the first word."""
    return _folded(name.lstrip(">"))[0].split()[:1]


def _unversioned(name: str) -> list[str]:
    return [re.sub(r"(?<=[^\d.])(\d*)\.\d+$", r"\1", word) for word in _word(name)]


def _stem(name: str) -> list[str]:
    return [re.sub(r"\.[a-z][a-z0-9]{1,4}(\.(gz|bz2|xz))?$", "", _folded(name)[0])]


def _tails(keys: Keys) -> Keys:
    """The path, then less one leading folder after another."""

    def tails(name: str) -> list[str]:
        parts = keys(name)[0].split("/")
        return ["/".join(parts[n:]) for n in range(len(parts))]

    return tails


# From strict to loose: an item's keys, and a cell's. Two versions of an accession never match.
_WAYS: list[tuple[Keys, Keys]] = [
    (_exact, _exact),
    (_folded, _folded),
    (_folded, _word),
    (_unversioned, _word),
    (_folded, _unversioned),
    *((keys, _tails(keys)) for keys in (_folded, _stem)),
    *((_tails(keys), _tails(keys)) for keys in (_folded, _stem)),
]


class Names:
    def __init__(self, names: Iterable[str], numbers: bool = False) -> None:
        self._names = set(names) - {""}
        self._ways = _WAYS[: 2 if numbers else None]
        self._owners = cache(self._index)

    def __contains__(self, cell: str) -> bool:
        return any(self._find(cell, *way) for way in self._ways)

    def match(self, cells: Iterable[str]) -> dict[str, str]:
        """The name that each cell stands for, in the strictest way that finds the most names."""
        distinct, most, best = set(cells) - {""}, 0, {}
        for way in self._ways:
            found = {cell: name for cell in distinct if (name := self._find(cell, *way))}
            if (count := len(set(found.values()))) > most:
                most, best = count, found
            if most == min(len(distinct), len(self._names)):
                break
        return best

    def _find(self, cell: str, of_item: Keys, of_cell: Keys) -> str | None:
        owners = self._owners(of_item)
        return next((owners[key] for key in of_cell(cell) if key in owners), None)

    def _index(self, keys: Keys) -> dict[str, str | None]:
        """A key that several names share has no owner."""
        owners: dict[str, str | None] = {}
        for name in self._names:
            for key in filter(None, keys(name)):
                owners[key] = None if key in owners else name
        return owners
