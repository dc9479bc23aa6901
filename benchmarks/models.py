"""Forward and backward of each published model, tuned as `auto` would, beside its plain form.

Each side has a process of its own, because the allocator's settings are a process's. Times are CPU
time on one thread.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Row, alternate, at_least, seconds
from benchmarks.plain.genome import LiteralHyenaDNA
from benchmarks.published import CASES, answers, backpropagate, require_agreement
from orchestra.nodes import gather
from orchestra.nodes.facts import Needs
from orchestra.supervision.choices import Hardware
from orchestra.training.forward import build_model, make_forward
from orchestra.training.tuning import tune_process

CPU = torch.device("cpu")
TOLERANCE = {"fp32": 1e-4, "bf16": 0.1}


def plan_for(case):
    return case.plan(Hardware(cpus_have_bf16=gather.host(Needs(storage=None)).bf16))


@lru_cache(maxsize=3)
def contender(title, form, tuned_process):
    """The arguments of `backpropagate`."""
    torch.set_num_threads(1)
    case = next(case for case in CASES if case.title == title)
    plan = plan_for(case)
    if tuned_process:
        torch.use_deterministic_algorithms(False)  # An earlier model may have set it.
        tune_process(plan, CPU)
    workload = case.workload()
    model, columns = build_model(workload, CPU), case.columns(workload, case.rows)
    if plain := {"plain": case.plain, "literal": LiteralHyenaDNA}.get(form):
        return workload.step, plain(model), columns, case.plain_rows
    forward = make_forward(workload, CPU, plan.precision, plan.compile and form == "tuned")
    return forward, model, columns, plan.micro_batch_size


def results(*which):
    return [one.numpy() for one in answers(*contender(*which))]


def cpu_seconds(*which):
    return seconds(backpropagate, *contender(*which), clock=time.process_time)


@lru_cache
def operations(title):
    # The counter cannot see into oneDNN's LSTM.
    with (
        torch.backends.mkldnn.flags(False, allow_tf32=None),
        FlopCounterMode(display=False) as counter,
    ):
        backpropagate(*contender(title, "plain", True))
    counts = counter.get_flop_counts()["Global"]
    return sum(count for operator, count in counts.items() if str(operator).endswith("mm"))


def least_seconds(title):
    """The plain form's multiplications, if each ran as fast as one of two large matrices."""
    torch.set_num_threads(1)
    side, repeats = 1024, 8
    matrix = torch.randn(side, side)
    taken = sum(seconds(torch.mm, matrix, matrix, clock=time.process_time) for _ in range(repeats))
    return operations(title) * taken / (2 * side**3 * repeats)


def compare(case, stock, tuned, quick):
    title = case.title
    sides = {
        "plain": (stock, title, "plain", False),
        "tuned": (tuned, title, "tuned", True),
    }
    if case.shows_allocator:
        sides["allocator"] = tuned, title, "plain", True
    if case.recipe == "hyenadna":
        sides["literal"] = stock, title, "literal", False
    plan = plan_for(case)
    if plan.compile:
        sides["eager"] = tuned, title, "eager", True

    def call(function, process, *which):
        return process.submit(function, *which).result()

    found = {name: list(map(torch.tensor, call(results, *side))) for name, side in sides.items()}
    for name in sides:
        require_agreement(
            f"{title}, {name}", found[name], found["plain"], TOLERANCE[plan.precision]
        )
    timers = {name: partial(call, cpu_seconds, *side) for name, side in sides.items()}
    if case.shows_limit:
        timers["limit"] = partial(call, least_seconds, tuned, title)
    taken = alternate(timers, 1 if quick else case.rounds)
    rates = {name: [case.rows / one for one in times] for name, times in taken.items()}

    def row(what, ours, beside, theirs, target=None):
        return Row(f"{title}: {what}", "rows/s", rates[ours], beside, rates[theirs], target)

    yield row("forward and backward", "tuned", "The plain form", "plain", at_least(1.5))
    if case.shows_allocator:
        yield row("what keeping freed memory gives", "allocator", "The plain form", "plain")
    if plan.compile:
        yield row("what compiling gives", "tuned", "The same, eager", "eager")
    if "literal" in sides:
        yield row("what the FFT's size gives", "plain", "Twice the length, as published", "literal")
    if case.shows_limit:
        yield row("the limit, multiplying only", "limit", "The plain form", "plain")


def rows(quick):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as stock, ProcessPoolExecutor(1, context) as tuned:
        for case in CASES[2:3] if quick else CASES:
            yield from compare(case, stock, tuned, quick)
