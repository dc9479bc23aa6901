"""Small labelled inputs, and reading what `predict` writes."""

import numpy as np
import pandas as pd

import orchestra
from tests.results.small_runs import HERE

QUICK = HERE | {"train.steps": 4, "eval.every": 2}
LEARNS = {"train.steps": 120, "eval.every": 40, "optim.lr": 0.02}


def sequences(count, length=24, seed=0):
    letters = np.random.default_rng(seed).choice(list("ACGT"), (count, length))
    return list(map("".join, letters))


def labelled(count=200, length=24, seed=0):
    """The label is the sixth base; `gc` and `marks` are labels of other kinds."""
    table = pd.DataFrame({"sequence": sequences(count, length, seed)})
    table.insert(0, "name", [f"s{seed}-{number}" for number in range(count)])
    table["label"] = table.sequence.str[5].map({"A": "a", "C": "c/x", "G": "=g", "T": "a"})
    table["gc"] = 1000 + table.sequence.str.count("[GC]") / 2
    table["marks"] = [";".join(sorted(set(one[3:5]) - {"T"})) for one in table.sequence]
    return table


def saved(table, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, **{"index": False, **options})
    return path


def predictions(model, path, out, settings=None, **options):
    orchestra.predict(model, path, out, HERE | (settings or {}), **options)
    return pd.read_parquet(out)


def probabilities(table):
    return table.filter(like="probability.").to_numpy()


def held_out(run):
    """The items of the test."""
    return pd.read_csv(
        f"{run.path}/test-predictions.csv", keep_default_na=False, dtype={"name": str}
    )
