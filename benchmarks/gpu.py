"""The models, the Triton scan and the training loop on CUDA, with no Ray.

Each is checked against the CPU before it is timed. `python -m benchmarks.gpu --device cpu`
rehearses the same steps on small sizes, with the kernel in Triton's interpreter.
"""

import argparse
import json
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import orchestra
from benchmarks import table
from benchmarks.harness import Row, alternate, at_least, seconds
from benchmarks.published import CASES, answers, backpropagate, require_agreement
from orchestra.checks import gather
from orchestra.driver.supervision.choices import Hardware
from orchestra.training.forward import build_model, make_forward
from orchestra.training.tuning import tune_process
from orchestra.workloads.genome.scan import portable_scan

CPU = torch.device("cpu")
# cuDNN uses TF32 even in fp32. In half precision VQ-APC chooses other codes at some frames.
TOLERANCE = {"fp32": 0.02, "bf16": 0.2, "fp16": 0.2}
# At the published length and depth, as many as the plain form fits into 16 GB.
GPU_ROWS = {"hyenadna": 128, "caduceus": 2, "scbert": 1, "geneformer": 12, "pepper": 128}


def finished(device, function, *arguments):
    function(*arguments)
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def race(device, contenders, work, rounds):
    """Work a second. The first round warms up, and is left out."""
    timers = {name: partial(seconds, finished, device, *call) for name, call in contenders.items()}
    return {
        name: [work / one for one in times[1:]]
        for name, times in alternate(timers, rounds + 1).items()
    }


def model_row(case, device, rounds):
    on_gpu = device.type == "cuda"
    gpus = [gather.gpu()[0]] if on_gpu else []
    plan = case.plan(Hardware(gpus[0].name, gpus) if on_gpu else Hardware())
    tune_process(plan, device)
    small = case if on_gpu else replace(case, rows=2, length=64)

    def sides(case, device):
        workload = case.workload()
        model, columns = build_model(workload, device), case.columns(workload, case.rows)
        tuned = make_forward(workload, device, plan.precision, plan.compile and on_gpu)
        plain = workload.step, case.plain(model), columns, case.rows, device
        return (tuned, model, columns, plan.micro_batch_size, device), plain

    expected = answers(*sides(small, CPU)[1])
    tuned, plain = sides(small, device)
    require_agreement(f"{case.title}, plain", answers(*plain), expected, TOLERANCE["fp32"])
    require_agreement(case.title, answers(*tuned), expected, TOLERANCE[plan.precision])
    timed = small
    if on_gpu:
        timed = replace(case, rows=GPU_ROWS.get(case.recipe, 32), cuts={}, length=None)
    tuned, plain = sides(timed, device)
    calls = {"tuned": (backpropagate, *tuned), "plain": (backpropagate, *plain)}
    rates = race(device, calls, timed.rows, rounds)
    what = f"{case.title}: forward and backward"
    return Row(what, "rows/s", rates["tuned"], "The plain form", rates["plain"], at_least(1.5))


def scan_row(device, rounds):
    from orchestra.workloads.genome.scan_triton import triton_scan

    batch, length, width, states = (8, 1024, 512, 16) if device.type == "cuda" else (1, 35, 2, 2)
    torch.manual_seed(0)
    u, delta = torch.randn(batch, length, width), torch.rand(batch, length, width) / 10
    inputs = u, delta, -torch.randn(width, states).exp(), *torch.randn(2, batch, length, states)

    def through(scan, inputs):
        leaves = [one.detach().requires_grad_() for one in inputs]
        loss = scan(*leaves).square().sum()
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    there = [one.to(device) for one in inputs]
    found = [one.cpu() for one in through(triton_scan, there)]
    require_agreement("The Triton scan", found, through(portable_scan, inputs), 1e-3)
    calls = {"triton": (through, triton_scan, there), "portable": (through, portable_scan, there)}
    rates = race(device, calls, batch * length, rounds)
    what = "The Triton scan, forward and backward"
    return Row(what, "positions/s", rates["triton"], "The portable scan", rates["portable"])


def loop_row(device):
    def records(recipe, where, settings):
        with tempfile.TemporaryDirectory() as storage:
            place = {"run.storage": storage, "cluster.address": "none", "cluster.device": where}
            place |= {"cluster.workers": 1, "eval.max_rows": 16}
            run = orchestra.pretrain(recipe, place | settings)
            lines = Path(run.path, "metrics.jsonl").read_text().splitlines()
        return [record for record in map(json.loads, lines) if record["split"] == "train"]

    exact = {"train.steps": 20, "train.precision": "fp32", "log.every": 1}
    found, expected = (
        [torch.tensor([record["loss"] for record in records("demo", where, exact)])]
        for where in (device.type, "cpu")
    )
    require_agreement("Twenty steps of the demo", found, expected, 1e-3)
    timed = {"data.path": "sample:genome/NC_008253.fna.gz", "train.steps": 300, "log.every": 50}
    timed |= {"train.compile": True}  # As `auto` has it for the whole recipe.
    if device.type != "cuda":
        timed |= {"train.steps": 3, "log.every": 1, "train.batch_size": 2, "train.compile": False}
    rates = [record["tokens_per_s"] for record in records("hyenadna", device.type, timed)[1:]]
    return Row("The training loop, on the hyenadna recipe", "tokens/s", rates)


def measure(device, rounds):
    yield scan_row(device, rounds)
    for case in CASES:
        if not case.filled:  # Only a CPU skips the padding.
            yield model_row(case, device, rounds)
    yield loop_row(device)


def rows(quick):
    if not torch.cuda.is_available():
        raise SystemExit(
            f"There is no GPU that torch {torch.__version__} can use, so nothing was measured. Run "
            "this where there is one, or rehearse it: python -m benchmarks.gpu --device cpu"
        )
    yield from measure(torch.device("cuda:0"), 1 if quick else 7)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    if parser.parse_args().device == "cuda":
        for row in rows(quick=False):
            print(table.sentence(row), flush=True)
        return
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    for row in measure(CPU, 1):
        print(f"{row.what}: checked and run", flush=True)
    print("This was a rehearsal on the CPU, so it gives no figure.")


if __name__ == "__main__":
    main()
