"""Pretrain the demo models on labelled data, without the labels, and probe them.

python benchmarks/probes.py --digits FSDD_DIR --cells pbmc3k.h5ad

FSDD_DIR holds recordings of the Free Spoken Digit Dataset and a labels.csv with the columns file,
digit and speaker. The cells need counts, and their types in the `obs` column that --column names.
"""

import argparse
import tempfile
from pathlib import Path

import orchestra

HERE = {"cluster.address": "none"}
KINDS = ("pretrained", "untrained", "simple_features")


def pretrained(recipe, path, storage, settings):
    own = {"data.path": path, "run.storage": storage, "eval.every": 0}
    run = orchestra.pretrain(recipe, HERE | own | settings)
    if run.summary["status"] != "finished":
        raise SystemExit("Stopped. With --storage, the same command resumes.")
    return run.path


def digits(folder, storage):
    run = pretrained("demo-audio", folder, storage, {"data.sample_rate": 8000, "data.bins": 40})
    labels = Path(folder, "labels.csv")
    for title, groups in (
        ("Digits, with `--groups none`", "none"),
        ("Digits, by unseen speakers", "speaker"),
    ):
        yield title, orchestra.probe(run, folder, labels, HERE, column="digit", groups=groups)


def cells(file, column, storage):
    run = pretrained("demo-expression", file, storage, {"data.obs": []})
    yield f"Cell types of {Path(file).stem}", orchestra.probe(run, file, column, HERE)


def show(results):
    for title, found in results:
        figures = [f"{found[k]['accuracy']:.1%} ± {found[k]['deviation']:.1%}" for k in KINDS]
        sizes = f"{found['items']:,}", str(len(found["classes"])), f"{found['largest_class']:.1%}"
        print(f"| {' | '.join([title, *sizes, *figures])} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--digits", metavar="FSDD_DIR")
    parser.add_argument("--cells", metavar="H5AD")
    parser.add_argument("--column", default="cell_type")
    parser.add_argument("--storage", help="keep the runs here, and reuse them")
    options = parser.parse_args()
    if not (options.digits or options.cells):
        parser.error("give --digits, --cells or both")
    print("| Labels | Items | Classes | Largest class | Pretrained | Untrained | Simple features |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        storage = options.storage or temporary
        if options.digits:
            show(digits(options.digits, storage))
        if options.cells:
            show(cells(options.cells, options.column, storage))


if __name__ == "__main__":
    main()
