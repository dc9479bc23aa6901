"""Greedy generation of 1,000 bases with the recipes' models, in CPU time on one core.

The uncached peer calls the model on all the bases so far. The other is `generate` of transformers,
with its own cache.
"""

import time
from functools import partial
from itertools import islice

from benchmarks.harness import Row, above, alternate, at_least, seconds

PROMPT = [9, 7, 10, 10, 7, 8, 7]


def built(recipe):
    import torch

    from orchestra import Dataset
    from orchestra.runs.settings import configure

    workload = configure(recipe, {"data.path": "unread"})
    workload.dataset = Dataset({"tokens": (workload.config.data.length,)})
    torch.manual_seed(0)
    return workload, workload.model(workload.dataset).eval()


def cached(workload, model, length):
    import numpy as np
    import torch

    from orchestra.workloads.genome.sampling import Sampler

    sampler = Sampler(model, torch.device("cpu"), workload.config.data.length, 0, 4)
    drawn = islice(sampler.bases(PROMPT, [np.random.default_rng(0)]), length)
    return PROMPT + [int(tokens[0]) for tokens in drawn]


def uncached(model, length):
    import torch

    tokens = list(PROMPT)
    with torch.inference_mode():
        for _ in range(length):
            tokens.append(7 + int(model(torch.tensor([tokens]))[0, -1, 7:11].argmax()))
    return tokens


def stock(workload, model):
    import torch
    import transformers

    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**workload.export_config()))
    llama.load_state_dict(model.state_dict())
    others = [token for token in range(16) if not 7 <= token < 11]
    generate = partial(llama.eval().generate, torch.tensor([PROMPT]), suppress_tokens=others)
    return lambda length: generate(max_new_tokens=length, do_sample=False)[0].tolist()


def rates(sides, quick):
    length, samples = 20 if quick else 1000, set()

    def rate(side):
        side(2)
        return length / seconds(lambda: samples.add(tuple(side(length))), clock=time.process_time)

    found = alternate(
        {name: partial(rate, side) for name, side in sides.items()}, 1 if quick else 2
    )
    assert len(samples) == 1, "the samples differ"
    return found


def rows(quick):
    import torch

    torch.set_num_threads(1)
    for recipe in "genome-llama", "hyenadna":
        workload, model = built(recipe)
        sides = {"ours": partial(cached, workload, model), "plain": partial(uncached, model)}
        sides |= {"stock": stock(workload, model)} if recipe == "genome-llama" else {}
        found = rates(sides, quick)
        row = partial(Row, f"Generating 1,000 bases, `{recipe}`", "bases/s", found["ours"])
        yield row("With no cache", found["plain"], at_least(5))
        if "stock" in found:
            yield row("transformers, with its cache", found["stock"], above(1))
