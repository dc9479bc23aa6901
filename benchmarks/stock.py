"""A training step of `genome-llama` and `wav2vec2`, beside the class of transformers.

Both have the same weights, rows, rows at once, precision and fused AdamW. Ours is tuned as `auto`
would in a long run. Each side has a process of its own, since the allocator's settings are a
process's.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from itertools import accumulate

import torch

from benchmarks.harness import Row, alternate, at_least, at_most, seconds
from benchmarks.published import backpropagate
from orchestra import Dataset, Mean
from orchestra.runs.settings import configure
from orchestra.training.forward import build_model, make_forward
from orchestra.training.tuning import keep_freed_memory, set_precision
from orchestra.workloads.audio.wav2vec2.objective import normalised
from orchestra.workloads.audio.waveform import frames_in
from orchestra.workloads.genome.tokens import A, T

# The recipe and its settings; then rows, and rows at once.
ON_CPUS = {
    "genome-llama, 0.8M": ("genome-llama", {}, 8, 4),
    "wav2vec2, 95M": ("wav2vec2", {"data.length": 48_000}, 2, 2),
    "wav2vec2, 0.9M": (
        "wav2vec2",
        {"data.length": 48_000, "model.width": 128, "model.layers": 2},
        8,
        8,
    ),
}
ON_A_GPU = {
    "genome-llama, 85M": ("genome-llama", {"model.width": 768, "model.layers": 12}, 16, 16),
    "wav2vec2, 95M": ("wav2vec2", {}, 6, 6),
}


def stock_twin(workload, model):
    import transformers

    config = dict(workload.export_config())
    kind = getattr(transformers, config["architectures"][0])
    twin = kind(kind.config_class.from_dict(config))
    twin.load_state_dict(model.state_dict())
    return twin


def stock_step(model, batch):
    """As the examples of transformers have it. Rows are full, so no mask of padding slows it."""
    if "tokens" in batch:
        tokens = batch["tokens"].long()
        return {"loss": Mean(model(tokens, labels=tokens, use_cache=False).loss, 1)}
    from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

    samples = normalised(batch, True)
    shape = len(samples), frames_in(samples.shape[1])
    masked = stock._compute_mask_indices(shape, 0.65, 10, min_masks=2)
    drawn = masked, stock._sample_negative_indices(shape, 100, masked)
    masked, negatives = (torch.tensor(one, device=samples.device) for one in drawn)
    return {"loss": Mean(model(samples, None, masked, negatives).loss, 1)}


@lru_cache(maxsize=1)
def stepper(side, title, device="cpu", precision="fp32"):
    recipe, settings, rows, at_once = (ON_CPUS if device == "cpu" else ON_A_GPU)[title]
    workload = configure(recipe, {"data.path": "unread", **settings})
    workload.dataset, length = Dataset({}), workload.config.data.length
    torch.manual_seed(0)
    columns = {"tokens": torch.randint(A, T + 1, (rows, length))}
    if recipe == "wav2vec2":
        columns = {
            "waveform": (torch.randn(rows, length) * 3000).short(),
            "scale": torch.ones(rows),
        }
        columns["length"] = torch.full((rows,), length)
    model, compiled = build_model(workload, torch.device("cpu")), False
    if side == "stock":
        model, workload.step = stock_twin(workload, model), stock_step
    else:
        compiled = workload.config.train.compile is not False
        keep_freed_memory()
    set_precision(precision)
    forward = make_forward(workload, torch.device(device), precision, compiled)
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 1e-5, fused=True)

    def step():
        backpropagate(forward, model, columns, at_once, device)
        optimizer.step()
        optimizer.zero_grad()
        if device != "cpu":
            torch.cuda.synchronize()

    step()
    return step


def step_seconds(side, title, device="cpu", precision="fp32"):
    torch.set_num_threads(1)
    clock = time.process_time if device == "cpu" else time.perf_counter
    return seconds(stepper(side, title, device, precision), clock=clock)


def step_mb(side, title, device="cpu", precision="fp32"):
    """The peak of what a step allocates, beyond the weights and moments."""
    step = stepper(side, title, device, precision)
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [one for one in profile.profiler.kineto_results.events() if one.name() == "[memory]"]
    return max(accumulate(one.nbytes() for one in sorted(events, key=lambda e: e.start_ns()))) / 1e6


def rows(quick):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as stock:
        processes = {"ours": ours, "stock": stock}

        def call(function, side, title):
            return processes[side].submit(function, side, title).result()

        for title in list(ON_CPUS)[-1 if quick else 0 :]:
            timers = {side: partial(call, step_seconds, side, title) for side in processes}
            taken, count = alternate(timers, 1 if quick else 5), ON_CPUS[title][2]
            own, theirs = ([count / one for one in taken[side]] for side in processes)
            yield Row(f"{title}: a step", "rows/s", own, "transformers", theirs, at_least(1.3))
            own, theirs = ([call(step_mb, side, title)] for side in processes)
            yield Row(f"{title}: its tensors", "MB", own, "transformers", theirs, at_most(1))
