"""What the driver asks of a worker that holds a saved model. This imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

PRETRAINED, UNTRAINED, SIMPLE = "pretrained", "untrained", "simple_features"
PREDICTED, SIMPLE_POSITIONS = "predicted", "simple_positions"


@dataclass(frozen=True)
class Evaluation:
    """One of `parts` equal shares of a split's `rows`, or of `limit` of them."""

    split: str
    rows: int
    limit: int | None
    part: int
    parts: int

    def __str__(self) -> str:
        return f"part {self.part + 1} of {self.parts} of the rows"


@dataclass(frozen=True)
class Embedding:
    rows: Sequence[int]
    kinds: tuple[str, ...]

    def __str__(self) -> str:
        return f"rows {self.rows[0]:,} to {self.rows[-1]:,}"
