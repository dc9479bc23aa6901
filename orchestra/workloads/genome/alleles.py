"""What each ALT allele of a record is: a change to score, or a reason not to."""

import re
from typing import NamedTuple

from orchestra.workloads.genome.reference import Reference, as_dna
from orchestra.workloads.genome.vcf import Record

MISMATCH = "REF differs from the FASTA"
SWAPPED = "REF differs from the FASTA, which has ALT"
PAST_END = "REF passes the end of the contig"

_BASES = "ACGT"
_CODES = {"R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC"}
_CODES |= {"B": "CGT", "D": "AGT", "H": "ACT", "V": "ACG"} | {base: base for base in _BASES}
_LETTERS = re.compile(r"[ACGTNRYSWKMBDHV]+")
_SYMBOLIC = re.compile(r"<.*>|.*[\[\]].*|\..+|.+\.")
_SHIFT = 64


class Change(NamedTuple):
    """In the one form that all ways to write it share: no base to spare, and leftmost."""

    contig: int
    start: int
    """From 0."""
    ref: str
    alt: str

    @property
    def size(self) -> int:
        return max(len(self.ref), len(self.alt))


def alleles(record: Record, reference: Reference) -> list[Change | str]:
    """One entry for each ALT."""
    contig = reference.find(record.chrom)
    if contig is None:
        return ["contig not in the FASTA"] * len(record.alts)
    ref, start, length = as_dna(record.ref), record.pos - 1, reference.lengths[contig]
    if ref == "-":  # As in MAF and ANNOVAR, the insertion follows POS.
        ref, start = "", record.pos
    if start < 0 or (start == length and ref == "N"):  # How VCF places a telomere.
        return ["outside the contig"] * len(record.alts)
    if start + len(ref) > length:
        return [PAST_END] * len(record.alts)
    actual, alts = reference.letters(contig, start, start + len(ref)), map(as_dna, record.alts)
    if actual != ref and not all(map(_may_be_same, ref, actual)):
        return [SWAPPED if alt == actual else MISMATCH for alt in alts]
    found = (_allele(contig, start, ref, alt, actual) for alt in alts)
    return [one if isinstance(one, str) else _leftmost(one, reference) for one in found]


def contradiction(record: Record, reference: Reference) -> str:
    """What the genome has in place of a REF that it contradicts."""
    contig, start = reference.find(record.chrom) or 0, record.pos - 1
    claim = f"REF is {_brief(record.ref)} at {record.chrom}:{record.pos}"
    if start + len(record.ref) > (length := reference.lengths[contig]):
        return f"{claim}, but in {reference.file} that contig ends at {length:,}"
    actual = reference.letters(contig, start, start + len(record.ref))
    return f"{claim}, but {reference.file} has {_brief(actual)} there"


def _allele(contig: int, start: int, ref: str, alt: str, actual: str) -> Change | str:
    if alt in ("", "."):
        return "no ALT allele"
    if alt == "*":
        return "overlapping deletion"
    if alt == "-":
        alt = ""
    elif not _LETTERS.fullmatch(alt):
        return "symbolic allele" if _SYMBOLIC.fullmatch(alt) else "unreadable ALT"
    if alt == ref:
        return "ALT equals REF"
    after = _shared(ref[::-1], alt[::-1])
    ref, alt = ref[: len(ref) - after], alt[: len(alt) - after]
    before = _shared(ref, alt)
    if not {*ref[before:], *alt[before:], *actual[before : len(ref)]} <= {*_BASES}:
        return "ambiguous base"
    return Change(contig, start + before, ref[before:], alt[before:])


def _leftmost(change: Change, reference: Reference) -> Change:
    """Within a repeat, an insertion or a deletion gives the same sequence at several places."""
    contig, start, ref, alt = change
    if ref and alt:
        return change
    bases, moved = ref or alt, _SHIFT
    while moved == _SHIFT:
        before = reference.letters(contig, max(0, start - _SHIFT), start)
        backwards = (before + bases)[::-1]
        moved = _shared(before[::-1], backwards)
        start, bases = start - moved, backwards[moved : moved + len(bases)][::-1]
    return Change(contig, start, ref and bases, alt and bases)


def _shared(first: str, second: str) -> int:
    """The length of their common beginning."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _may_be_same(first: str, second: str) -> bool:
    return not set(_CODES.get(first, _BASES)).isdisjoint(_CODES.get(second, _BASES))


def _brief(letters: str) -> str:
    return letters if len(letters) <= 30 else f"{letters[:30]}..."
