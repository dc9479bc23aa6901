"""The pileup workload: PEPPER predicts the genotype of a candidate variant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from orchestra import Batch, Dataset, MetricState, Workload
from orchestra.workloads.pileup.settings import PileupData, PileupModel, PileupObjective
from orchestra.workloads.pileup.source import PileupSource

if TYPE_CHECKING:
    import torch

    from orchestra.workloads.pileup.model import Pepper


class Pileup(Workload):
    data_settings = PileupData
    model_settings = PileupModel
    objective_settings = PileupObjective
    packages = ("h5py",)

    def source(self) -> PileupSource:
        return PileupSource(self.config.data)

    def model(self, dataset: Dataset) -> Pepper:
        from orchestra.workloads.pileup.model import Pepper

        positions, features = dataset.shapes["images"]
        return Pepper(positions, features, self.config.model)

    def step(self, model: Pepper, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.workloads.pileup.objective import genotype_loss

        counts = self.dataset.totals.get("training_genotypes")
        return genotype_loss(model, batch, self.config.objective.class_weights, counts)

    def check_input(self) -> None:
        if type(self).source is Pileup.source:
            self.source().glance()

    def operators(self) -> Sequence[str]:
        return ("lstm",)

    def baseline(self, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.workloads.pileup.objective import frequency_loss

        counts = self.dataset.totals.get("training_genotypes")
        return {} if counts is None else {"class_frequency": frequency_loss(batch, counts)}

    def parameter_groups(self, model: Any) -> list[dict[str, Any]]:
        # PEPPER decays the biases too.
        return [{"params": list(model.parameters())}]

    def embed(self, model: Pepper, batch: Batch) -> torch.Tensor:
        return model.encode(batch["images"])

    def simple_features(self, batch: Batch) -> torch.Tensor:
        return batch["images"].flatten(1).float()

    def embedding_source(self, columns: Sequence[str]) -> PileupSource | None:
        from orchestra.workloads.pileup.items import PileupItems

        return PileupItems(self.config.data) if isinstance(self.source(), PileupSource) else None
