"""Fine-tune a classifier of cell types from a pretrained run.

orchestra pretrain demo-expression run.name=cells
python examples/fine_tune.py run.init_from=$HOME/orchestra-runs/cells [KEY=VALUE ...]

For cells of your own, add data.path=cells.h5ad and data.obs=THE_COLUMN_OF_TYPES.
"""

import sys
import zlib
from collections import Counter

import numpy as np
import torch
from torch import nn

import orchestra
from orchestra.workloads.expression import Expression, ExpressionSource


def code(name):
    """A number for a type's name, since all the types are not known until every cell is read."""
    return zlib.crc32(name.encode())


def types_in(dataset):
    return sorted(key.removeprefix("type ") for key in dataset.totals if key.startswith("type "))


class LabelledCells(ExpressionSource):
    """The earlier run's genes and medians come in `metadata`, so tokens keep their meaning."""

    def read(self, piece, metadata):
        for item in super().read(piece, metadata):
            if not isinstance(item, orchestra.Rows):
                yield item
                continue
            names = np.asarray(item.origin[f"obs.{self.settings.obs[0]}"], str)
            typed = names != ""
            columns = {**item.columns, "label": list(map(code, names))}
            columns = {name: np.asarray(values)[typed] for name, values in columns.items()}
            yield orchestra.Rows(columns, np.broadcast_to(item.split, len(names))[typed])
            yield orchestra.Skipped("cells with no type", (~typed).sum())
            yield orchestra.Totals({f"type {name}": n for name, n in Counter(names[typed]).items()})

    def review(self, dataset):
        super().review(dataset)
        if len(types := types_in(dataset)) < 2:
            raise orchestra.InputError(
                f"The column {self.settings.obs[0]} has the values {types}. "
                "Set data.obs to one with two types or more."
            )


class Classifier(nn.Module):
    def __init__(self, backbone, width, types):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(width, len(types))
        self.register_buffer("codes", torch.tensor(list(map(code, types))))

    def forward(self, tokens):
        real = (tokens != 0)[..., None]
        return self.head((self.backbone.encode(tokens) * real).sum(1) / real.sum(1))


class CellTypes(Expression):
    def source(self):
        return LabelledCells(self.config.data)

    def model(self, dataset):  # The earlier run's model.* settings are in self.config.
        return Classifier(super().model(dataset), self.config.model.width, types_in(dataset))

    def import_weights(self, weights):
        return {f"backbone.{name}": weight for name, weight in weights.items()}

    def parameter_groups(self, model):
        return [
            {"params": model.head.parameters()},
            {"params": model.backbone.parameters(), "lr": self.config.optim.lr / 3},
        ]

    def step(self, model, batch):
        logits = model(batch["tokens"].long())
        known, labels = (batch["label"][:, None] == model.codes).max(1)
        if not known.all():
            raise orchestra.InputError("A cell has a type that the classifier was not trained on.")
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
        return {
            "loss": orchestra.Mean(loss, len(labels)),
            "types": orchestra.Confusion(logits.argmax(-1), labels, types_in(self.dataset)),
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
