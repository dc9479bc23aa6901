"""Fine-tune a classifier of cell types from a pretrained run.

orchestra pretrain demo-expression run.name=cells
python examples/fine_tune.py run.init_from=$HOME/orchestra-runs/cells [KEY=VALUE ...]
"""

import sys
from dataclasses import replace

from torch import nn

import orchestra
from orchestra.workloads.expression import Expression, ExpressionSource

TYPES = ["CD14+ Monocyte", "CD19+ B", "CD56+ NK", "Dendritic", "other"]


class LabelledCells(ExpressionSource):
    """The earlier run's genes and medians come in `metadata`, so tokens keep their meaning."""

    def read(self, piece, metadata):
        for item in super().read(piece, metadata):
            if isinstance(item, orchestra.Rows):
                names = item.origin["obs.cell_type"]
                labels = [TYPES.index(name if name in TYPES else "other") for name in names]
                item = replace(item, columns={**item.columns, "label": labels})
            yield item


class Classifier(nn.Module):
    def __init__(self, backbone, width):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(width, len(TYPES))

    def forward(self, tokens):
        real = (tokens != 0)[..., None]
        return self.head((self.backbone.encode(tokens) * real).sum(1) / real.sum(1))


class CellTypes(Expression):
    def source(self):
        return LabelledCells(self.config.data)

    def model(self, dataset):  # The earlier run's model.* settings are in self.config.
        return Classifier(super().model(dataset), self.config.model.width)

    def import_weights(self, weights):
        return {f"backbone.{name}": weight for name, weight in weights.items()}

    def parameter_groups(self, model):
        return [
            {"params": model.head.parameters()},
            {"params": model.backbone.parameters(), "lr": self.config.optim.lr / 3},
        ]

    def step(self, model, batch):
        logits, labels = model(batch["tokens"].long()), batch["label"]
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
        return {
            "loss": orchestra.Mean(loss, len(labels)),
            "types": orchestra.Confusion(logits.argmax(-1), labels, TYPES),
        }

    def baseline(self, batch):
        return {}


if __name__ == "__main__":
    settings = {
        "data": {
            "path": "sample:expression/pbmc68k_counts.h5ad",
            "length": 128,
            "min_genes": 100,
            "valid_fraction": 0.2,
            "obs": ["cell_type"],
        },
        "run.init_partial": True,  # The head is new.
        "train.steps": 150,
        "optim.lr": 1e-2,
        **dict(word.split("=", 1) for word in sys.argv[1:]),
    }
    run = orchestra.pretrain(CellTypes(), settings)
    print(run.path, run.summary["valid"])
