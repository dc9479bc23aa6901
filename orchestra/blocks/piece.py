"""One task's work: read a piece, check its rows, and cut them into blocks."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestra.blocks import format as block_format
from orchestra.blocks.format import SPLITS, Block, Column, checksum, encode
from orchestra.blocks.trees import add_into
from orchestra.contract.columns import numeric_column
from orchestra.contract.copies import SPLIT_BY_CONTENT, hashes_of_long_rows
from orchestra.contract.documents import DOCUMENT, by_document
from orchestra.contract.registry import is_built_in
from orchestra.contract.source import Rows, Skipped, Source, Totals
from orchestra.contract.splits import held_out_by_position
from orchestra.errors import InputError

MAX_SKIPPED_NAMES = 1000
Store = Callable[[Block, memoryview], None]


@dataclass
class Receipt:
    """What came of one piece, or of several."""

    __required_keys__ = ("columns", "blocks", "skipped", "skipped_names", "totals")

    columns: list[Column] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    skipped: dict[str, float] = field(default_factory=dict)
    skipped_names: dict[str, list[str]] = field(default_factory=dict)
    totals: dict[str, Any] = field(default_factory=dict)
    held_by_position: Any = None
    """Of one piece: the hashes of the long rows that nothing but their position has held out."""
    by_position: bool = False
    """Of one piece: whether its split depends on its number."""

    def add(self, other: "Receipt") -> None:
        self.expect(other.columns)
        self.blocks += other.blocks
        for reason, count in other.skipped.items():
            self.skip(Skipped(reason, count, other.skipped_names.get(reason, ())))
        add_into(self.totals, other.totals)

    def expect(self, columns: list[Column]) -> None:
        self.columns = self.columns or columns
        if columns and set(columns) != set(self.columns):
            first, later = (", ".join(map(str, found)) for found in (self.columns, columns))
            raise InputError(
                f"The source's rows differ: first ({first}), later ({later}). "
                "Give every row the same columns, types and shapes; pad or cut ragged ones."
            )

    def skip(self, skipped: Skipped) -> None:
        if count := np.asarray(skipped.count).item():
            self.skipped[skipped.reason] = self.skipped.get(skipped.reason, 0) + count
        if len(skipped.names):
            names = self.skipped_names.setdefault(skipped.reason, [])
            names += map(str, skipped.names[: MAX_SKIPPED_NAMES - len(names)])


def read_piece(
    source: Source,
    metadata: Mapping[str, Any],
    index: int,
    piece: Any,
    store: Store,
    by_content: bool = False,
) -> Receipt:
    """With `by_content`, a row that is given no split goes where all of its copies do."""
    receipt, fraction, held = Receipt(), source.workspace.valid_fraction, []
    cutters = {split: _Cutter(split, index, store, by_content) for split in SPLITS}
    position = index << 32
    for item in _split_documents(source.read(piece, metadata), fraction):
        if isinstance(item, Skipped):
            receipt.skip(item)
        elif isinstance(item, Totals):
            add_into(receipt.totals, item.values)
        elif not isinstance(item, Rows):
            raise InputError(
                f"{type(source).__name__}.read yielded a {type(item).__name__}. "
                "Yield orchestra.Rows, orchestra.Skipped or orchestra.Totals."
            )
        else:
            columns = {name: numeric_column(name, item.columns[name]) for name in item.columns}
            if not (count := _count_rows(columns)):
                continue
            origin = {name: origin_column(name, item.origin[name], count) for name in item.origin}
            receipt.expect(_describe(columns, origin))
            receipt.by_position |= item.split is None
            valid = _held_out(item.split, position, count, fraction)
            is_decided = item.split is not None or is_built_in(type(source))
            if not is_decided and (hashes := hashes_of_long_rows(columns)) is not None:
                if by_content:
                    # Blank rows may be so many that they would swamp the held-out ones.
                    filled = [one.reshape(count, -1).any(axis=1) for one in columns.values()]
                    valid = (hashes < fraction * 2.0**64) & np.any(filled, axis=0)
                    add_into(receipt.totals, {SPLIT_BY_CONTENT: count})
                else:
                    held.append(hashes[valid])
            cutters["train"].add(columns, origin, ~valid)
            cutters["valid"].add(columns, origin, valid)
            position += count
    for cutter in cutters.values():
        cutter.flush()
        receipt.blocks += cutter.blocks
    receipt.held_by_position = np.concatenate(held) if held else None
    return receipt


def _split_documents(items: Iterable[Any], fraction: float) -> Iterator[Any]:
    for item in items:
        is_tokens = isinstance(item, Rows) and DOCUMENT in item.columns
        yield from by_document(item, fraction) if is_tokens else [item]


def _count_rows(columns: Mapping[str, NDArray[Any]]) -> int:
    counts = {name: len(values) for name, values in columns.items()}
    if len(set(counts.values())) != 1:
        raise InputError(
            f"The columns must have one entry for each row, but their lengths are {counts}. "
            "Put rows along the first axis of every column."
        )
    return next(iter(counts.values()))


def origin_column(name: str, values: Any, count: int) -> pa.Array:
    single = np.isscalar(values)
    values = [values] if single else values
    try:
        array = pa.array(values)
    except UnicodeEncodeError:  # File names may hold any bytes.
        array = pa.array([text.encode(errors="backslashreplace").decode() for text in values])
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_null(array.type) or pa.types.is_large_string(array.type):
        array = array.cast(pa.string())
    if not single and len(array) != count:
        raise InputError(
            f"The origin column '{name}' has {len(array)} values for {count} rows. "
            "Give one for each row, or a single one for all."
        )
    return pa.repeat(array[0], count) if single else array


def _describe(columns: Mapping[str, NDArray[Any]], origin: Mapping[str, pa.Array]) -> list[Column]:
    if both := sorted(columns.keys() & origin.keys()):
        raise InputError(f"'{both[0]}' is both a column and an origin column. Rename one.")
    return [
        *(Column(name, values.dtype.name, values.shape[1:]) for name, values in columns.items()),
        *(Column(name, str(values.type), origin=True) for name, values in origin.items()),
    ]


def _held_out(split: Any, position: int, count: int, fraction: float) -> NDArray[np.bool_]:
    if split is None:
        return held_out_by_position(position, count, fraction)
    given = np.asarray(split)
    if given.shape in ((), (count,)):
        if given.dtype == bool:
            return np.broadcast_to(given, count)
        if np.isin(given, SPLITS).all():
            return np.broadcast_to(given == "valid", count)
    raise InputError(
        f"{split!r:.60} is not a split. Use 'train', 'valid', or a boolean for each row."
    )


class _Cutter:
    """Collects one split's rows. It copies them at once, so a source may reuse its arrays."""

    def __init__(self, split: str, piece: int, store: Store, by_content: bool) -> None:
        self.blocks: list[Block] = []
        self._split, self._piece, self._store = split, piece, store
        # Another job may still be at the first pass, and must not write over these.
        self._suffix = "-by-content" * by_content
        self._columns: dict[str, NDArray[Any]] = {}
        self._origin: dict[str, list[pa.Array]] = {}
        self._filled = self._capacity = 0

    def add(
        self,
        columns: Mapping[str, NDArray[Any]],
        origin: Mapping[str, pa.Array],
        chosen: NDArray[np.bool_],
    ) -> None:
        rows = np.flatnonzero(chosen)
        if len(rows) and not self._columns:
            row_bytes = sum(values[:1].nbytes for values in columns.values())
            self._capacity = min(math.ceil(block_format.BLOCK_BYTES / row_bytes), 1 << 20)
            self._columns = {
                name: np.empty((self._capacity, *values.shape[1:]), values.dtype)
                for name, values in columns.items()
            }
        while len(rows):
            taken, rows = np.split(rows, [self._capacity - self._filled])
            end = self._filled + len(taken)
            unbroken = taken[-1] - taken[0] == len(taken) - 1
            where = slice(taken[0], taken[-1] + 1) if unbroken else taken
            for name, values in columns.items():
                self._columns[name][self._filled : end] = values[where]
            for name, array in origin.items():
                self._origin.setdefault(name, []).append(array.take(taken))
            self._filled = end
            if end == self._capacity:
                self.flush()

    def flush(self) -> None:
        if not self._filled:
            return
        content = encode(
            {name: values[: self._filled] for name, values in self._columns.items()},
            {name: pa.concat_arrays(parts) for name, parts in self._origin.items()},
        )
        file = f"{self._split}/{self._piece:06d}-{len(self.blocks):04d}{self._suffix}.arrow"
        block = Block(file, self._filled, len(content), checksum(content), self._piece)
        self._store(block, content)
        self.blocks.append(block)
        self._filled, self._origin = 0, {}
