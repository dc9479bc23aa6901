"""Scoring the variants of a VCF file with a genome model."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import xxhash

from orchestra import InputError, Workload
from orchestra.workloads.genome import alleles
from orchestra.workloads.genome.applying import Applied, Where, model_files
from orchestra.workloads.genome.indexed import changed
from orchestra.workloads.genome.info import Carried
from orchestra.workloads.genome.reference import open_reference
from orchestra.workloads.genome.regions import one_file
from orchestra.workloads.genome.score_table import (
    Scored,
    is_table_name,
    require_table_name,
    write_table,
)
from orchestra.workloads.genome.score_vcf import is_vcf_name, require_vcf_output, write_vcf
from orchestra.workloads.genome.vcf import Record, Variants, read_vcf
from orchestra.workloads.genome.windows import Windows

logger = logging.getLogger(__name__)

_MOST_CONTRADICTED = 0.25
"""The wrong assembly contradicts three records in four."""


@dataclass(frozen=True)
class Scores:
    """What `score` wrote, counted in ALT alleles."""

    path: str
    window: int
    scored: int
    skipped: dict[str, int]
    """By reason."""


@dataclass
class _Survey:
    rows: int = 0
    contigs: dict[str, None] = field(default_factory=dict)
    changes: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)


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
    both_strands: bool = False,
    info: str | Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> Scores:
    """Write ln P(ALT) - ln P(REF) for each ALT allele of `vcf`, or why there is none.

    `path` is a run, an export or a release. `window` defaults to its `data.length`. A table also
    gets the INFO fields in `info`. After an interruption, the same call goes on.
    """
    from orchestra.workloads.genome.likelihood import masked_terms, pair_terms

    model = Applied.of(path, settings, checkpoint, workload, window, batch_size, device)
    fasta_file, vcf_file, out = one_file(fasta, "FASTA"), one_file(vcf, "VCF"), os.fspath(out)
    names = (
        name.strip()
        for one in ([info] if isinstance(info, str) else info)
        for name in one.split(",")
    )
    reasons: Counter[str | None] = Counter()
    # A table in a run's directory is an earlier result, not one of the run's own files.
    own = [] if is_table_name(out) or is_vcf_name(out) else model_files(path)
    with model.job.output(out, [fasta_file, vcf_file, *own]) as unfinished:
        variants = Variants(vcf_file)
        if is_vcf_name(out):
            require_vcf_output(out, variants)
        else:
            require_table_name(out)
        next(iter(variants), None)  # A wrong file is refused before a long scan.
        carried = Carried(variants, list(filter(None, names)))
        with open_reference(fasta_file) as reference:
            windows = Windows(reference, model.window, model.kind.is_causal, both_strands)
            survey = _survey(variants, carried, windows)
            changes = (one for record in read_vcf(vcf_file) for one in _changes(record, windows))
            terms = model.job.map(
                pair_terms if windows.is_causal else partial(masked_terms, model.kind),
                (row for one in changes if not isinstance(one, str) for row in windows.rows(one)),
                survey.rows,
                identity=(
                    reference.identity(),
                    survey.changes.digest(),
                    model.window,
                    both_strands,
                ),
                batch_size=model.batch_size,
                label="Scoring",
            )
            records = _scored(variants, windows, terms, survey, reasons)
            if is_vcf_name(out):
                write_vcf(records, variants, survey.contigs, unfinished, out)
            else:
                write_table(records, carried, unfinished, out)
    skipped = {reason: count for reason, count in reasons.most_common() if reason}
    return Scores(out, model.window, reasons[None], skipped)


def _changes(record: Record, windows: Windows) -> list[alleles.Change | str]:
    return [
        one if isinstance(one, str) or windows.fits(one) else "longer than half the window"
        for one in alleles.alleles(record, windows.reference)
    ]


def _survey(variants: Variants, carried: Carried, windows: Windows) -> _Survey:
    """A quick first pass, so that no bad line waits behind hours of scoring."""
    vcf, reference, survey = variants.file, windows.reference, _Survey()
    matched = wrong = 0
    first, example = None, ""
    for record, cells in variants:
        carried.of(record, cells)
        for one in (found := _changes(record, windows)):
            if not isinstance(one, str):
                survey.rows += windows.strands * windows.count(one)
                survey.changes.update(repr(one).encode())
        survey.contigs[record.chrom] = None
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
    carried.require_found()
    return survey


def _scored(
    variants: Variants,
    windows: Windows,
    terms: Iterator[Any],
    survey: _Survey,
    reasons: Counter[str | None],
) -> Iterator[Scored]:
    seen = xxhash.xxh3_128()

    def total(change: alleles.Change) -> float | str:
        seen.update(repr(change).encode())
        own = islice(terms, windows.strands * windows.count(change))
        value = sum(float(term[0]) for term in own) / windows.strands
        return round(value, 7) if math.isfinite(value) else "the model's output is not finite"

    for record, cells in variants:
        scores = [one if isinstance(one, str) else total(one) for one in _changes(record, windows)]
        reasons.update(one if isinstance(one, str) else None for one in scores)
        yield Scored(record, cells, scores)
    if seen.digest() != survey.changes.digest():
        raise changed(variants.file)
