"""Fine-tune the demo models with the default settings, from their weights and from scratch.

python benchmarks/finetuning.py --genome chr20.fa --promoters DIR --splice splice.csv \
    --digits FSDD_DIR --cells pbmc3k.h5ad

The genome tasks start from `demo` pretrained on --genome, from which a task with a planted motif is
made too. The others start from a model pretrained on their own input, without its labels.
"""

import argparse
import gzip
import statistics
import tempfile
from pathlib import Path

import numpy as np

import orchestra

HERE = {"cluster.address": "none"}
MOTIF, LENGTH, ITEMS = "TGACTCAGCA", 100, 4000


def planted(genome, out):
    """Windows of the genome. Half get the motif anywhere, with one base in ten changed."""
    with (gzip.open if genome.endswith(".gz") else open)(genome, "rt") as file:
        bases = "".join(line.strip() for line in file if line[0] != ">").upper().replace("N", "")
    random, lines = np.random.default_rng(0), ["sequence,label"]
    for number, start in enumerate(random.choice(len(bases) // LENGTH, ITEMS, replace=False)):
        window = list(bases[start * LENGTH : (start + 1) * LENGTH])
        if number % 2:
            at = random.integers(LENGTH - len(MOTIF) + 1)
            for place, base in enumerate(MOTIF, at):
                window[place] = base if random.random() > 0.1 else random.choice(list("ACGT"))
        lines.append(f"{''.join(window)},{number % 2}")
    out.write_text("\n".join(lines) + "\n")
    return out


def tasks(options, storage):
    """Each one's title, metric, pretrained run, input and options."""

    def pretrained(name, recipe, path, settings=None):
        own = {"data.path": path, "run.storage": storage, "run.name": name}
        return orchestra.pretrain(recipe, HERE | own | (settings or {}))

    if options.genome:
        run = pretrained("chr20", "demo", options.genome)
        if options.promoters:
            yield "Promoters", "mcc", run, options.promoters, {}
        if options.splice:
            yield "Splice junctions", "accuracy", run, options.splice, {"groups": "locus"}
        yield "Planted motif", "mcc", run, planted(options.genome, Path(storage, "motif.csv")), {}
    if folder := options.digits:
        run = pretrained(
            "digits", "demo-audio", folder, {"data.sample_rate": 8000, "data.bins": 40}
        )
        labels = {"labels": Path(folder, "labels.csv"), "column": "digit"}
        yield "Digits, by unseen speakers", "accuracy", run, folder, labels
    if options.cells:
        run = pretrained("cells", "demo-expression", options.cells)
        yield "Cell types", "accuracy", run, options.cells, {"labels": "cell_type"}


def row(title, metric, run, path, options, seeds, storage):
    def summaries(from_scratch):
        for seed in range(seeds):
            settings = HERE | {"run.seed": seed, "run.storage": storage}
            given = options | {"settings": settings, "from_scratch": from_scratch}
            yield orchestra.finetune(run, path, **given).summary

    def spread(tests):
        scores = [test[metric] for test in tests]
        return f"{statistics.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})"

    tuned, scratch = (list(summaries(from_scratch)) for from_scratch in (False, True))
    tests = [summary["test"] for summary in tuned]
    cells = [
        f"{title}: {metric.replace('mcc', 'MCC')}",
        spread(tests),
        spread(summary["test"] for summary in scratch),
        spread(test["baselines"]["simple_features"] for test in tests),
        ", ".join(dict.fromkeys(test["head"] for test in tests)),
        f"{max(summary['wall_s'] for summary in tuned):.0f} s",
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("genome", "promoters", "splice", "digits", "cells"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--storage", help="keep the runs here, and reuse them")
    options = parser.parse_args()
    print("| Task | Pretrained | From scratch | Simple features | Head | Longest run |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        storage = options.storage or temporary
        for task in tasks(options, storage):
            print(row(*task, options.seeds, storage), flush=True)


if __name__ == "__main__":
    main()
