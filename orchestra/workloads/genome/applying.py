"""What the genome commands share: opening the model, and checking their options."""

import math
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
        require_at_least(window=(window, 2), batch_size=(batch_size, 1))
        job = orchestra.ModelJob(path, settings, checkpoint=checkpoint, workload=workload)
        genome = as_genome(path, job.workload)
        cluster = genome.config.cluster
        wanted = cluster.device if device == "auto" else device
        require_device(wanted, is_here=cluster.address == "none")
        cluster.device = wanted
        window = genome.config.data.length if window is None else window
        usual = {name: max(1, bases // window) for name, bases in _BATCH_BASES.items()}
        return cls(job, genome.config.model, window, batch_size or usual)


def model_files(path: Where) -> list[InputFile | Where]:
    return [] if str(path).lower().startswith("hf://") else [path]


def as_genome(path: Where, workload: Workload) -> Genome:
    if not isinstance(workload, Genome):
        raise InputError(
            f"{path} holds no genome model that predicts bases. Give one that was pretrained on "
            "DNA, and not fine-tuned."
        )
    return workload


def require_at_least(**bounded: tuple[float | None, int]) -> None:
    for name, (value, least) in bounded.items():
        if value is not None and not least <= value < math.inf:
            raise ConfigError(
                f"A {name.replace('_', ' ')} of {value} is not allowed: it must be a number of "
                f"at least {least}."
            )


def require_device(name: str, is_here: bool) -> None:
    import torch

    if name not in DEVICES:
        raise ConfigError(f"There is no device '{name}'. Choose one of {', '.join(DEVICES)}.")
    if is_here and name == "cuda" and not torch.cuda.is_available():
        raise ConfigError("torch sees no GPU here. Choose the device auto or cpu.")
