"""Sampling sequences from a causal genome model into a FASTA file."""

from __future__ import annotations

import gzip
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import orchestra
from orchestra import ConfigError, InputError, StorageError, Workload
from orchestra.workloads.genome.applying import as_genome, require_at_least, require_device
from orchestra.workloads.genome.tokens import VOCABULARY, tokens_of
from orchestra.workloads.genome.workload import Genome
from orchestra.workloads.genome.writing import existing

if TYPE_CHECKING:
    from orchestra.workloads.genome.sampling import Sampler

logger = logging.getLogger(__name__)

_SUFFIXES = tuple(
    f".{kind}{packing}" for kind in ("fa", "fasta", "fna", "fas", "fsa") for packing in ("", ".gz")
)
_LINE = 60
_LETTERS = bytes.maketrans(
    bytes(range(len(VOCABULARY))), "".join(name[-1] for name in VOCABULARY).encode()
)
_CACHED_VALUES = {"cpu": 1 << 24, "cuda": 1 << 28}
"""Positions times channels times layers, for the samples that are drawn at once."""
_BATCH_BASES = 1 << 26
_NOTICE_EVERY_S = 10.0


@dataclass(frozen=True)
class Generated:
    """What `generate` wrote."""

    path: str
    sequences: int
    length: int
    """Of each, with the prompt."""
    window: int
    seed: int


def generate(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    length: int,
    prompt: str = "",
    count: int = 1,
    seed: int = 0,
    temperature: float = 1.0,
    top_k: int | None = None,
    checkpoint: str | int = "last",
    window: int | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    workload: Workload | type[Workload] | str | None = None,
) -> Generated:
    """Write `count` sequences to a FASTA file: each is the `prompt`, then `length` new bases.

    `path` is a run, an export or a release. `window` defaults to its `data.length`.
    At `temperature` 0 each base is the likeliest one.
    """
    import torch

    from orchestra.workloads.genome.sampling import Sampler

    out, prompt = os.fspath(out), "".join(prompt.split())
    require_at_least(length=(length, 1), count=(count, 1), seed=(seed, 0), top_k=(top_k, 1))
    require_at_least(temperature=(temperature, 0), window=(window, 2), batch_size=(batch_size, 1))
    given = tokens_of(prompt, "The prompt")
    if not out.lower().endswith(_SUFFIXES):
        raise ConfigError(f"{out} is no name for a FASTA file. End it in .fa, .fasta or .fa.gz.")
    _require_replaceable(out)
    genome = _causal_genome(path, workload)
    require_device(device, is_here=True)
    chosen = torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")
    window = window or genome.config.data.length
    if len(given) >= window:
        logger.warning(f"The model sees only the prompt's last {window - 1:,} bases.")
    # A cache is as long as its window, which a short sample does not fill.
    reach, sizes = min(window, max(2, len(given) + length)), genome.config.model
    values = reach * sizes.width * sizes.layers
    size = batch_size or max(1, min(_CACHED_VALUES[chosen.type] // values, _BATCH_BASES // length))
    model = orchestra.load(path, checkpoint=checkpoint, workload=genome).to(chosen)
    sampler = Sampler(model, chosen, reach, temperature, top_k or 4)
    about = f"prompt_length={len(given)} seed={seed} temperature={temperature:g} top_k={top_k or 4}"
    opened = gzip.open if out.lower().endswith(".gz") else open
    try:
        with orchestra.output_file(out) as unfinished, opened(unfinished, "wb") as file:
            for number, new in enumerate(_samples(sampler, given, length, count, seed, size), 1):
                bases = prompt.replace("U", "T").replace("u", "t").encode() + new
                file.write(f">sample_{number} {about}\n".encode())
                file.writelines(
                    bases[at : at + _LINE] + b"\n" for at in range(0, len(bases), _LINE)
                )
    except OSError as error:
        raise StorageError(f"Cannot write {out}: {error}. Check its disk.") from None
    except (MemoryError, torch.OutOfMemoryError):
        raise ConfigError(
            "Out of memory. Lower the length, the batch size or the window."
        ) from None
    return Generated(out, count, len(given) + length, window, seed)


def _samples(
    sampler: Sampler, prompt: bytes, length: int, count: int, seed: int, size: int
) -> Iterator[bytes]:
    import numpy as np

    told = time.monotonic()
    for first in range(0, count, size):
        randoms = [np.random.default_rng([seed, n]) for n in range(first, min(first + size, count))]
        drawn = np.empty((len(randoms), length), np.uint8)
        for at, tokens in enumerate(islice(sampler.bases(list(prompt), randoms), length)):
            drawn[:, at] = tokens
            if time.monotonic() - told > _NOTICE_EVERY_S:
                told, done = time.monotonic(), first * length + at * len(randoms)
                logger.info(f"Generating: {done:,} of {count * length:,} bases")
        yield from (row.tobytes().translate(_LETTERS) for row in drawn)


def _causal_genome(
    path: str | os.PathLike[str], workload: Workload | type[Workload] | str | None
) -> Genome:
    genome = as_genome(path, orchestra.load_workload(path, workload=workload))
    if not genome.config.model.is_causal:
        raise InputError(
            f"{path} is a masked model ({genome.config.model.architecture}), which does not "
            "predict the next base. Give one of the recipe hyenadna or genome-llama."
        )
    return genome


def _require_replaceable(out: str) -> None:
    """`score` and `track` take a genome where this takes its output."""
    start = next(file.chunks(), b"") if (file := existing(out)) else b""
    if start and not start.startswith(b">sample_1 prompt_length="):
        raise InputError(
            f"{out} exists, and only earlier samples are replaced. Give the output another name."
        )
