"""The workload of a fine-tuning: another's model, with a head, on labelled items."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from orchestra.config.schema import AUTO, HEADS
from orchestra.contract.batch import Batch
from orchestra.contract.metrics import Mean, MetricState
from orchestra.contract.registry import is_users
from orchestra.contract.source import Dataset
from orchestra.contract.workload import Check, Positions, Workload, Wrapper, defines
from orchestra.errors import ConfigError
from orchestra.inference.tuning.source import PRETRAINED_ON, TASK, LabelledSource
from orchestra.inference.tuning.task import POSITIONS, TARGET, WEIGHT, HeadScores, Task
from orchestra.storage.documents import conform

if TYPE_CHECKING:
    import torch

    from orchestra.inference.tuning.model import TunedModel

_BACKBONE, _HEADS = "backbone.", "heads."
_EXPORTED_HEAD = "finetune_head."
_HEAD_RATE = 0.02
_BY_POSITION = {"lr": 1e-2, "eps": 1e-3}
"""With the usual epsilon, a gene that is seen once would move as far as a marker."""


class Tuned(Wrapper):
    """`inner` is the pretrained workload, with the dataset that it was pretrained on."""

    def __init__(
        self, inner: Workload, pretrained: Callable[[], Any] | None = None, weights: str = ""
    ) -> None:
        """Only one that is to train has the `pretrained` model, and a hash of its `weights`."""
        super().__init__(inner)
        self._pretrained, self._weights = pretrained, weights
        self.head: str | None = None
        """The one that validation chose."""

    @property
    def packages(self) -> Sequence[str]:  # type: ignore[override]
        return self.inner.packages

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    @dataset.setter
    def dataset(self, dataset: Dataset) -> None:
        self._dataset, self.task = dataset, conform(Task, dataset.metadata.get(TASK))
        self.inner.dataset = conform(Dataset, dataset.metadata.get(PRETRAINED_ON))

    @property
    def classes(self) -> list[str]:
        return list(self.task.classes)

    def choose_head(self, evaluation: Mapping[str, Any]) -> None:
        self.head = evaluation.get("task", {}).get("head")

    def source(self) -> LabelledSource:
        return LabelledSource(self, None if self._pretrained else self.task, self._weights)

    def check_input(self) -> None:
        if self.config.finetune.head not in (AUTO, HEADS[0]):
            self._require_positions(f"finetune.head={self.config.finetune.head}")
        if not is_users(self):  # A user's source may need Ray.
            self.source()

    def model(self, dataset: Dataset) -> TunedModel:
        import torch

        from orchestra.inference.tuning.model import TunedModel
        from orchestra.training.forward import build_model

        backbone = build_model(self.inner, torch.device("cpu"))
        if is_users(self):  # It may give the same module again.
            backbone = copy.deepcopy(backbone)
        if self.task.kind == POSITIONS:
            self._require_positions("A label for each position")
        heads = HEADS if self._has_positions else HEADS[:1]
        ones = {
            name: torch.ones(1, *shape, dtype=getattr(torch, dataset.dtypes[name]))
            for name, shape in dataset.shapes.items()
        }
        with torch.no_grad():  # Only to learn the vectors' width.
            batch = Batch(ones, torch.zeros(1, dtype=torch.int64), training=False)
            example = self._positions(backbone.eval(), batch)
        settings = self.config.finetune
        model = TunedModel(backbone, self._positions, example, self.task, settings, heads)
        model.head = self.head or model.head
        return model.train()

    def initialize(self, model: TunedModel) -> None:
        from orchestra.inference.tuning.model import TunedModel
        from orchestra.training.weights import put_weights

        if self.config.finetune.from_scratch or not self._pretrained:
            return
        if isinstance(earlier := self._pretrained(), TunedModel):
            earlier.merge()
            earlier = earlier.backbone
        own, weights = model.backbone.state_dict(), earlier.state_dict()
        for name in own.keys() - weights.keys():
            module, is_lora, rest = name.rpartition("parametrizations.")
            matrix = module + rest.partition(".")[0]
            if is_lora and rest.endswith(".original") and matrix in weights:
                weights[name] = weights.pop(matrix)
            elif is_lora:
                weights[name] = own[name]
        remedy = "Leave the model.* settings that shape it as they were."
        put_weights(model.backbone, weights, self.config.finetune.model, remedy)

    def step(self, model: TunedModel, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.inference.tuning import objective

        task, targets = self.task, (batch[TARGET], batch[WEIGHT])
        outputs = model.outputs(batch, [self.head] if self.head else list(model.heads))
        losses = {head: objective.loss(task, one, *targets) for head, one in outputs.items()}
        totals = {head: total for head, (total, _) in losses.items()}
        loss = Mean(sum(totals.values()) / len(totals), next(iter(losses.values()))[1])
        if batch.training:
            return {"loss": loss}
        sums = {head: objective.sums(task, one, *targets) for head, one in outputs.items()}
        return {"loss": loss, "task": HeadScores(task, sums, totals)}

    def baseline(self, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.inference.tuning import objective

        outputs = objective.constant(self.task, batch[TARGET])
        return {"constant": Mean(*objective.loss(self.task, outputs, batch[TARGET], batch[WEIGHT]))}

    def parameter_groups(self, model: TunedModel) -> list[dict[str, Any]]:
        groups = super().parameter_groups(model.backbone)
        tables = [one for one in model.heads.parameters() if one.ndim == 3]
        rest = [one for one in model.heads.parameters() if one.ndim < 3]
        # A pooled vector varies little between items, so its weights must grow large.
        rate = max(self.config.optim.lr, _HEAD_RATE / model.width**0.5)
        return [*groups, {"params": rest, "lr": rate}, {"params": tables, **_BY_POSITION}]

    def predict(self, model: TunedModel, batch: Batch) -> torch.Tensor:
        """A vector for each row. A task of positions has `data.length` of them, end to end."""
        outputs: torch.Tensor = model(batch)
        return _flat(outputs, self.config.data.length) if outputs.ndim == 3 else outputs

    def flat_input(self, batch: Batch) -> torch.Tensor | None:
        given = self.inner.simple_positions(batch)
        return None if given is None else _flat(given, self.task.longest or given.shape[1])

    def embed(self, model: TunedModel, batch: Batch) -> torch.Tensor | None:
        return self.inner.embed(model.backbone, batch)

    def simple_features(self, batch: Batch) -> torch.Tensor | None:
        return self.inner.simple_features(batch)

    def embedding_writers(self) -> Mapping[str, Callable[..., None]]:
        return self.inner.embedding_writers()

    def operators(self) -> Sequence[str]:
        return self.inner.operators()

    def checks(self) -> Sequence[Check]:
        return self.inner.checks()

    def merge(self, model: Any) -> dict[str, Any]:
        """Leave the model as an export has it. Gives the settings that then describe it."""
        model.merge()
        changes = {"head": model.head, "tune": "all", "frozen_layers": 0}
        self.config.finetune = replace(self.config.finetune, **changes)
        return {f"finetune.{name}": value for name, value in changes.items()}

    def export_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        own = f"{_HEADS}{self.config.finetune.head}."
        head = {_EXPORTED_HEAD + name: one for name, one in _under(own, weights).items()}
        return {**self.inner.export_weights(_under(_BACKBONE, weights)), **head}

    def import_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        own = f"{_HEADS}{self.config.finetune.head}."
        head = {own + name: one for name, one in _under(_EXPORTED_HEAD, weights).items()}
        rest = {name: one for name, one in weights.items() if not name.startswith(_EXPORTED_HEAD)}
        return {_BACKBONE + n: one for n, one in self.inner.import_weights(rest).items()} | head

    def export_config(self) -> Mapping[str, Any]:
        names = {"id2label": dict(enumerate(self.classes))} if self.classes else {}
        return {**self.inner.export_config(), **names}

    @property
    def _has_positions(self) -> bool:
        return defines(self.inner, "embed_positions", beside="embed")

    def _require_positions(self, what: str) -> None:
        if not self._has_positions:
            raise ConfigError(
                f"{what} needs a vector for each position, which {type(self.inner).__name__} "
                "does not give. Choose another, or define Workload.embed_positions."
            )

    def _positions(self, backbone: Any, batch: Batch) -> Positions:
        import torch

        from orchestra.training.forward import where

        hook = self.inner.embed_positions if self._has_positions else self.inner.embed
        given = hook(backbone, batch)
        if isinstance(given, torch.Tensor) and given.ndim == 2 and not self._has_positions:
            return Positions(given[:, None], torch.ones_like(given[:, :1], dtype=torch.bool))
        if isinstance(given, Positions) and given.vectors.shape[:-1] == given.real.shape:
            return given
        wanted = "orchestra.Positions" if self._has_positions else "a tensor of shape (rows, width)"
        raise ConfigError(f"{where(hook)} must return {wanted}.")


def _under(prefix: str, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {n.removeprefix(prefix): one for n, one in weights.items() if n.startswith(prefix)}


def _flat(values: torch.Tensor, length: int) -> torch.Tensor:
    from torch.nn.functional import pad

    return pad(values.float(), (0, 0, 0, length - values.shape[1])).flatten(1)
