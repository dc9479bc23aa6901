"""The audio workload: APC predicts a later frame, and wav2vec 2.0 the codes of masked ones."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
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
from orchestra.workloads.audio.settings import AudioData, AudioModel, AudioObjective
from orchestra.workloads.audio.source import AudioSource
from orchestra.workloads.audio.wav2vec2 import release
from orchestra.workloads.audio.waveform import frames_in

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)
_FIRST_TEMPERATURE, _COOLING_SHARE = 2.0, 0.7


class Audio(Workload):
    data_settings = AudioData
    model_settings = AudioModel
    objective_settings = AudioObjective
    packages = ("scipy", "soundfile", "soxr")

    def source(self) -> AudioSource:
        return AudioSource(self.config.data)

    def model(self, dataset: Dataset) -> torch.nn.Module:
        from orchestra.workloads.audio.model import APC
        from orchestra.workloads.audio.wav2vec2.model import Wav2Vec2

        if self._is_wav2vec2:
            return Wav2Vec2(self.config.model)
        return APC(dataset.shapes["features"][-1], self.config.model)

    def step(self, model: Any, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.workloads.audio.objective import predict_ahead
        from orchestra.workloads.audio.wav2vec2.objective import contrast, normalised

        if self._is_wav2vec2:
            samples, temperature = normalised(batch, self._by_row), self._temperature(batch.step)
            return contrast(model, samples, batch, self.config.objective, temperature)
        ahead = self.config.objective.frames_ahead
        return predict_ahead(model, batch, ahead, self.config.model.codes)

    def check_input(self) -> None:
        length, ahead = self.config.data.length, self.config.objective.frames_ahead
        needed, span = "waveform" if self._is_wav2vec2 else "mel", self.config.objective.mask_span
        if type(self).model is Audio.model and self.config.data.features != needed:
            raise ConfigError(
                f"model.architecture={self.config.model.architecture} reads data.features="
                f"{needed}. Set that, or start from the recipe apc or wav2vec2."
            )
        if self._is_wav2vec2 and frames_in(length) <= span:
            raise ConfigError(
                f"A row of data.length={length} samples has {frames_in(length)} frames, which one "
                f"mask of objective.mask_span={span} would hide. Raise the first."
            )
        if length <= ahead:
            raise ConfigError(
                f"A row of data.length={length} frames has nothing to predict "
                f"objective.frames_ahead={ahead} frames on. Raise the first or lower the second."
            )
        if type(self).source is Audio.source:
            self.source().glance()

    def operators(self) -> Sequence[str]:
        return ("conv", "attention") if self._is_wav2vec2 else ("gru",)

    def baseline(self, batch: Batch) -> Mapping[str, MetricState]:
        from orchestra.workloads.audio.objective import baselines
        from orchestra.workloads.audio.wav2vec2.objective import chance

        if self._is_wav2vec2:
            return {"chance": chance(batch, self.config.objective)}
        if "features" not in batch:
            return {}
        return baselines(batch, self.config.objective.frames_ahead)

    def import_weights(self, weights: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return release.own_weights(self.config, weights) if self._is_stock else weights

    def export_config(self) -> Mapping[str, Any]:
        return release.released_config(self.config) if self._is_stock else {}

    def import_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        return release.own_settings(config)

    def import_dataset(
        self, config: Mapping[str, Any], read: Callable[[str], bytes | None]
    ) -> Dataset | None:
        return release.own_dataset(config, read) if release.own_settings(config) else None

    def stock_form(self, head: Head | None) -> StockForm | None:
        return release.stock_form(self.config, head) if self._is_stock else None

    def encode(self, waveforms: Any, /, sample_rate: int | None = None) -> Encoded:
        """An array of samples, or several, which were recorded at `sample_rate`."""
        from orchestra.workloads.audio.in_memory import encode_waveforms
        from orchestra.workloads.audio.wav2vec2.objective import normalised

        if type(self).source is not Audio.source and not isinstance(self.source(), AudioSource):
            return super().encode(waveforms)
        rows = encode_waveforms(waveforms, sample_rate, self.config.data, self.dataset.metadata)
        batch, length = rows.batch, rows.batch["length"]
        if "waveform" in batch:
            rows.arguments = {"samples": normalised(batch, self._by_row), "length": length}
        else:
            rows.arguments["features"] = batch["features"][:, : int(length.max())]
        return rows

    def embed(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.embed_positions(model, batch).mean()

    def embed_positions(self, model: Any, batch: Batch) -> Positions:
        from orchestra.workloads.audio.embedding import frame_states, waveform_states

        if self._is_wav2vec2:
            return waveform_states(model, batch, self._by_row)
        return frame_states(model, batch)

    def simple_positions(self, batch: Batch) -> torch.Tensor:
        from orchestra.workloads.audio.embedding import mel_frames

        return (
            mel_frames(batch, self.dataset.metadata) if "waveform" in batch else batch["features"]
        )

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
        if use and use.get("collapsed"):
            logger.warning(
                f"The codebook has collapsed at step {step:,}: {use['negatives_left_out']:.0%} of "
                "the negatives equal their target, so the loss is low for nothing, and this step "
                "is never `best`. If it does not recover, lower optim.lr or raise train.batch_size."
            )
        # The codes then carry under a third of the bits that they could.
        elif use and use["perplexity"] < use["size"] ** (1 / 3):
            logger.warning(
                f"The codebook has collapsed at step {step:,}: {use['used']} of {use['size']} "
                f"codes are in use, with perplexity {use['perplexity']:.1f}. If it does not "
                "recover, lower optim.lr or set optim.warmup."
            )

    @property
    def _is_wav2vec2(self) -> bool:
        return bool(self.config.model.architecture == "wav2vec2")

    @property
    def _is_stock(self) -> bool:
        return self._is_wav2vec2 and type(self).model is Audio.model

    @property
    def _by_row(self) -> bool:
        return bool(self.config.data.normalize == "recording")

    def _temperature(self, step: int) -> float:
        train, last = self.config.train, self.config.model.temperature
        # Not by the run's length, or making it longer would change its earlier steps.
        steps = self.config.optim.decay_steps or train.steps or 1
        done = min(1.0, step / (self.config.objective.cooling_steps or _COOLING_SHARE * steps))
        return float(_FIRST_TEMPERATURE * (last / _FIRST_TEMPERATURE) ** done)
