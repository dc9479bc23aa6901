"""Scoring the substitutions of a VCF file with a genome model."""

from __future__ import annotations

import logging
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import orchestra
from orchestra import ConfigError, InputError, InputFile, StorageError, Workload
from orchestra.workloads.genome.score_table import (
    ScoreRow,
    is_table_name,
    require_table_name,
    write_table,
)
from orchestra.workloads.genome.vcf import Record, read_vcf
from orchestra.workloads.genome.workload import Genome

if TYPE_CHECKING:
    import torch

    from orchestra.workloads.genome.alleles import Substitution
    from orchestra.workloads.genome.likelihood import Scorer
    from orchestra.workloads.genome.reference import Reference

    Batch = list[tuple[Record, list[Substitution | str]]]

logger = logging.getLogger(__name__)

DEVICES = ("auto", "cpu", "cuda")
_BATCH_BASES = {"cpu": 1 << 13, "cuda": 1 << 18}
_MAX_BATCH_RECORDS = 10_000
_NOTICE_EVERY_S = 10.0
_MOST_CONTRADICTED = 0.25
"""The wrong assembly contradicts three records in four."""

Where = str | os.PathLike[str]


@dataclass(frozen=True)
class Scores:
    """What `score` wrote, counted in ALT alleles."""

    path: str
    window: int
    scored: int
    skipped: dict[str, int]
    """By reason."""


def score(
    path: Where,
    fasta: Where,
    vcf: Where,
    out: Where,
    *,
    checkpoint: str | int = "last",
    window: int | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    workload: Workload | type[Workload] | str | None = None,
) -> Scores:
    """Write a row for each ALT allele of `vcf`, with ln P(ALT) - ln P(REF) or why there is none.

    `path` is a run, an export or a release. `window` defaults to its `data.length`.
    """
    from orchestra.workloads.genome.likelihood import Scorer
    from orchestra.workloads.genome.reference import open_reference

    genome = orchestra.load_workload(path, workload=workload)
    if not isinstance(genome, Genome):
        raise InputError(
            f"{path} holds no genome model that predicts bases. Give one that was pretrained on "
            "DNA, and not fine-tuned."
        )
    fasta_file, vcf_file, out = _one_file(fasta, "FASTA"), _one_file(vcf, "VCF"), os.fspath(out)
    model, chosen = orchestra.load(path, checkpoint=checkpoint, workload=genome), _device(device)
    window = _window(genome.config.data.length if window is None else window, model)
    if batch_size is None:
        batch_size = max(1, _BATCH_BASES[chosen.type] // window)
    if batch_size < 1:
        raise ConfigError(f"A batch size of {batch_size} is not allowed: it must be at least 1.")
    scorer = Scorer(model, genome.config.model, window, chosen)
    reasons: Counter[str | None] = Counter()
    # A table in a run's directory is an earlier result, not one of the run's own files.
    own = [] if is_table_name(out) or str(path).lower().startswith("hf://") else [path]
    with orchestra.output_file(out, [fasta_file, vcf_file, *own]) as unfinished:
        require_table_name(out)
        next(read_vcf(vcf_file), None)  # A wrong file is refused before a long scan.
        with open_reference(fasta_file) as reference:
            total = _check_records(vcf_file, reference)
            rows = _rows(_batches(vcf_file, reference, batch_size), scorer, reference)
            try:
                write_table(_counted(rows, reasons, total), unfinished, out)
            except OSError as error:
                raise StorageError(f"Cannot write {out}: {error}. Check its disk.") from None
    skipped = {reason: count for reason, count in reasons.most_common() if reason}
    return Scores(out, window, reasons[None], skipped)


def _one_file(path: Where, kind: str) -> InputFile:
    files = orchestra.find_files(path, key=f"the {kind}")
    if len(files) > 1:
        raise InputError(f"{path} is {len(files):,} files. Name one {kind} file.")
    return files[0]


def _device(name: str) -> torch.device:
    import torch

    if name not in DEVICES:
        raise ConfigError(f"There is no device '{name}'. Choose one of {', '.join(DEVICES)}.")
    if name == "cuda" and not torch.cuda.is_available():
        raise ConfigError("torch sees no GPU here. Choose the device auto or cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _window(window: int, model: torch.nn.Module) -> int:
    limit = getattr(model, "max_length", math.inf)
    if not 2 <= window <= limit:
        need = "at least 2" if window < 2 else f"at most {limit:,} (model.max_length)"
        raise ConfigError(f"A window of {window:,} bases is not allowed: it must be {need}.")
    return window


def _check_records(vcf: InputFile, reference: Reference) -> int:
    """A quick first pass, so that no bad line waits behind hours of scoring. Counts the rows."""
    from orchestra.workloads.genome import alleles

    total = matched = wrong = 0
    first, example = None, ""
    for record in read_vcf(vcf):
        total += len(found := alleles.alleles(record, reference))
        matched += reference.find(record.chrom) is not None
        first = first or record
        if found[0] in (alleles.MISMATCH, alleles.SWAPPED, alleles.PAST_END):
            wrong += 1
            example = example or f"line {record.line}: {alleles.contradiction(record, reference)}"
    problem = f"{vcf}, {example}. The FASTA contradicts {wrong:,} of {matched:,} records"
    if wrong > _MOST_CONTRADICTED * matched and wrong >= min(2, matched):
        raise InputError(
            f"{problem}. Give the assembly that the variants were called on; POS counts from 1."
        )
    if wrong:
        logger.warning(f"{problem}, which get a reason and no score.")
    if first and not matched:
        raise InputError(
            f"{vcf}, line {first.line}: {reference.file} has no contig {first.chrom!r}, nor any "
            f"other of the VCF's; its first is {reference.names[0]!r}. Give the assembly that the "
            "variants were called on, or rename them with `bcftools annotate --rename-chrs`."
        )
    return total


def _batches(vcf: InputFile, reference: Reference, size: int) -> Iterator[Batch]:
    from orchestra.workloads.genome.alleles import alleles

    batch: Batch = []
    sites = 0
    for record in read_vcf(vcf):
        found = alleles(record, reference)
        batch.append((record, found))
        sites += len({one.position for one in found if not isinstance(one, str)})
        if sites >= size or len(batch) >= _MAX_BATCH_RECORDS:
            yield batch
            batch, sites = [], 0
    yield batch


def _rows(batches: Iterable[Batch], scorer: Scorer, reference: Reference) -> Iterator[ScoreRow]:
    for batch in batches:
        wanted = (one for _, found in batch for one in found if not isinstance(one, str))
        scores = scorer.score(wanted, reference)
        for record, found in batch:
            for alt, one in zip(record.alts, found, strict=True):
                given = (record.chrom, record.pos, record.id, record.ref, alt)
                if isinstance(one, str):
                    yield ScoreRow(*given, None, one)
                elif math.isfinite(scores[one]):
                    yield ScoreRow(*given, round(scores[one], 7), None)
                else:
                    yield ScoreRow(*given, None, "the model's output is not finite")


def _counted(
    rows: Iterable[ScoreRow], reasons: Counter[str | None], total: int
) -> Iterator[ScoreRow]:
    told = time.monotonic()
    for done, row in enumerate(rows, 1):
        reasons[row.reason] += 1
        yield row
        if time.monotonic() - told > _NOTICE_EVERY_S:
            told = time.monotonic()
            logger.info(f"Scoring: {done:,} of {total:,} alleles")
