"""The stretches that a track covers: `all`, a region such as chr1:1,001-2,000, or a BED file's."""

import logging
import os
import re
from typing import NamedTuple

from orchestra import InputError, InputFile, find_files
from orchestra.workloads.genome.bed import listed_intervals, position
from orchestra.workloads.genome.reference import Reference

logger = logging.getLogger(__name__)
ALL = "all"
_REGION = re.compile(r"(.+):\s*([\d,]+)(?:\s*(?:[-–]|\.\.)\s*([\d,]+))?")


class Region(NamedTuple):
    contig: int
    start: int
    """From 0."""
    end: int


def regions_file(given: str) -> InputFile | None:
    if not (os.path.isfile(given) or re.search(r"(?i)/|\.(bed|[ct]sv|txt|gz)$", given)):
        return None
    return one_file(given, "BED")


def one_file(path: str | os.PathLike[str], kind: str) -> InputFile:
    files = find_files(path, key=f"the {kind}")
    if len(files) > 1:
        raise InputError(f"{path} is {len(files):,} files. Name one {kind} file.")
    return files[0]


def find_regions(given: InputFile | str, reference: Reference) -> list[Region]:
    """In the FASTA's order, and merged where they touch."""
    listed = _named(given, reference) if isinstance(given, str) else _listed(given, reference)
    merged: list[Region] = []
    for region in sorted(region for region in listed if region.start < region.end):
        if merged and merged[-1].contig == region.contig and region.start <= merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, region.end))
        else:
            merged.append(region)
    if not merged:
        raise InputError(f"{given} covers no base. Give regions that end after they start.")
    return merged


def _named(given: str, reference: Reference) -> list[Region]:
    lengths = reference.lengths
    if (contig := reference.find(given)) is not None:
        return [Region(contig, 0, lengths[contig])]
    if given.lower() == ALL:
        contigs = set(map(reference.find, reference.names))
        return [Region(contig, 0, lengths[contig]) for contig in contigs if contig is not None]
    match = _REGION.fullmatch(given.strip())
    if not match and reference.find(given.rpartition(":")[0]) is not None:
        raise InputError(f"{given} is not a region. Write NAME:FIRST-LAST, with both in digits.")
    if not match or (contig := reference.find(match[1])) is None:
        raise InputError(
            f"{reference.file} has no contig {match[1] if match else given!r}; its first is "
            f"{reference.names[0]!r}. Give NAME, NAME:FIRST-LAST, a BED file, or `{ALL}`."
        )
    first = position(match[2]) or 0
    last = (position(match[3]) or 0) if match[3] else lengths[contig]
    if not 1 <= first <= last <= lengths[contig]:
        raise InputError(
            f"{given} is not within {match[1]}:1-{lengths[contig]:,}. Give the first and the last "
            "base, counted from 1."
        )
    return [Region(contig, first - 1, last)]


def _listed(file: InputFile, reference: Reference) -> list[Region]:
    regions, absent = [], []
    for interval in listed_intervals(file):
        if (contig := reference.find(interval.contig)) is None:
            absent.append(interval)
        elif interval.end > (length := reference.lengths[contig]):
            raise InputError(
                f"{file}, line {interval.line}: it ends at {interval.end:,}, but in "
                f"{reference.file} that contig ends at {length:,}. Give the regions' own assembly."
            )
        else:
            regions.append(Region(contig, interval.start, interval.end))
    if absent:
        first = absent[0]
        problem = f"{file}, line {first.line}: {reference.file} has no contig {first.contig!r}"
        if not regions:
            raise InputError(f"{problem}, nor any other of these. Give the regions' own assembly.")
        logger.warning(f"{problem}. {len(absent):,} regions on such contigs are left out.")
    return regions
