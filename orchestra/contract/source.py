"""A source turns input into rows of one fixed shape, a piece at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from orchestra.contract.inputs import InputFile
from orchestra.contract.workspace import Workspace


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


@dataclass(frozen=True)
class Rows:
    """Some rows. Every array has one entry for each, along its first axis."""

    columns: Mapping[str, Any]
    """Numeric arrays, which enter batches in the type they have here."""
    split: Any = None
    """`"train"`, `"valid"`, or booleans that are true for held-out rows. With None, the share
    `data.valid_fraction` is held out by position, or by content if that would part equal rows."""
    origin: Mapping[str, Any] = field(default_factory=dict)
    """Where the rows came from, as text or numbers; a single value stands for all of them.
    These columns never enter a batch. `embed` averages the rows of one item if `window_number`
    counts them from 0, weighted by any `window_weight`."""


@dataclass(frozen=True)
class Skipped:
    """Input that became no row. Let the reason name the unit, as in "bases in N gaps"."""

    reason: str
    count: float = 1
    names: Sequence[str] = ()
    _: KW_ONLY
    origin: Mapping[str, Any] = field(default_factory=dict)
    """Where the rows would have come from, as in `Rows`. `embed` then keeps their places."""


@dataclass(frozen=True)
class Totals:
    """Numbers or arrays about what was read. They are summed into `Dataset.totals`."""

    values: Mapping[str, Any]


class Source(ABC):
    """Subclass this to read a new kind of input. The object is pickled to each task."""

    version: int = 1
    """Raise it when the same input should give other rows."""
    workspace: Workspace = Workspace()
    """Set by Orchestra before `pieces` is called."""

    def files(self) -> Sequence[InputFile]:
        """Every file whose content shapes the rows.

        Blocks are reused while these and `identity()` are unchanged. A source that has neither
        is read again for each new run.
        """
        return ()

    def identity(self) -> object:
        """Whatever else shapes the rows, as JSON values and arrays.

        With None, a source that has files is known by its attributes.
        """
        return None

    @abstractmethod
    def pieces(self) -> Iterable[Any]:
        """Small picklable descriptions of the parts of the input, the same on every call.

        Runs on the driver. Aim for some tens of megabytes of rows from each.
        """

    def piece_identity(self, piece: Any) -> object:
        """All that shapes a piece's rows but the code and the metadata, with its `InputFile`s.

        When files are added, a piece for which this is unchanged is not read again. With None it
        is. A subclass does not inherit it, since its `read` may depend on more.
        """
        return None

    def statistics(self, piece: Any) -> Mapping[str, Any]:
        """Arrays from a first pass over a piece. Their sums are given to `metadata`."""
        return {}

    def metadata(self, statistics: Mapping[str, Any]) -> Mapping[str, Any]:
        """What gives the rows their meaning, as JSON values and numeric arrays.

        Runs on the driver after `pieces`, unless an earlier run's metadata is used instead.
        """
        return statistics

    @abstractmethod
    def read(self, piece: Any, metadata: Mapping[str, Any]) -> Iterable[Rows | Skipped | Totals]:
        """The piece's rows, the same on every call, and all that it left out."""

    def review(self, dataset: Dataset) -> None:  # noqa: B027
        """Judge the result on the driver: log what a user should know, or raise `InputError`.

        Also called when blocks are reused, and then `pieces` has not been.
        """

    @classmethod
    def decode(cls, row: Mapping[str, Any], dataset: Dataset) -> Mapping[str, Any]:
        """A row's batch columns as `orchestra inspect` shows them."""
        return row
