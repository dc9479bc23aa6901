"""DNA language models on FASTA files: HyenaDNA, Caduceus and transformers."""

from importlib import import_module
from typing import TYPE_CHECKING

from orchestra.workloads.genome.settings import GenomeData, GenomeModel, GenomeObjective
from orchestra.workloads.genome.source import GenomeSource
from orchestra.workloads.genome.workload import Genome

__all__ = [
    "Genome",
    "GenomeData",
    "GenomeModel",
    "GenomeObjective",
    "GenomeSource",
    "generate",
    "score",
    "track",
]
_HOMES = {"generate": "generation", "score": "scoring", "track": "tracks"}

if TYPE_CHECKING:
    from orchestra.workloads.genome.generation import generate
    from orchestra.workloads.genome.scoring import score
    from orchestra.workloads.genome.tracks import track
else:

    def __getattr__(name):
        """These import numpy and more, without which settings are checked at once."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
