"""A model of your own on the built-in genome reader: a convolution that predicts the next base.

python examples/genome_model.py [data.path=hg38.fa] [KEY=VALUE ...]
"""

import sys

from torch import nn

import orchestra
from orchestra.workloads.genome import GenomeData, GenomeSource


class CausalConvolution(nn.Module):
    def __init__(self, tokens, width=32, taps=8):
        super().__init__()
        self.embedding = nn.Embedding(tokens, width)
        self.mix = nn.Sequential(
            nn.ZeroPad1d((taps - 1, 0)), nn.Conv1d(width, width, taps), nn.GELU()
        )
        self.head = nn.Linear(width, tokens)

    def forward(self, tokens):
        return self.head(self.mix(self.embedding(tokens).mT).mT)


class NextBase(orchestra.Workload):
    data_settings = GenomeData

    def source(self):
        return GenomeSource(self.config.data)

    def model(self, dataset):
        return CausalConvolution(len(dataset.metadata["vocabulary"]))

    def step(self, model, batch):
        tokens, vocabulary = batch["tokens"].long(), self.dataset.metadata["vocabulary"]
        logits, targets = model(tokens[:, :-1]), tokens[:, 1:]
        is_base = (targets >= vocabulary.index("A")) & (targets <= vocabulary.index("T"))
        losses = nn.functional.cross_entropy(logits.mT, targets, reduction="none")
        right = logits.argmax(-1) == targets
        return {
            "loss": orchestra.Mean((losses * is_base).sum(), is_base.sum()),
            "accuracy": orchestra.Mean((right & is_base).sum(), is_base.sum()),
        }


if __name__ == "__main__":
    settings = {
        "data.path": "sample:genome/NC_008253.fna.gz",
        "data.length": 128,
        "train.steps": 500,
        "optim.lr": 1e-2,
        **dict(word.split("=", 1) for word in sys.argv[1:]),
    }
    run = orchestra.pretrain(NextBase(), settings)
    print(run.path, run.summary["valid"])
