"""The expression workload: a Performer predicts masked bins, or BERT masked ranks."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from orchestra import (
    Batch,
    ConfigError,
    Dataset,
    Encoded,
    Head,
    MetricState,
    Positions,
    StockForm,
    Workload,
)
from orchestra.workloads.expression import release, stock
from orchestra.workloads.expression.schedule import RISE_EPOCHS, warm_restarts
from orchestra.workloads.expression.settings import (
    ExpressionData,
    ExpressionModel,
    ExpressionObjective,
)
from orchestra.workloads.expression.source import ExpressionSource
from orchestra.workloads.expression.tokens import BINS, first_gene

if TYPE_CHECKING:
    import torch

    from orchestra.workloads.expression.objective import Objective

logger = logging.getLogger(__name__)


class Expression(Workload):
    data_settings = ExpressionData
    model_settings = ExpressionModel
    objective_settings = ExpressionObjective
    packages = ("h5py", "scipy")

    def source(self) -> ExpressionSource:
        return ExpressionSource(self.config.data)

    def model(self, dataset: Dataset) -> torch.nn.Module:
        import torch

        from orchestra.workloads.expression.bert import Bert
        from orchestra.workloads.expression.performer import Performer

        settings, genes = self.config.model, len(dataset.metadata["genes"])
        if not self._bins:
            self._check_heads()
            return Bert(settings, genes + first_gene(dataset.metadata), dataset.shapes["tokens"][0])
        vectors = dataset.metadata.get("gene_vectors")
        if vectors is not None and (width := vectors.shape[1]) != settings.width:
            raise ConfigError(
                f"data.gene_vectors has {width} numbers a gene, but model.width={settings.width}. "
                f"Set model.width={width}."
            )
        table = None if vectors is None else torch.tensor(vectors)
        return Performer(settings, genes, self.config.run.seed, table)

    def step(self, model: Any, batch: Batch) -> Mapping[str, MetricState]:
        if self._bins and batch.training and (every := self.config.model.redraw_every):
            model.redraw(batch.step // every)
        return self._objective.step(model, batch)

    def check_input(self) -> None:
        if not self._bins:
            self._check_heads()
        if type(self).source is Expression.source:
            self.source().glance()

    def operators(self) -> Sequence[str]:
        return () if self._bins else ("attention",)

    def baseline(self, batch: Batch) -> Mapping[str, MetricState]:
        if "frequencies" not in self.dataset.totals:
            return {}
        return {"gene_frequency": self._objective.baseline(batch)}

    def schedule(self, step: int) -> float | None:
        if not self.config.objective.warm_restarts:
            return None
        optim = self.config.optim
        floor = 0.1 if optim.min_lr is None else optim.min_lr / optim.lr
        return warm_restarts(self._epoch(step), floor)

    def import_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        own = release.own_weights(self.config, weights)
        table = own.get("positions.weight") if type(self).model is Expression.model else None
        if self.config.run.init_from and table is not None:
            # In longer rows, each new rank starts as the last one was.
            ranks = range(self.dataset.shapes["tokens"][0])
            own["positions.weight"] = table[[min(rank, len(table) - 1) for rank in ranks]]
        return own

    def export_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return release.released_weights(self.config, weights)

    def export_config(self) -> Mapping[str, Any]:
        from orchestra.workloads.expression.bert import Bert

        is_replaced = type(self).model is not Expression.model
        if is_replaced and not isinstance(self.model(self.dataset), Bert):
            return {}
        return release.released_config(self.config, self.dataset)

    def import_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        return release.own_settings(config)

    def import_dataset(
        self, config: Mapping[str, Any], read: Callable[[str], bytes | None]
    ) -> Dataset | None:
        return release.own_dataset(config, read) if release.own_settings(config) else None

    def stock_form(self, head: Head | None) -> StockForm | None:
        if head or not Expression.export_config(self) or "medians" not in self.dataset.metadata:
            return None
        return stock.stock_form(self.dataset.metadata, self.dataset.shapes["tokens"][0])

    def encode(self, cells: Any, /, **options: Any) -> Encoded:
        """An AnnData, with a row for each cell. `options` are `data.*` keys, such as `layer`."""
        from orchestra.workloads.expression.in_memory import encode_cells, with_options

        is_replaced = type(self).source is not Expression.source
        if is_replaced and not isinstance(self.source(), ExpressionSource):
            return super().encode(cells)
        rows = encode_cells(cells, with_options(self.config.data, options), self.dataset.metadata)
        tokens = rows.batch["tokens"].long()
        most = int(rows.batch["length"].max()) if "length" in rows.batch else None
        rows.arguments = {"tokens": tokens[:, :most]}
        return rows

    def embed(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.embed_positions(model, batch).mean()

    def embed_positions(self, model: Any, batch: Batch) -> Positions:
        from orchestra.workloads.expression.embedding import gene_states

        return gene_states(model, batch, len(self.dataset.metadata["genes"]), self._first)

    def simple_features(self, batch: Batch) -> torch.Tensor:
        from orchestra.workloads.expression.embedding import gene_levels

        return gene_levels(batch, self._frequencies, self._first)

    def embedding_source(self, columns: Sequence[str]) -> ExpressionSource | None:
        from orchestra.workloads.expression.items import ExpressionItems

        if not isinstance(self.source(), ExpressionSource):
            return None
        return ExpressionItems(self.config.data, self.dataset.metadata, columns)

    def embedding_writers(self) -> Mapping[str, Callable[..., None]]:
        from orchestra.workloads.expression.annotated import write_h5ad

        is_own = isinstance(source := self.source(), ExpressionSource)
        return {".h5ad": partial(write_h5ad, source.files() if is_own else [])}

    def after_evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        ended_early = step == self.config.train.steps and self._epoch(step) < RISE_EPOCHS
        if self.config.objective.warm_restarts and ended_early:
            logger.warning(
                f"The learning rate never reached optim.lr: scBERT's schedule takes {RISE_EPOCHS} "
                "epochs to rise. For a run this short, set objective.warm_restarts=false."
            )

    @property
    def _bins(self) -> bool:
        return bool(self.config.data.encoding == "bins")

    @property
    def _first(self) -> int:
        return first_gene(self.dataset.metadata)

    @cached_property
    def _objective(self) -> Objective:
        from orchestra.workloads.expression.objective import MaskedBins, MaskedRanks

        kind = MaskedBins if self._bins else MaskedRanks
        return kind(self.config.objective.mask_fraction, self._frequencies, self._first)

    @property
    def _frequencies(self) -> Any:
        """A subclass's own source may not count them."""
        import numpy as np

        genes = len(self.dataset.metadata["genes"])
        even = np.ones((genes, BINS) if self._bins else genes + self._first, np.int64)
        return self.dataset.totals.get("frequencies", even)

    def _epoch(self, step: int) -> int:
        return (step - 1) // max(1, self.dataset.rows["train"] // self.config.train.batch_size)

    def _check_heads(self) -> None:
        width, heads = self.config.model.width, self.config.model.heads
        if width % heads:
            raise ConfigError(
                f"BERT shares model.width={width} among model.heads={heads}. "
                "Make the first a multiple of the second."
            )
