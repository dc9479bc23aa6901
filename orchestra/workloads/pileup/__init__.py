"""PEPPER's variant model, on its own training images of read pileups."""

from orchestra.workloads.pileup.settings import PileupData, PileupModel, PileupObjective
from orchestra.workloads.pileup.source import PileupSource
from orchestra.workloads.pileup.workload import Pileup

__all__ = ["Pileup", "PileupData", "PileupModel", "PileupObjective", "PileupSource"]
