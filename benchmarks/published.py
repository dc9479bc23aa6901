"""Each published recipe's workload, with made-up rows and no files."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from benchmarks.plain import audio, expression, genome, pileup
from orchestra import Batch, Dataset
from orchestra.runs.settings import configure
from orchestra.supervision.choices import choose
from orchestra.training.messages import Plan
from orchestra.workloads.genome.tokens import A, T

SCBERT_GENES, GENEFORMER_GENES = 16_906, 25_424


@dataclass(frozen=True)
class Case:
    recipe: str
    title: str
    plain: type
    steps: int
    """The published run's length, which `auto` goes by."""
    rows: int
    """How many are timed."""
    plain_rows: int
    """How many of them the plain form takes at once: the fastest of those tried."""
    cuts: dict = field(default_factory=dict)
    """Settings that depart from the recipe, to keep the benchmark short."""
    length: int | None = None
    """Where rows are cut short."""

    filled: float | None = None
    """Where rows differ in length, the share that is not padding."""
    rounds: int = 5
    shows_limit: bool = False
    shows_allocator: bool = False
    """Where the plain form's tensors are large enough for it to matter."""

    def plan(self, hardware):
        """What the whole published run would be given."""
        workload = replace(self, cuts={}, length=None).workload()
        choices = choose(workload, self.steps, hardware)
        del choices["basis"]
        return Plan(workload, None, None, self.steps, self.steps, **choices)

    def workload(self):
        workload = configure(self.recipe, {"data.path": "unread", **self.cuts})
        row = self.columns(workload, 1)
        bins = self.recipe == "scbert"
        genes = row["tokens"].shape[1] - 1 if bins else GENEFORMER_GENES
        frequencies = np.ones((genes, 6) if bins else genes + 2)
        workload.dataset = Dataset(
            shapes={name: tuple(column.shape[1:]) for name, column in row.items()},
            metadata={"genes": range(genes)},
            totals={"frequencies": frequencies, "training_genotypes": np.ones(3)},
        )
        return workload

    def columns(self, workload, rows):
        generator = torch.Generator().manual_seed(0)

        def integers(low, high, *shape):
            return torch.randint(low, high, (rows, *shape), generator=generator)

        length = self.length or workload.config.data.length
        full = torch.full((rows,), length or 0)
        match self.recipe:
            case "hyenadna" | "caduceus":
                return {"tokens": integers(A, T + 1, length).byte()}
            case "apc" | "vq-apc":
                features = torch.randn(rows, length, 80, generator=generator)
                spread = torch.linspace(1, 0, rows) ** (1 / (self.filled or 1) - 1)
                return {"features": features, "length": (full * spread).long().clamp(min=10)}
            case "scbert":
                return {"tokens": integers(-40, 6, length or SCBERT_GENES + 1).clamp(min=0).byte()}
            case "geneformer":
                return {"tokens": integers(2, GENEFORMER_GENES + 2, length), "length": full}
        return {"images": integers(-30, 31, 21, 26).char(), "type_label": integers(0, 3)}


def backpropagate(forward, model, columns, at_once, device="cpu"):
    """Leave the gradient of all the rows' loss in the model, and return that loss."""
    model.zero_grad()
    ids, total = torch.arange(len(next(iter(columns.values())))), 0
    for rows in ids.split(at_once):
        part = {name: column[rows].to(device) for name, column in columns.items()}
        loss = forward(model, Batch(part, rows.to(device), step=1))["loss"].arrays["total"]
        loss.backward()
        total += loss.detach()
    return total


def answers(forward, model, columns, at_once, device="cpu"):
    """The loss and each gradient, on the CPU, with dropout off."""
    dropouts = [one for one in model.modules() if isinstance(one, torch.nn.Dropout) and one.p]
    for dropout in dropouts:
        dropout.eval()
    loss = backpropagate(forward, model, columns, at_once, device)
    model.train()
    gradients = [one.grad.flatten() for one in model.parameters() if one.grad is not None]
    return loss.cpu(), torch.cat(gradients).cpu()


def largest_error(found, expected):
    """As a share of each result's size. NaN if any is."""
    pairs = zip(found, expected, strict=True)
    return float(torch.stack([(ours - right).norm() / right.norm() for ours, right in pairs]).max())


def require_agreement(what, found, expected, tolerance):
    if not (error := largest_error(found, expected)) <= tolerance:
        raise AssertionError(f"{what}: a result is off by {error:.1e} of its size")


# HyenaDNA's one dropout is off, so that the compiled code that is timed is also what is checked.
_HYENADNA = Case("hyenadna", "HyenaDNA", genome.HyenaDNA, 13_300, 8, 2, {"model.dropout": 0})
_APC = Case("apc", "APC", audio.APC, 880_000, 32, 32, length=60, rounds=3, shows_limit=True)
_SPEECH = replace(_APC, rows=16, length=300, filled=0.44, shows_limit=False)
_LARGE = {"rounds": 3, "shows_allocator": True}
_CADUCEUS = Case("caduceus", "Caduceus-PS", genome.Caduceus, 10_000, 4, 4, length=256, rounds=15)
_SCBERT = Case("scbert", "scBERT", expression.Performer, 18_500, 1, 1, length=2048, **_LARGE)
_KEEPING = {"model.activation_checkpointing": False}
CASES = [
    replace(_HYENADNA, shows_limit=True),
    replace(_CADUCEUS, cuts={"model.layers": 1}),
    _APC,
    replace(_APC, recipe="vq-apc", title="VQ-APC"),
    replace(_SPEECH, title="APC on rows 44% full"),
    _SCBERT,
    replace(_SCBERT, title="scBERT without recomputing", cuts=_KEEPING, shows_allocator=False),
    Case("geneformer", "Geneformer", expression.Bert, 570_000, 1, 1, **_LARGE),
    Case("pepper", "PEPPER", pileup.Pepper, 10_000_000, 128, 128, shows_limit=True),
]
