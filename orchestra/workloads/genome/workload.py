"""The genome workload: which model, objective and checks the settings ask for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestra import Batch, Check, ConfigError, Dataset, InputError, MetricState, Workload
from orchestra.workloads.genome import release
from orchestra.workloads.genome.settings import GenomeData, GenomeModel, GenomeObjective
from orchestra.workloads.genome.source import GenomeSource

if TYPE_CHECKING:
    import torch

GLANCE_FILES = 20
GLANCE_BYTES = 8 << 20
"""Input below this size is read whole before Ray starts; that takes a fraction of a second."""


class Genome(Workload):
    data_settings = GenomeData
    model_settings = GenomeModel
    objective_settings = GenomeObjective
    packages = ("pyfaidx",)

    @property
    def _masked(self) -> bool:
        return bool(self.config.model.architecture != "hyenadna")

    def source(self) -> GenomeSource:
        return GenomeSource(self.config.data)

    def check_input(self) -> None:
        from orchestra.workloads.genome.fasta import glance

        data, batch_size = self.config.data, self.config.train.batch_size
        if not self._masked:
            self._max_length(data.length)
        source = self.source()
        files = source.fasta_files()
        for file in [*files[:GLANCE_FILES], *(file for file in files if not file.size)]:
            glance(file)
        if sum(file.size for file in source.files()) >= GLANCE_BYTES:
            return
        if not (rows := source.training_rows()):
            raise InputError(f"Nothing of {data.path} is left to train on. Hold out less of it.")
        if rows < batch_size:
            raise InputError(
                f"{data.path} is shorter than one batch: it gives {rows:,} training rows of "
                f"{data.length:,} bases, and a batch is {batch_size:,}. "
                "Lower train.batch_size or data.length, or give more sequence."
            )

    def model(self, dataset: Dataset) -> torch.nn.Module:
        from orchestra.workloads.genome.caduceus import Caduceus
        from orchestra.workloads.genome.hyena import HyenaDNA

        if self._masked:
            return Caduceus(self.config.model)
        (length,) = dataset.shapes.get("tokens", (self.config.data.length,))
        return HyenaDNA(self.config.model, self._max_length(length))

    def _max_length(self, length: int) -> int:
        limit: int = self.config.model.max_length or length + 2
        if limit < length:
            raise ConfigError(
                f"data.length={length} exceeds model.max_length={limit}. "
                "Lower the first or raise the second."
            )
        return limit

    def step(self, model: Any, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.workloads.genome.objective import masked_bases, next_base

        return (masked_bases if self._masked else next_base)(model, batch, self.config.objective)

    def baseline(self, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.workloads.genome.objective import markov_baselines

        counts = self.dataset.totals["markov_counts"]
        return markov_baselines(batch, self.config.objective, counts, self._masked)

    def embed(self, model: Any, batch: Batch) -> torch.Tensor:
        from orchestra.workloads.genome.embedding import mean_state

        return mean_state(model, batch["tokens"], self.config.model.architecture)

    def simple_features(self, batch: Batch) -> torch.Tensor:
        from orchestra.workloads.genome.embedding import word_frequencies

        return word_frequencies(batch["tokens"])

    def embedding_source(self, columns: Sequence[str]) -> GenomeSource:
        from orchestra.workloads.genome.items import GenomeItems

        return GenomeItems(self.config.data)

    def parameter_groups(self, model: Any) -> list[dict[str, Any]]:
        exempt = set(model.undecayed())
        trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
        return [
            {"params": [one for name, one in trained.items() if name not in exempt]},
            {"params": [one for name, one in trained.items() if name in exempt], "weight_decay": 0},
        ]

    def export_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return release.released_weights(self.config, weights)

    def import_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return release.own_weights(self.config, weights)

    def export_config(self) -> Mapping[str, Any]:
        return release.released_config(self.config, self.dataset)

    def import_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        return release.own_settings(config)

    def operators(self) -> Sequence[str]:
        return ("conv", "scan") if self._masked else ("conv", "fft")

    def checks(self) -> Sequence[Check]:
        if not (self._masked and self.config.model.triton):
            return ()
        remedy = (
            "Training goes on with the slower portable scan. "
            "The kernel needs the triton package, a C compiler and a GPU that Triton supports."
        )
        run = partial(_check_scan, self.config.model)
        return [Check("triton scan", run, remedy, required=False)]


def _check_scan(model: GenomeModel, device: torch.device) -> str:
    from orchestra.workloads.genome.scan import check_kernel

    return check_kernel(device, 2 * model.width, model.state_size)
