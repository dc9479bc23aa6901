"""What `score` and `track` share: opening the model, and the size of its windows and batches."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import orchestra
from orchestra import ConfigError, InputError, InputFile, Workload
from orchestra.workloads.genome.settings import GenomeModel
from orchestra.workloads.genome.workload import Genome

Where = str | os.PathLike[str]
DEVICES = ("auto", "cpu", "cuda")
_BATCH_BASES = {"cpu": 1 << 12, "cuda": 1 << 18}


@dataclass(frozen=True)
class Applied:
    job: "orchestra.ModelJob"
    kind: GenomeModel
    window: int
    batch_size: int | Mapping[str, int]

    @classmethod
    def of(
        cls,
        path: Where,
        settings: Mapping[str, Any] | None,
        checkpoint: str | int,
        workload: Workload | type[Workload] | str | None,
        window: int | None,
        batch_size: int | None,
        device: str,
    ) -> Self:
        if batch_size is not None and batch_size < 1:
            raise ConfigError(
                f"A batch size of {batch_size} is not allowed: it must be at least 1."
            )
        if window is not None and window < 2:
            raise ConfigError(f"A window of {window} bases is not allowed: it must be at least 2.")
        if device not in DEVICES:
            raise ConfigError(f"There is no device '{device}'. Choose one of {', '.join(DEVICES)}.")
        job = orchestra.ModelJob(path, settings, checkpoint=checkpoint, workload=workload)
        if not isinstance(genome := job.workload, Genome):
            raise InputError(
                f"{path} holds no genome model that predicts bases. Give one that was pretrained "
                "on DNA, and not fine-tuned."
            )
        if device != "auto":
            genome.config.cluster.device = device
        _require_device(genome.config.cluster)
        window = genome.config.data.length if window is None else window
        usual = {name: max(1, bases // window) for name, bases in _BATCH_BASES.items()}
        return cls(job, genome.config.model, window, batch_size or usual)


def model_files(path: Where) -> list[InputFile | Where]:
    return [] if str(path).lower().startswith("hf://") else [path]


def _require_device(cluster: Any) -> None:
    import torch

    if (cluster.address, cluster.device) == ("none", "cuda") and not torch.cuda.is_available():
        raise ConfigError("torch sees no GPU here. Choose the device auto or cpu.")
