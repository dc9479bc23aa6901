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
from orchestra.inference.tuning import text
from orchestra.inference.tuning.source import PRETRAINED_ON, TASK, LabelledSource
from orchestra.inference.tuning.task import IGNORED, TARGET, TEXT, WEIGHT, HeadScores, Task
from orchestra.preparation.input import for_every_node
from orchestra.storage.documents import conform

if TYPE_CHECKING:
    import torch

    from orchestra.inference.load import Saved
    from orchestra.inference.tuning.model import TunedModel

_BACKBONE, _HEADS = "backbone.", "heads."
EXPORTED_HEAD, _RELEASED_HEAD = "finetune_head.", "lm_head."
_HEAD_RATE = 0.02
_BY_POSITION = {"lr": 1e-2, "eps": 1e-3}
"""With the usual epsilon, a gene that is seen once would move as far as a marker."""


class Tuned(Wrapper):
    """`inner` is the pretrained workload, with the dataset that it was pretrained on."""

    def __init__(self, inner: Workload, pretrained: Saved | None = None, weights: str = "") -> None:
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
        if earlier := self._pretrained:
            weights = for_every_node(earlier.place, earlier.weights, self)
            self._pretrained = replace(earlier, weights=weights)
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
        if self.task.by_position:
            self._require_positions(f"--task {self.task.kind}")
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
        if isinstance(earlier := self._pretrained.model(), TunedModel):
            earlier.merge()
            model.take_letters(earlier)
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
        found = model.positions(batch)
        if task.kind == TEXT:
            return self._transcribe(model, found, batch)
        outputs = model.outputs(found, batch, [self.head] if self.head else list(model.heads))
        losses = {head: objective.loss(task, one, *targets) for head, one in outputs.items()}
        totals = {head: total for head, (total, _) in losses.items()}
        loss = Mean(sum(totals.values()) / len(totals), next(iter(losses.values()))[1])
        if batch.training:
            return {"loss": loss}
        sums = {head: objective.sums(task, one, *targets) for head, one in outputs.items()}
        return {"loss": loss, "task": HeadScores(task, sums, totals)}

    def baseline(self, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.inference.tuning import objective

        if self.task.kind == TEXT:
            return {}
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
        """A vector for each row. For positions and text, those of a full row, end to end."""
        outputs = model.answers(found := model.positions(batch), batch)
        length = found.most or self.config.data.length
        if self.task.kind == TEXT:
            return _flat(text.best_path(self.task, outputs, found.real)[..., None], length, IGNORED)
        return _flat(outputs, length) if outputs.ndim == 3 else outputs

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
        head = {EXPORTED_HEAD + name: one for name, one in _under(own, weights).items()}
        return {**self.inner.export_weights(_under(_BACKBONE, weights)), **head}

    def import_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        # A release does not name its head.
        own = f"{_HEADS}{'position' if self.task.by_position else self.config.finetune.head}."
        head = _under(EXPORTED_HEAD, weights)
        rest = {name: one for name, one in weights.items() if not name.startswith(EXPORTED_HEAD)}
        rest = dict(self.inner.import_weights(rest))
        head = head or _under(_RELEASED_HEAD, weights)
        return {_BACKBONE + n: one for n, one in rest.items()} | {
            own + n: one for n, one in head.items()
        }

    def export_config(self) -> Mapping[str, Any]:
        names = {"id2label": dict(enumerate(self.classes))} if self.classes else {}
        return {**self.inner.export_config(), **names}

    def _transcribe(
        self, model: TunedModel, found: Positions, batch: Batch
    ) -> dict[str, MetricState]:
        task, true = self.task, text.from_code_points(batch[TARGET])
        logits = model.answers(found, batch)
        total, letters = text.loss(task, logits, found.real, true)
        metrics: dict[str, MetricState] = {"loss": Mean(total, letters)}
        if not batch.training:
            heard = text.spelt(task, text.best_path(task, logits, found.real).cpu().numpy())
            sums = {model.head: text.error_sums(heard, true)}
            metrics["task"] = HeadScores(task, sums, {model.head: total})
        return metrics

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


def _flat(values: torch.Tensor, length: int, fill: int = 0) -> torch.Tensor:
    from torch.nn.functional import pad

    return pad(values.float(), (0, 0, 0, length - values.shape[1]), value=fill).flatten(1)
