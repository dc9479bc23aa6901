from functools import cache

import pytest

import orchestra
from tests.genome.helpers import dna, write

TINY = {"model.width": 8, "model.filter_width": 8, "model.state_size": 4, "data.length": 32}


@pytest.fixture(scope="session")
def train_genome(tmp_path_factory):
    """Three large steps of a tiny model, so that no weight keeps its first value."""
    root = tmp_path_factory.mktemp("private-place")
    fasta = write(root / "genome.fa", {"chr1": dna(4000)})

    def train(settings):
        base = {"cluster.address": "none", "run.storage": root, "data.path": fasta}
        steps = {"train.steps": 3, "train.batch_size": 4, "optim.lr": 0.05, "eval.every": 2}
        return orchestra.pretrain("demo", {**base, "cluster.workers": 1, **steps, **settings}).path

    return train


@pytest.fixture(scope="session")
def genome_run(train_genome):
    @cache
    def run(architecture="hyenadna", fused=True):
        kind = {"model.architecture": architecture, "model.fused_add_norm": fused}
        return train_genome({**TINY, **kind})

    return run
