"""The portable selective scan beside mambapy's, forward and backward, on one core.

Memory is the rise in a fresh process's peak resident size, from before the inputs are made.
"""

import statistics
import time
from functools import partial

from benchmarks.harness import Row, alternate, at_least, at_most, in_fresh_process, peak_mb

BATCH, LENGTH, WIDTH, STATES = 8, 1024, 256, 16


def measure(name):
    import torch
    from mambapy.mamba import MambaBlock

    from orchestra.workloads.genome.scan import selective_scan

    def ours(u, delta, A, B, C, D):
        return selective_scan(u, delta, A, B, C) + D * u

    def theirs(*inputs):
        return MambaBlock.selective_scan(None, *inputs)

    def run(batch, length):
        torch.manual_seed(0)
        u, delta = torch.randn(batch, length, WIDTH), torch.rand(batch, length, WIDTH) / 10
        A = -torch.arange(1.0, STATES + 1).repeat(WIDTH, 1)
        B, C = torch.randn(2, batch, length, STATES)
        inputs = [one.requires_grad_() for one in (u, delta, A, B, C, torch.ones(WIDTH))]
        start = time.process_time()
        y = (ours if name == "orchestra" else theirs)(*inputs)
        y.square().sum().backward()
        seconds = time.process_time() - start
        return seconds, [y.detach().norm().item(), *(one.grad.norm().item() for one in inputs)]

    torch.set_num_threads(1)
    run(1, 8)
    before = peak_mb()
    first, norms = run(BATCH, LENGTH)
    memory = peak_mb() - before
    return statistics.median([first, *(run(BATCH, LENGTH)[0] for _ in range(2))]), memory, norms


def rows(quick):
    sides = {name: partial(in_fresh_process, measure, name) for name in ("orchestra", "mambapy")}
    results = alternate(sides, 1 if quick else 3)
    (seconds, memory, norms), (their_seconds, their_memory, their_norms) = (
        zip(*results[name], strict=True) for name in sides
    )
    for ours, theirs in zip(norms[0], their_norms[0], strict=True):
        assert abs(ours - theirs) < 1e-3 * theirs, "the two scans disagree"
    ours, theirs = ([BATCH / one for one in times] for times in (seconds, their_seconds))
    yield Row(
        "The portable scan, forward and backward", "rows/s", ours, "mambapy", theirs, at_least(5)
    )
    yield Row("The portable scan's memory", "MB", memory, "mambapy", their_memory, at_most(0.25))
