"""Finding matrices that hold the same cells, as Cell Ranger's raw and filtered ones do."""

import heapq
from collections.abc import Iterator, Sequence

import xxhash

from orchestra.workloads.expression.readers.matrix import Array, Matrix
from orchestra.workloads.expression.splits import plain_barcode

_BY_BARCODE, _BY_SIZE = 192, 32

Digests = dict[int, int]
"""From the hash of a cell's barcode to that of its barcode and values."""


class Sample:
    """Cells that a copy would choose too: those whose barcodes hash lowest, and the largest,
    which empty droplets cannot crowd out."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self._lowest: list[tuple[int, int]] = []
        self._largest: list[tuple[int, int, int]] = []

    def include(self, start: int, sizes: Array, likely: Array) -> None:
        """Consider the `likely` ones of the cells from `start`, which have these `sizes`."""
        barcodes = self._matrix.barcodes(start, start + len(sizes))
        keys = [_hash(plain_barcode(barcodes[cell]).encode()) for cell in likely.tolist()]
        cells = (start + likely).tolist()
        self._lowest = heapq.nsmallest(_BY_BARCODE, [*self._lowest, *zip(keys, cells, strict=True)])
        sized = zip(sizes[likely].tolist(), keys, cells, strict=True)
        self._largest = heapq.nlargest(_BY_SIZE, [*self._largest, *sized])

    def digests(self) -> Digests:
        chosen = {cell: key for *_, key, cell in (*self._lowest, *self._largest)}
        digests = {}
        for cell, key in sorted(chosen.items()):
            if (row := self._matrix.read(cell, cell + 1)).nnz:
                content = row.indices.astype("i8").tobytes() + row.data.astype("f4").tobytes()
                digests[key] = _hash(content, key)
        return digests


def find_copies(samples: Sequence[Digests]) -> Iterator[tuple[int, int]]:
    """Pairs of an earlier matrix and a later one that repeats its cells."""
    owners: dict[int, int] = {}
    for later, sample in enumerate(samples):
        for earlier in sorted({owners.setdefault(one, later) for one in sample.values()} - {later}):
            other = samples[earlier]
            same = [sample[key] == other[key] for key in sample.keys() & other.keys()]
            # Unrelated runs share barcodes, and a nearly empty droplet may match by chance.
            if 2 * sum(same) > len(same):
                yield earlier, later


def _hash(content: bytes, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(content, seed)
