"""What a model's builder may know about the data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Dataset:
    """The prepared data's description. A run keeps it, so it is there when the data is not."""

    __required_keys__ = ("dtypes", "rows", "metadata", "totals", "skipped", "skipped_names")

    shapes: Mapping[str, tuple[int, ...]]
    """Each batch column's shape, for one row."""
    dtypes: Mapping[str, str] = field(default_factory=dict)
    """Each batch column's numpy type name."""
    rows: Mapping[str, int] = field(default_factory=dict)
    """Rows in `train` and in `valid`."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """What `Source.metadata` returned."""
    totals: Mapping[str, Any] = field(default_factory=dict)
    """The sums of the `Totals` that `Source.read` yielded."""
    skipped: Mapping[str, float] = field(default_factory=dict)
    """How much was left out, by reason."""
    skipped_names: Mapping[str, list[str]] = field(default_factory=dict)
    """The first thousand names given for each reason."""
