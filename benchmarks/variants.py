"""Variants scored in a second beside a plain batched loop, and memory at ten times the input.

Both read a VCF of substitutions at different sites, and write the scores. The loop runs the model
on the windows with REF and with ALT, at the better of two batch sizes. The times are the CPU's.
"""

import logging
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import orchestra
from benchmarks.harness import Row, alternate, at_least, at_most, in_fresh_process, peak_mb, seconds
from orchestra.workloads.genome import score, track
from tests.genome.helpers import dna, encode, parse, write

VARIANTS = {"hyenadna": 96, "genome-llama": 40}
TINY = {"model.width": 4, "model.layers": 1, "model.filter_width": 4, "data.length": 32}


def inputs(folder, bases, variants):
    letters = dna(bases)
    places = np.linspace(1000, bases - 1000, variants).astype(int)
    lines = (f"c\t{at + 1}\t.\t{letters[at]}\t{'CA'[letters[at] == 'C']}\n" for at in places)
    vcf = write(folder / "calls.vcf", "".join(lines).encode())
    return write(folder / "genome.fa", {"c": letters}), vcf


def trained(recipe, folder, settings):
    own = {"data.path": inputs(folder, 100_000, 1)[0], "run.storage": folder, "eval.max_rows": 2}
    own |= {"cluster.address": "none", "train.steps": 1, "train.batch_size": 2}
    return orchestra.pretrain(recipe, own | {"train.compile": False} | settings).path


@torch.inference_mode()
def plain_loop(run, fasta, vcf, out, size):
    model, genome, scores = orchestra.load(run), torch.tensor(encode(parse(fasta)["c"])).long(), []
    records = [line.split() for line in Path(vcf).read_text().splitlines()]
    for some in (records[at : at + size] for at in range(0, len(records), size)):
        ref = torch.stack([genome[int(one[1]) - 513 :][:1024] for one in some])
        alt = ref.clone()
        alt[:, 512] = torch.tensor(encode("".join(one[4] for one in some)))
        sums = [
            model(rows)[:, :-1].log_softmax(-1).gather(-1, rows[:, 1:, None]).double().sum((1, 2))
            for rows in (alt, ref)
        ]
        scores += (sums[0] - sums[1]).tolist()
    pd.DataFrame({"score": scores}).to_csv(out)


def speed(recipe, folder, quick):
    run, count = trained(recipe, folder, {}), 4 if quick else VARIANTS[recipe]
    files = run, *inputs(folder, 100_000, count)
    ways = {size: partial(plain_loop, *files, folder / "loop.csv", size) for size in (2, 8)}
    ways["ours"] = partial(score, *files, folder / "ours.csv")
    timed = {name: partial(seconds, way, clock=time.process_time) for name, way in ways.items()}
    rates = {n: count / np.array(each) for n, each in alternate(timed, 1 if quick else 3).items()}
    ours, loop = (pd.read_csv(folder / f"{name}.csv").score for name in ("ours", "loop"))
    np.testing.assert_allclose(ours, loop, atol=1e-3)
    best = max(rates[2], rates[8], key=np.median)
    what = f"Variants scored with `{recipe}`"
    return Row(what, "variants/s", rates["ours"], "A plain batched loop", best, at_least(1.5))


def peak(verb, *files):
    logging.getLogger("orchestra").addHandler(logging.NullHandler())
    verb(*files)
    return peak_mb()


def rows(quick):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for recipe in VARIANTS:
            yield speed(recipe, folder, quick)
        run, bases = trained("demo", folder, TINY), 20_000 if quick else 210_000
        scores, tracks = [], []
        for times in 1, 10:
            fasta, vcf = inputs(folder, times * bases, times * bases // 30)
            scores.append(in_fresh_process(peak, score, run, fasta, vcf, folder / "out.vcf.gz"))
            tracks.append(in_fresh_process(peak, track, run, fasta, "all", folder / "out.parquet"))
        for name, (usual, large), beside in (
            ("score", scores, f"{bases // 30:,} variants"),
            ("track", tracks, f"{bases:,} bases"),
        ):
            what = f"Memory of `genome {name}`, at ten times the input"
            yield Row(what, "MB", [large], beside, [usual], at_most(1.1))
