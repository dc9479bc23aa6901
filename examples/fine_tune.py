"""Tune a pretrained genome model with a loss of your own. For labels, use `orchestra finetune`.

orchestra pretrain demo run.name=bases
python examples/fine_tune.py run.init_from=$HOME/orchestra-runs/bases [KEY=VALUE ...]

The two halves of a row are drawn together, and apart from the other rows' halves, so that
`orchestra embed` then gives neighbouring stretches of a genome similar vectors.
"""

import math
import sys

import torch
from torch.nn import functional

import orchestra
from orchestra.workloads.genome import Genome


class Neighbours(Genome):  # The earlier run's model.* settings and weights come with run.init_from.
    def step(self, model, batch):
        halves = (self.embed(model, {"tokens": half}) for half in batch["tokens"].chunk(2, dim=1))
        left, right = (functional.normalize(vectors, dim=1) for vectors in halves)
        own = torch.arange(len(left), device=left.device)
        loss = functional.cross_entropy(20 * left @ right.T, own, reduction="sum")
        return {"loss": orchestra.Mean(loss, len(left))}

    def baseline(self, batch):
        rows = len(batch.ids)
        return {"chance": orchestra.Mean(rows * math.log(rows), rows)}


if __name__ == "__main__":
    settings = {
        "data.path": "sample:genome/NC_008253.fna.gz",
        "data.length": 257,
        "train.steps": 200,
        **dict(word.split("=", 1) for word in sys.argv[1:]),
    }
    run = orchestra.pretrain(Neighbours(), settings)
    print(run.path, run.summary["valid"])
