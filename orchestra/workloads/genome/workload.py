"""The genome workload: a causal model predicts the next base, and the others masked ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestra import (
    Batch,
    Check,
    ConfigError,
    Dataset,
    Encoded,
    Head,
    MetricState,
    Positions,
    Source,
    StockForm,
    Workload,
)
from orchestra.workloads.genome import release, release_config, stock
from orchestra.workloads.genome.settings import (
    TRANSFORMERS,
    GenomeData,
    GenomeModel,
    GenomeObjective,
)
from orchestra.workloads.genome.source import GenomeSource

if TYPE_CHECKING:
    import torch


class Genome(Workload):
    data_settings = GenomeData
    model_settings = GenomeModel
    objective_settings = GenomeObjective
    packages = ("pyfaidx",)

    def source(self) -> GenomeSource:
        return GenomeSource(self.config.data)

    def model(self, dataset: Dataset) -> torch.nn.Module:
        from orchestra.workloads.genome.caduceus import Caduceus
        from orchestra.workloads.genome.hyena import HyenaDNA
        from orchestra.workloads.genome.transformer import Transformer

        if self._architecture in TRANSFORMERS:
            return Transformer(self.config.model)
        if self._masked:
            return Caduceus(self.config.model)
        return HyenaDNA(self.config.model, release_config.filter_reach(self.config, dataset))

    def step(self, model: Any, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.workloads.genome.objective import masked_bases, next_base

        if self._masked:
            return masked_bases(model, batch, self.config.objective, self.config.model)
        return next_base(model, batch, self.config.objective)

    def check_input(self) -> None:
        length, reach = self.config.data.length, self.config.model.max_length
        is_new = not (self.config.run.init_from or hasattr(self, "dataset"))
        if is_new and self._architecture == "hyenadna" and reach and reach < length:
            raise ConfigError(
                f"data.length={length} exceeds model.max_length={reach}. "
                "Lower the first, or set the second to null."
            )
        if type(self).source is Genome.source:
            self.source().glance(self.config.train.batch_size)

    def operators(self) -> Sequence[str]:
        if self._architecture in TRANSFORMERS:
            return ("attention",)
        return ("conv", "scan") if self._masked else ("conv", "fft")

    def checks(self) -> Sequence[Check]:
        if not (self.config.model.is_caduceus and self.config.model.triton):
            return ()
        remedy = (
            "Training goes on with the slower portable scan. "
            "The kernel needs the triton package, a C compiler, Python's headers (python3-dev) "
            "and a GPU that Triton supports."
        )
        run = partial(_check_scan, self.config.model)
        return [Check("triton scan", run, remedy, required=False)]

    def baseline(self, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.workloads.genome.objective import markov_baselines

        if (counts := self.dataset.totals.get("markov_counts")) is None:
            return {}
        return markov_baselines(batch, self.config.objective, counts, self._masked)

    def parameter_groups(self, model: Any) -> list[dict[str, Any]]:
        if not hasattr(model, "undecayed"):
            return super().parameter_groups(model)
        exempt = set(model.undecayed())
        trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
        return [
            {"params": [one for name, one in trained.items() if name not in exempt]},
            {"params": [one for name, one in trained.items() if name in exempt], "weight_decay": 0},
        ]

    def import_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        from orchestra.workloads.genome.hyena import with_reach

        own = release.own_weights(self.config, weights)
        if not self.config.run.init_from:
            return own
        return with_reach(own, release_config.filter_reach(self.config, self.dataset))

    def export_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return release.released_weights(self.config, weights)

    def export_config(self) -> Mapping[str, Any]:
        return release_config.released_config(self.config, self.dataset) if self._is_ours else {}

    def stock_form(self, head: Head | None) -> StockForm | None:
        return stock.stock_form(self.config.model, head) if self._is_ours else None

    def import_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        return release_config.own_settings(config)

    def encode(self, sequences: Any, /, *, length: int | None = None) -> Encoded:
        """A text of bases, or several. One longer than `length` (`data.length`) has more rows."""
        from orchestra.workloads.genome.in_memory import encode_sequences

        if type(self).source is not Genome.source and not isinstance(self.source(), GenomeSource):
            return super().encode(sequences)
        if length is not None and length < 1:
            raise ConfigError(f"length={length} leaves a row no base. Raise it, or leave it out.")
        return encode_sequences(sequences, length or self.config.data.length, self.config.model)

    def embed(self, model: Any, batch: Batch) -> torch.Tensor:
        from orchestra.workloads.genome.embedding import mean_state

        return mean_state(model, batch["tokens"], self.config.model)

    def simple_features(self, batch: Batch) -> torch.Tensor:
        from orchestra.workloads.genome.embedding import word_frequencies

        return word_frequencies(batch["tokens"])

    def embed_positions(self, model: Any, batch: Batch) -> Positions:
        from orchestra.workloads.genome.embedding import base_states

        return base_states(model, batch["tokens"], self.config.model)

    def simple_positions(self, batch: Batch) -> torch.Tensor:
        from orchestra.workloads.genome.embedding import one_hot

        return one_hot(batch["tokens"])

    def embedding_source(self, columns: Sequence[str]) -> Source | None:
        from orchestra.workloads.genome.items import GenomeItems
        from orchestra.workloads.genome.sequence_tables import SequenceTables, table_files

        data = self.config.data
        if not isinstance(self.source(), GenomeSource):
            return None
        if not data.intervals and (tables := table_files(data.path)):
            return SequenceTables(data, tables, columns)
        return GenomeItems(data, columns)

    @property
    def _is_ours(self) -> bool:
        """Whether the model is one of these, even in a subclass."""
        is_replaced = type(self).model is not Genome.model
        return not is_replaced or type(self.model(self.dataset)).__module__.startswith(__package__)

    @property
    def _masked(self) -> bool:
        return not self.config.model.is_causal

    @property
    def _architecture(self) -> str:
        return str(self.config.model.architecture)


def _check_scan(model: GenomeModel, device: torch.device) -> str:
    from orchestra.workloads.genome.scan import check_kernel

    return check_kernel(device, 2 * model.width, model.state_size)
