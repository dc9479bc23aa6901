"""Items from memory, as a model's input."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from orchestra.contract.batch import Batch

if TYPE_CHECKING:
    from torch import Tensor


class Encoded(Mapping[str, Any]):
    """What `Workload.encode` returns: the model's arguments by name, for `model(**encoded)`."""

    batch: Batch
    """The rows as blocks hold them, for the workload's `embed` and `step`."""
    item_numbers: Tensor
    """For each row, which item it is of, from 0. A long item has several rows."""
    arguments: dict[str, Any]
    """At first the columns. Replace them if the model takes something else."""

    def __init__(self, columns: Mapping[str, Any], item_numbers: Sequence[int] | None = None):
        """`columns` are arrays or tensors. By default each row is an item."""
        import torch

        self.arguments = {name: torch.as_tensor(values) for name, values in columns.items()}
        ids = torch.arange(len(next(iter(self.arguments.values()))))
        self.batch = Batch(dict(self.arguments), ids, training=False)
        self.item_numbers = ids if item_numbers is None else torch.as_tensor(item_numbers)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arguments)

    def __len__(self) -> int:
        return len(self.arguments)

    def __repr__(self) -> str:
        return f"Encoded({self.arguments})"

    def to(self, device: Any) -> Encoded:
        """The same, with its tensors on `device`."""
        moved = Encoded({name: column.to(device) for name, column in self.batch.items()})
        moved.batch = Batch(moved.arguments, self.batch.ids.to(device), training=False)
        moved.item_numbers = self.item_numbers.to(device)
        moved.arguments = {
            name: moved.batch if value is self.batch else value.to(device)
            for name, value in self.items()
        }
        return moved
