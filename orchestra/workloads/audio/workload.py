"""The audio workload: APC, or with `model.codes` VQ-APC, predicts a later frame."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from orchestra import Batch, ConfigError, Dataset, MetricState, Positions, Workload
from orchestra.workloads.audio.settings import AudioData, AudioModel, AudioObjective
from orchestra.workloads.audio.source import AudioSource

if TYPE_CHECKING:
    import torch

    from orchestra.workloads.audio.model import APC

logger = logging.getLogger(__name__)


class Audio(Workload):
    data_settings = AudioData
    model_settings = AudioModel
    objective_settings = AudioObjective
    packages = ("scipy", "soundfile", "soxr")

    def source(self) -> AudioSource:
        return AudioSource(self.config.data)

    def model(self, dataset: Dataset) -> APC:
        from orchestra.workloads.audio.model import APC

        return APC(dataset.shapes["features"][-1], self.config.model)

    def step(self, model: APC, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.workloads.audio.objective import predict_ahead

        ahead = self.config.objective.frames_ahead
        return predict_ahead(model, batch, ahead, self.config.model.codes)

    def check_input(self) -> None:
        length, ahead = self.config.data.length, self.config.objective.frames_ahead
        if length <= ahead:
            raise ConfigError(
                f"A row of data.length={length} frames has nothing to predict "
                f"objective.frames_ahead={ahead} frames on. Raise the first or lower the second."
            )
        if type(self).source is Audio.source:
            self.source().glance()

    def operators(self) -> Sequence[str]:
        return ("gru",)

    def baseline(self, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.workloads.audio.objective import baselines

        return baselines(batch, self.config.objective.frames_ahead)

    def embed(self, model: APC, batch: Batch) -> torch.Tensor:
        return self.embed_positions(model, batch).mean()

    def embed_positions(self, model: APC, batch: Batch) -> Positions:
        from orchestra.workloads.audio.embedding import frame_states

        return frame_states(model, batch)

    def simple_positions(self, batch: Batch) -> torch.Tensor:
        return batch["features"]

    def simple_features(self, batch: Batch) -> torch.Tensor:
        if "moments" in batch:
            return batch["moments"]
        return batch["features"].sum(1) / batch["length"][:, None]

    def embedding_source(self, columns: Sequence[str]) -> AudioSource | None:
        from orchestra.workloads.audio.items import AudioItems

        if not isinstance(self.source(), AudioSource):
            return None
        return AudioItems(self.config.data, "speaker" in columns)

    def after_evaluation(self, step: int, metrics: Mapping[str, Any]) -> None:
        use = metrics.get("codebook")
        # The codes then carry under a third of the bits that they could.
        if use and use["perplexity"] < use["size"] ** (1 / 3):
            logger.warning(
                f"The codebook has collapsed at step {step:,}: {use['used']} of {use['size']} "
                f"codes are in use, with perplexity {use['perplexity']:.1f}. If it does not "
                "recover, lower optim.lr or set optim.warmup."
            )
