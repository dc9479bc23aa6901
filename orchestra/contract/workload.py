"""A workload: the data, the model, and what a step computes."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from orchestra.config.schema import Config, DataSettings, NoSettings
from orchestra.errors import ConfigError

if TYPE_CHECKING:
    from pathlib import Path

    import pyarrow
    import torch

    from orchestra.contract.batch import Batch
    from orchestra.contract.encoded import Encoded
    from orchestra.contract.metrics import MetricState
    from orchestra.contract.source import Dataset
    from orchestra.contract.stock import Head, StockForm


@dataclass(frozen=True)
class Check:
    """A test that each device must pass before it is used."""

    name: str
    function: Callable[[torch.device], str | None]
    """Called in a child process on the node. Raise to fail; return a detail to show, or None."""
    remedy: str = ""
    _: KW_ONLY
    required: bool = True
    """If false, a failure is only a warning."""


@dataclass(frozen=True)
class Positions:
    """What `Workload.embed_positions` returns."""

    vectors: torch.Tensor
    """`(rows, positions, width)`."""
    real: torch.Tensor
    """`(rows, positions)`: false at padding."""
    _: KW_ONLY
    places: torch.Tensor | None = None
    """What stands at each position, such as a gene, if that matters and not the position."""
    count: int = 0
    """The number of different `places`."""
    most: int = 0
    """The positions of a row that has no padding, if that is not `data.length`."""

    def mean(self) -> torch.Tensor:
        """Over the real positions: `(rows, width)`."""
        real = self.real[..., None]
        return self.vectors.float().masked_fill(~real, 0).sum(1) / real.sum(1).clamp(min=1)


class Workload(ABC):
    """Write `source`, `model` and `step`; the rest is optional. It is pickled to each worker."""

    data_settings: ClassVar[type] = DataSettings
    """A dataclass of the `data.*` keys. Those of `DataSettings` are always there."""
    model_settings: ClassVar[type] = NoSettings
    objective_settings: ClassVar[type] = NoSettings
    packages: ClassVar[Sequence[str]] = ()
    """Modules that every node must be able to import, at the same version."""

    config: Config
    """The run's settings. Set before any method is called."""
    dataset: Dataset
    """The prepared data's description. Set before `model` is called."""

    @abstractmethod
    def source(self) -> Any:
        """A `Source` or a `ray.data.Dataset`. Called on the driver, once Ray is up."""

    @abstractmethod
    def model(self, dataset: Dataset) -> torch.nn.Module:
        """A new model on the CPU. It must not need the input files."""

    @abstractmethod
    def step(self, model: Any, batch: Batch) -> Mapping[str, MetricState]:
        """A `Mean` under "loss", and any other metric states; for training and evaluation."""

    def check_input(self) -> None:  # noqa: B027
        """Raise `InputError` for what a glance shows, before Ray starts. Read no whole file."""

    def operators(self) -> Sequence[str]:
        """Which of "fft", "conv", "gru", "lstm", "attention" and "scan" to try on each device."""
        return ()

    def checks(self) -> Sequence[Check]:
        """Further tests for each device."""
        return ()

    def baseline(self, batch: Batch) -> Mapping[str, MetricState]:
        """The loss of trivial predictors on a held-out batch, by name.

        The batch repeats the `uniform` draws that `step` made, so the targets can be the same.
        """
        return {}

    def parameter_groups(self, model: Any) -> list[dict[str, Any]]:
        """Groups as `torch.optim` takes them; each may set its own `lr` or `weight_decay`."""
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return [
            {"params": [parameter for parameter in trained if parameter.ndim >= 2]},
            {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
        ]

    def optimizer(
        self, groups: list[dict[str, Any]]
    ) -> torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None:
        """Your own over `groups`, or several that share them out; None for `optim.*`'s."""
        return None

    def schedule(self, step: int) -> float | None:
        """Your own multiplier of each group's rate at `step` (from 1), or None for `optim.*`'s."""
        return None

    def import_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        """The weights of `run.init_from`, under the names that this model has for them."""
        return weights

    def export_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        """The model's weights, under the names that an export gives them."""
        return weights

    def export_config(self) -> Mapping[str, Any]:
        """What an export's `config.json` holds for other libraries, as JSON values."""
        return {}

    def import_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Settings such as "model.width", from the `config.json` of a model released elsewhere."""
        return {}

    def import_dataset(
        self, config: Mapping[str, Any], read: Callable[[str], bytes | None]
    ) -> Dataset | None:
        """The shapes and metadata of such a release. `read` takes a path from its folder."""
        return None

    def stock_form(self, head: Head | None) -> StockForm | None:
        """How `transformers` takes an export; None if it cannot, or has no class with `head`."""
        return None

    def encode(self, items: Any, /, *args: Any, **options: Any) -> Encoded:
        """Items in memory as the model's arguments, by the code that prepares files."""
        raise ConfigError(
            f"{type(self).__name__} does not say how items in memory become its model's input. "
            "Give it a method encode(self, items) that returns orchestra.Encoded(columns)."
        )

    def embed(self, model: Any, batch: Batch) -> torch.Tensor | None:
        """A vector for each row, `(rows, width)`, for `embed`, `probe` and `finetune`."""
        return None

    def simple_features(self, batch: Batch) -> torch.Tensor | None:
        """A vector for each row that needs no model, for `probe` and `finetune` to compare with."""
        return None

    def embed_positions(self, model: Any, batch: Batch) -> Positions | None:
        """A vector for each position. With it, `finetune` has more heads, and labels positions."""
        return None

    def simple_positions(self, batch: Batch) -> torch.Tensor | None:
        """The input as `(rows, positions, features)`, zero at padding, for a linear model."""
        return None

    def embedding_source(self, columns: Sequence[str]) -> Any:
        """The source of the items to embed or label, or None if the one for training serves.

        `columns` names what `probe` or `finetune` wants to know of each item, as origin columns.
        """
        return None

    def embedding_writers(self) -> Mapping[str, Callable[[Path, Iterable[pyarrow.Table]], None]]:
        """Formats other than Parquet, by suffix. Each writes the tables to a new file."""
        return {}

    def after_evaluation(self, step: int, metrics: Mapping[str, Any]) -> bool | None:
        """Called on the driver with each evaluation's record. Return True to end the run."""
        return None


class Wrapper(Workload):
    """Trains another workload's model for a new task. The two share their settings."""

    def __init__(self, inner: Workload) -> None:
        self.inner = inner

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), inner=copy.copy(self.inner))
        return twin

    @property
    def config(self) -> Config:
        return self.inner.config

    @config.setter
    def config(self, config: Config) -> None:
        self.inner.config = config

    def encode(self, items: Any, /, *args: Any, **options: Any) -> Encoded:
        """Its model takes the whole batch."""
        encoded = self.inner.encode(items, *args, **options)
        encoded.arguments = {"batch": encoded.batch}
        return encoded

    @abstractmethod
    def initialize(self, model: Any) -> None:
        """Give a new model the weights that it starts from."""


def unwrapped(workload: Workload) -> Workload:
    """The workload that a run is named for, and whose code may be a user's."""
    return workload.inner if isinstance(workload, Wrapper) else workload


def defines(workload: Workload, hook: str, beside: str | None = None) -> bool:
    """Whether it has an optional hook that is not older than its version of the hook `beside`."""
    own = (vars(kind) for kind in type(workload).__mro__ if kind is not Workload)
    return hook in next((names for names in own if hook in names or beside in names), ())
