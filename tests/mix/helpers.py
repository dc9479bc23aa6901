"""Small genomes, and a workload that reads numbers from `data.path`."""

import time
from pathlib import Path

import numpy as np

import orchestra
from orchestra.workloads.genome import Genome
from tests.workloads import Toy

TINY = {
    "cluster.address": "none",
    "cluster.workers": 1,
    "data.length": 33,
    "data.valid_fraction": 0.1,
    "model.width": 8,
    "model.layers": 1,
    "model.filter_width": 8,
    "train.batch_size": 10,
    "optim.warmup": 2,
    "optim.schedule": "constant",
    "log.every": 1,
}


def bases(random, count, gc=0.5):
    chances = [(1 - gc) / 2, gc / 2, gc / 2, (1 - gc) / 2]
    return "".join(random.choice(list("ACGT"), count, p=chances))


def write_fasta(path, contigs):
    path.write_text("".join(f">{name}\n{letters}\n" for name, letters in contigs.items()))
    return str(path)


def mix_of(paths, **weights):
    return {name: {"path": paths[name], "weight": weight} for name, weight in weights.items()}


def write_numbers(path, numbers):
    np.save(path, np.array(numbers))
    return str(path)


class NumberSource(orchestra.Source):
    """A row follows from its number, so equal numbers are copies. Every tenth is held out."""

    def __init__(self, data):
        self.data = data

    def files(self):
        return orchestra.find_files(self.data.path)

    def identity(self):
        return self.data.valid_fraction

    def pieces(self):
        return self.files()

    def piece_identity(self, piece):
        return piece

    def read(self, piece, metadata):
        numbers = np.load(piece.local())
        with open(f"{piece.uri}.reads".replace("/input/", "/"), "a") as reads:
            reads.write("x")
        x = np.sin(np.outer(numbers, np.arange(1, 9))).astype("float32")
        held = (np.arange(len(numbers)) % 10 == 0) & bool(self.data.valid_fraction)
        yield orchestra.Rows({"x": x, "number": numbers}, held)


class Numbers(Toy):
    data_settings = orchestra.DataSettings

    def source(self):
        return NumberSource(self.config.data)


class PacedGenome(Genome):
    """Slow while the file `slow` is in storage, so that a run cannot end before its faults."""

    def step(self, model, batch):
        time.sleep(0.1 * Path(self.config.run.storage, "slow").exists())
        return super().step(model, batch)
