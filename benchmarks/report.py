"""What report.html adds to a short run's end, and what a very long run makes of it."""

import os
import tempfile
import time
from pathlib import Path

import orchestra
from benchmarks.harness import Row, below, in_fresh_process, seconds
from tests.report.made_up import write_long_run
from tests.support import journal


def after_the_summary(storage, name):
    """From the run's last event until `pretrain` returns, with nothing of the report imported."""
    from tests.workloads import Toy

    settings = {"cluster.address": "none", "run.storage": storage, "run.name": name}
    run = orchestra.pretrain(Toy, {**settings, "train.steps": 3})
    return time.time() - journal(run.path, event="ended")[0]["time"]


def rows(quick):
    with tempfile.TemporaryDirectory() as directory:
        names = [f"short-{number}" for number in range(1 if quick else 3)]
        ends = [in_fresh_process(after_the_summary, directory, name) for name in names]
        yield Row("A short run's end, with its report", "s", ends, target=below(0.5))
        steps = 10_000 if quick else 1_000_000
        run = write_long_run(Path(directory, "long"), steps)
        cpu_s = seconds(orchestra.report, run, clock=time.process_time)
        size = os.path.getsize(run / "report.html") / 1e6
        yield Row(f"The report of {steps:,} recorded steps", "MB", [size], target=below(5))
        yield Row("`orchestra report` on that run", "CPU s", [cpu_s])
