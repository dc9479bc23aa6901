"""What the driver asks of a worker that holds a saved model. This imports no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

PRETRAINED, UNTRAINED, SIMPLE = "pretrained", "untrained", "simple_features"
PREDICTED, SIMPLE_POSITIONS = "predicted", "simple_positions"
APPLIED = "applied"


@dataclass(frozen=True)
class Evaluation:
    """One of `parts` equal shares of a split's `rows`, or of `limit` of them."""

    split: str
    rows: int
    limit: int | None
    part: int
    parts: int
    source: int | None = None
    """In a mixture, the one whose rows these are."""

    def __str__(self) -> str:
        return f"part {self.part + 1} of {self.parts} of the rows"


@dataclass(frozen=True)
class Embedding:
    rows: Sequence[int]
    kinds: tuple[str, ...]

    def __str__(self) -> str:
        return f"rows {self.rows[0]:,} to {self.rows[-1]:,}"


@dataclass(frozen=True)
class Application:
    """Rows that travel with the task, and the function that `ModelJob.map` was given."""

    function: Callable[[Any, list[Any], Any], Any]
    rows: list[Any]
    first: int

    def __str__(self) -> str:
        return f"rows {self.first:,} to {self.first + len(self.rows) - 1:,}"
