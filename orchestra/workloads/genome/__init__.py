"""DNA language models on FASTA files: HyenaDNA, Caduceus and transformers."""

from orchestra.workloads.genome.generation import generate
from orchestra.workloads.genome.scoring import score
from orchestra.workloads.genome.settings import GenomeData, GenomeModel, GenomeObjective
from orchestra.workloads.genome.source import GenomeSource
from orchestra.workloads.genome.tracks import track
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
