"""The portable selective scan beside mambapy's, forward and backward, on one core.

Run as `python -m benchmarks.genome_scan`. Memory is the rise in a fresh process's peak resident
size, from before the inputs are made.
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

BATCH, LENGTH, WIDTH, STATES = 8, 1024, 256, 16
ROUNDS = 3


def peak_mb():
    """The process's own peak. `getrusage` would start from its parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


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


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    results = {"orchestra": [], "mambapy": []}
    for _ in range(ROUNDS):
        for name, rounds in results.items():
            rounds.append(in_fresh_process(measure, name))
    for ours, theirs in zip(results["orchestra"][0][2], results["mambapy"][0][2], strict=True):
        assert abs(ours - theirs) < 1e-3 * theirs, "the two scans disagree"
    seconds, memory = (
        {name: statistics.median(one[field] for one in rounds) for name, rounds in results.items()}
        for field in range(2)
    )
    print(f"batch {BATCH}, length {LENGTH}, width {WIDTH}, state {STATES}; CPU time")
    for name in results:
        print(f"{name:10} {seconds[name]:6.3f} s {memory[name]:7.0f} MB")
    print(f"speed  {seconds['mambapy'] / seconds['orchestra']:.1f} times (target: at least 5)")
    print(f"memory {memory['orchestra'] / memory['mambapy']:.2f} times (target: at most 0.25)")


if __name__ == "__main__":
    main()
