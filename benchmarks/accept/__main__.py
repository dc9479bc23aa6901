"""Check Orchestra on this machine's GPU, and time it. With no GPU, rehearse that on the CPU."""

import argparse
import logging
import multiprocessing
import os
import platform
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from unittest import mock

import torch

from benchmarks.accept import models, runs, stock, stopping
from benchmarks.accept.lines import FAILED, Line, Machine, table
from orchestra.cluster.private import usable_cores

# These share the GPU, the slowest first.
CHECKS = [
    *((models.agreement, recipe, kind) for recipe in models.RECIPES for kind in ("bf16", "fp32")),
    *((stock.same_as_on_a_cpu, recipe) for recipe in stock.RECIPES),
    (runs.on_ray,),
    *((runs.resume, name) for name in runs.RESUMED),
    (stopping.two_ranks,),
    (runs.node_checks,),
    (runs.demos,),
]
# These have it to themselves.
TIMINGS = [
    (stopping.blocked_copy,),
    (runs.out_of_memory,),
    (models.scan,),
    (models.speeds,),
    (runs.genome, "hyenadna"),
    (runs.genome, "caduceus"),
    (stock.beside_transformers,),
    (stock.beside_the_trainer,),
]
_GPU_BYTES_A_CHECK = 4 << 30
_LIMIT_S = 900


def name_of(part):
    function, *arguments = part
    return " ".join([function.__name__, *arguments])


def perform(part, machine, pipe):
    logging.getLogger("orchestra").addHandler(logging.NullHandler())
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)
    function, *arguments = part
    try:
        for line in function(machine, *arguments):
            pipe.send(line)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Line(name_of(part), " ".join(f"{error!r}".split())[:200], FAILED))


def run(part, machine):
    """A crash, or a spoiled CUDA context, ends only the part's own process."""
    # A rehearsal would spend most of its time on imports. On a GPU the parts' threads differ.
    context = multiprocessing.get_context("spawn" if machine.gpus else "forkserver")
    started = time.monotonic()
    ours, theirs = context.Pipe(duplex=False)
    # By its own name, because a spawned process does not import a package's `__main__`.
    target = import_module("benchmarks.accept.__main__").perform
    process = context.Process(target=target, args=[part, machine, theirs])
    process.start()
    process.join(_LIMIT_S)
    process.kill()
    lines = []
    while ours.poll():
        lines.append(ours.recv())
    if process.exitcode != 0:
        lines.append(Line(name_of(part), f"it hung or crashed ({process.exitcode})", FAILED))
    found = "".join(f"\n  {line.result}: {line.what}: {line.detail}" for line in lines)
    print(f"{name_of(part)} took {time.monotonic() - started:.0f} s{found}", flush=True)
    return lines


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accept", description=__doc__)
    parser.add_argument("only", nargs="*", help="parts whose names have one of these words")
    parser.add_argument("--genome", default="sample:genome/NC_008253.fna.gz", help="a FASTA file")
    options = parser.parse_args()
    checks, timings = (
        [part for part in parts if any(word in name_of(part) for word in options.only or [""])]
        for parts in (CHECKS, TIMINGS)
    )
    if not checks + timings:
        parser.error(f"the parts are: {', '.join(map(name_of, CHECKS + TIMINGS))}")

    started, gpus, at_once = time.monotonic(), torch.cuda.device_count(), usable_cores()
    where = "no GPU, so this is a rehearsal on the CPU and gives no speeds"
    if gpus:
        gpu = torch.cuda.get_device_properties(0)
        where = f"{gpus} × {gpu.name}"
        at_once = max(1, min(at_once, gpu.total_memory // _GPU_BYTES_A_CHECK))
    else:
        os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
        multiprocessing.set_forkserver_preload(["torch._dynamo", "orchestra.training.loop"])
    heading = f"Python {platform.python_version()}, torch {torch.__version__}, {where}"
    print(heading, flush=True)
    with tempfile.TemporaryDirectory(prefix="orchestra-") as storage:
        machine = Machine(gpus, storage, options.genome)
        shared = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        with mock.patch.dict(os.environ, shared), ThreadPoolExecutor(at_once) as threads:
            results = list(threads.map(lambda part: run(part, machine), checks))
        results += [run(part, machine) for part in timings]
    lines = [line for found in results for line in found]
    failures = sum(line.result == FAILED for line in lines)
    print(f"\n{heading}\n{table(lines, with_speeds=bool(gpus))}")
    print(f"\nFailures: {failures}. It took {time.monotonic() - started:.0f} s.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
