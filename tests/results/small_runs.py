"""Tiny runs of every built-in model, on inputs whose items differ in length."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet

import orchestra
from tests.audio import sounds
from tests.expression import matrices
from tests.pileup.simulate import write_region

HERE = {"cluster.address": "none"}
_GENOME = {"data.length": 32, "model.width": 8, "model.layers": 2, "model.filter_width": 8}
_AUDIO = {"data.length": 20, "data.bins": 8, "model.width": 8, "data.normalize": "dataset"}
_WAVEFORM = {"data.length": 4000, "model.width": 8, "model.layers": 1, "model.codes": 8}
_WAVEFORM |= {"model.heads": 2, "objective.mask_span": 3, "objective.negatives": 5}
_CELLS = {"data.min_genes": 5, "model.width": 8, "model.layers": 1, "data.obs": []}
_PILEUP = {"model.width": 4, "model.linear_width": 8, "data.valid_contigs": ["chr2"]}
MODELS = {
    "hyenadna": ("demo", _GENOME),
    "caduceus-ps": ("demo", _GENOME | {"model.architecture": "caduceus-ps"}),
    "caduceus-ph": ("demo", _GENOME | {"model.architecture": "caduceus-ph"}),
    "llama": ("demo", _GENOME | {"model.architecture": "llama", "model.heads": 2}),
    "encoder": ("demo", _GENOME | {"model.architecture": "encoder", "model.heads": 2}),
    "wav2vec2": ("wav2vec2", _WAVEFORM),
    "bert-v2": ("demo-expression", _CELLS | {"data.length": 32, "data.end_tokens": True}),
    "apc": ("demo-audio", _AUDIO),
    "vq-apc": ("demo-audio", _AUDIO | {"model.codes": 4}),
    "bert": ("demo-expression", _CELLS | {"data.length": 32}),
    "performer": (
        "demo-expression",
        _CELLS | {"data.encoding": "bins", "data.length": None, "model.head_width": 4},
    ),
    "pepper": ("pepper", _PILEUP),
}


@dataclass(frozen=True)
class SmallRun:
    path: str
    input: Path
    summary: dict


def bases(count, seed=0):
    return "".join(np.random.default_rng([seed, count]).choice(list("ACGT"), count))


def fasta(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f">{name}\n{sequence}\n" for name, sequence in records))
    return path


def cells():
    return matrices.random_counts(60, 40)


def train(name, folder):
    recipe, own = MODELS[name]
    path = _input(recipe, folder)
    settings = {
        "data.path": path,
        "data.valid_fraction": 0.3,
        "run.storage": folder / "runs",
        "train.steps": 4,
        "train.batch_size": 4,
        "optim.warmup": 0,
        "eval.every": 2,
        "cluster.workers": 1,
    }
    run = orchestra.pretrain(recipe, HERE | settings | own)
    return SmallRun(run.path, path, run.summary)


def _input(recipe, folder):
    if recipe == "demo":
        sizes = (300, 1, 7, 32, 33, 90, 250)
        return fasta(folder / "genome.fa", [(f"c{size}", bases(size)) for size in sizes])
    if recipe in ("demo-audio", "wav2vec2"):
        for number, seconds in enumerate((0.5, 0.03, 0.21, 0.9, 0.12, 0.4)):
            sounds.save(folder / f"audio/{number}.wav", sounds.speech(seconds, number))
        return folder / "audio"
    if recipe == "demo-expression":
        return matrices.h5ad(folder / "cells.h5ad", cells(), obs={"kind": ["a", "b", "c"] * 20})
    for contig in ("chr1", "chr2"):
        write_region(folder / "images.hdf5", contig, 0, 15)
    return folder / "images.hdf5"


def embedded(run, path, out, settings=None, **options):
    """The rows that `embed` writes."""
    orchestra.embed(getattr(run, "path", run), path, out, HERE | (settings or {}), **options)
    return pyarrow.parquet.read_table(out).to_pylist()


def vectors(rows):
    return np.array([row["embedding"] for row in rows])


def column(rows, *names):
    return [tuple(row[name] for name in names) if names[1:] else row[names[0]] for row in rows]
