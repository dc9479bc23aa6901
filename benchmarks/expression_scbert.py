"""Steps of the published scBERT, at all 16,906 genes, on two CPU workers.

python -m benchmarks.expression_scbert
"""

import json
import tempfile
from pathlib import Path

import orchestra
from benchmarks.expression_cells import peak_memory, write_cells

SETTINGS = {
    "data.valid_fraction": 0,
    "train.steps": 2,
    "train.batch_size": 2,  # One whole micro-batch for each worker.
    "cluster.workers": 2,
    "cluster.device": "cpu",
    "log.every": 1,
}


def main():
    with tempfile.TemporaryDirectory() as scratch, peak_memory() as peaks:
        path = write_cells(Path(scratch, "cells.h5ad"), 16)
        run = orchestra.pretrain("scbert", SETTINGS | {"data.path": path, "run.storage": scratch})
        print(f"{run.summary['parameters']:,} trainable parameters")
        for record in map(json.loads, Path(run.path, "metrics.jsonl").read_text().splitlines()):
            print(
                f"step {record['step']}: loss {record['loss']:.3f}, gradient norm "
                f"{record['grad_norm']:.2f}, {2 / record['rows_per_s']:.0f} s a cell on each worker"
            )
        for event in map(json.loads, Path(run.path, "events.jsonl").read_text().splitlines()):
            if event["event"] == "worker_started":
                print(f"worker {event['rank']}: {peaks[event['pid']][0] / 1e3:.2f} GB at its peak")


if __name__ == "__main__":
    main()
