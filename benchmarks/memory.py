"""Peak memory of the driver and the workers, at ten times the corpus and ten times the steps.

Each run prepares its genome and then trains a very small model, which leaves growth nowhere to
hide. Memory is what is resident, less the pages of mapped files.
"""

import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.genome_prepare import write_genome
from benchmarks.harness import Row, at_most
from benchmarks.jobs import Job
from tests.support import journal

BASES, STEPS, SAMPLE_S = 48_000_000, 200, 0.1
SETTINGS = "model.width=8 model.layers=1 model.filter_width=8 train.compile=false log.every=1"
SETTINGS += " checkpoint.every=100 eval.every=100 eval.max_rows=64 run.name=run"


def peaks_mb(bases, steps):
    """The driver's, and the larger worker's."""
    with tempfile.TemporaryDirectory() as scratch:
        genome, run = write_genome(Path(scratch, "genome.fa"), 4, bases // 4), Path(scratch, "run")
        settings = [f"data.path={genome}", f"train.steps={steps}", f"run.storage={scratch}"]
        peaks, workers = defaultdict(float), []
        with Job("-m", "orchestra", "pretrain", "demo", *SETTINGS.split(), *settings) as job:

            def sample():
                time.sleep(SAMPLE_S)
                if len(workers) < 2:
                    workers[:] = [event["pid"] for event in journal(run, event="worker_started")]
                for pid in [job.process.pid, *workers]:
                    with suppress(psutil.Error):
                        memory = psutil.Process(pid).memory_info()
                        private = (memory.rss - getattr(memory, "shared", 0)) / 1e6
                        peaks[pid] = max(peaks[pid], private)
                return job.process.poll() == 0

            job.wait_for(sample)
        return {"the driver": peaks[job.process.pid], "a worker": max(map(peaks.get, workers))}


def rows(quick):
    scale = 10 if quick else 1
    usual, large = (peaks_mb(n * BASES // scale, n * STEPS // scale) for n in (1, 10))
    beside = f"{BASES / 1e6:g} Mb and {STEPS} steps"
    for who in usual:
        what = f"Memory of {who}, at ten times the corpus and steps"
        yield Row(what, "MB", [large[who]], beside, [usual[who]], at_most(1.1))
