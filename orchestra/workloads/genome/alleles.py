"""What each ALT allele of a record is: a substitution to score, or a reason not to."""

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


class Substitution(NamedTuple):
    contig: int
    position: int
    """From 0."""
    alt: str


def alleles(record: Record, reference: Reference) -> list[Substitution | str]:
    """One entry for each ALT."""
    contig = reference.find(record.chrom)
    if contig is None:
        return ["contig not in the FASTA"] * len(record.alts)
    ref, start, length = as_dna(record.ref), record.pos - 1, reference.lengths[contig]
    if start < 0 or (start == length and ref == "N"):  # How VCF places a telomere.
        return ["outside the contig"] * len(record.alts)
    if ref == "-":
        return ["insertion or deletion"] * len(record.alts)
    if start + len(ref) > length:
        return [PAST_END] * len(record.alts)
    actual, alts = reference.letters(contig, start, start + len(ref)), map(as_dna, record.alts)
    if actual != ref and not all(map(_may_be_same, ref, actual)):
        return [SWAPPED if alt == actual else MISMATCH for alt in alts]
    return [_allele(contig, start, ref, alt, actual) for alt in alts]


def contradiction(record: Record, reference: Reference) -> str:
    """What the genome has in place of a REF that it contradicts."""
    contig, start = reference.find(record.chrom) or 0, record.pos - 1
    claim = f"REF is {_brief(record.ref)} at {record.chrom}:{record.pos}"
    if start + len(record.ref) > (length := reference.lengths[contig]):
        return f"{claim}, but in {reference.file} that contig ends at {length:,}"
    actual = reference.letters(contig, start, start + len(record.ref))
    return f"{claim}, but {reference.file} has {_brief(actual)} there"


def _allele(contig: int, start: int, ref: str, alt: str, actual: str) -> Substitution | str:
    if alt in ("", "."):
        return "no ALT allele"
    if alt == "*":
        return "overlapping deletion"
    if alt == "-":
        return "insertion or deletion"
    if not _LETTERS.fullmatch(alt):
        return "symbolic allele" if _SYMBOLIC.fullmatch(alt) else "unreadable ALT"
    if len(alt) != len(ref):
        return "insertion or deletion"
    # Beside a deletion, a substitution is written with the deletion's longer REF.
    changed = [offset for offset, base in enumerate(alt) if base != ref[offset]]
    if len(changed) != 1:
        return "several bases change" if changed else "ALT equals REF"
    (offset,) = changed
    if any(letters[offset] not in _BASES for letters in (ref, alt, actual)):
        return "ambiguous base"
    return Substitution(contig, start + offset, alt[offset])


def _may_be_same(first: str, second: str) -> bool:
    return not set(_CODES.get(first, _BASES)).isdisjoint(_CODES.get(second, _BASES))


def _brief(letters: str) -> str:
    return letters if len(letters) <= 30 else f"{letters[:30]}..."
