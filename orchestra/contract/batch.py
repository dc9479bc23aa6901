"""A batch: tensors that share their first dimension, and randomness that belongs to each row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# SplitMix64's constants, as the signed integers that torch has.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_SECOND = 0x94D049BB133111EB - 2**64


class Batch(Mapping[str, "Tensor"]):
    """Columns by name, on the worker's device, in the types that the source gave them.

    To try a `step` on its own, make one: `key` stands for the seed and the epoch in `uniform`.
    """

    ids: Tensor
    """An opaque int64 for each row."""
    step: int
    """In training the step that this batch makes, from 1; in evaluation the last one made."""
    training: bool

    def __init__(
        self,
        columns: Mapping[str, Tensor],
        ids: Tensor,
        *,
        step: int = 0,
        training: bool = True,
        key: int = 0,
    ) -> None:
        self._columns, self.ids, self.step, self.training = columns, ids, step, training
        # A tensor, so that a compiled step is not compiled again for each epoch.
        self._key = ids.new_full((), key)
        self._draws = 0

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._columns:
            raise KeyError(f"The batch has no column {name!r}; it has {', '.join(self._columns)}")
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        """The number of columns. `len(batch.ids)` is the number of rows."""
        return len(self._columns)

    def uniform(self, shape: Sequence[int] = ()) -> Tensor:
        """Numbers in [0, 1), of shape `(rows, *shape)`.

        Each depends on the seed, the epoch (fixed in evaluation), the row, its place in `shape`
        and which call this is. It does not depend on the worker or on the batch's other rows.
        """
        self._draws += 1
        state = _mix(_mix(self._key + self.ids * _GOLDEN) + self._draws)
        # An axis at a time, so that trimming any axis keeps the leading values.
        for size in shape:
            offsets = self.ids.new_full((size,), _GOLDEN).cumsum(0)
            state = _mix(state.unsqueeze(-1) + offsets)
        return _shift(state, 40).float() * 2.0**-24


def _shift(bits: Tensor, by: int) -> Tensor:
    """A logical shift; torch's own keeps the sign."""
    return (bits >> by).bitwise_and_((1 << (64 - by)) - 1)


def _mix(bits: Tensor) -> Tensor:
    bits = _shift(bits, 30).bitwise_xor_(bits).mul_(_FIRST)
    bits = _shift(bits, 27).bitwise_xor_(bits).mul_(_SECOND)
    return _shift(bits, 31).bitwise_xor_(bits)
