"""Streaming the first five columns of a VCF file, or a table that names them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestra import InputError, InputFile, Table
from orchestra.workloads.genome.bed import CONTIG, position

MAX_LINE_BYTES = 1 << 28
"""A line may hold a whole cohort's genotypes."""
_COLUMNS = {
    "CHROM": CONTIG,
    "POS": (r"pos(ition)?|bp|start_position|base_pair_location",),
    "ID": (r"id|rs_?id|snp|variant_?id", "name"),
    "REF": (r"ref(erence)?(_?allele)?",),
    "ALT": (r"alt(ernate|ernative)?(_?allele)?|tumor_seq_allele2",),
}
_FORM = (
    "A record begins with CHROM, POS, ID, REF and ALT, with tabs between; "
    "any other table needs a header that names chrom, pos, ref and alt."
)
_POSITION = re.compile(r"[0-9]{1,18}")
_REFERENCE = re.compile(r"[ACGTUNRYSWKMBDHV]+", re.IGNORECASE)
_OTHER_FORMATS = {
    b"BCF\x02": "BCF. Convert it with `bcftools view -O z`",
    b">": "FASTA, not VCF. The FASTA comes first, then the VCF",
    b"##gff": "GFF, not VCF. Give a file of variants",
}


class Record(NamedTuple):
    line: int
    chrom: str
    pos: int
    """From 1."""
    id: str
    ref: str
    alts: list[str]


def read_vcf(file: InputFile) -> Iterator[Record]:
    beginning = next(filter(None, map(bytes.lstrip, file.chunks())), b"")
    for start, kind in _OTHER_FORMATS.items():
        if beginning.startswith(start):
            raise InputError(f"{file} is {kind}.")
    if not beginning:
        raise InputError(f"{file} is empty. Give a VCF file.")
    if not beginning.startswith(b"##fileformat"):
        table = Table(file, _COLUMNS, max_bytes=MAX_LINE_BYTES)
        if table.columns.keys() >= _COLUMNS.keys() - {"ID"}:
            table.report(at := table.columns, "positions counted from 1")
            for number, cells in table:
                fields = [cells[at[name]] if name in at else "." for name in _COLUMNS]
                yield _record(
                    file,
                    number,
                    [fields[0], str(position(fields[1]) or fields[1]), *fields[2:]],
                    gaps=True,
                )
            return
    for number, line in enumerate(map(str.lstrip, file.lines(max_bytes=MAX_LINE_BYTES)), 1):
        if not line:
            continue
        fields = _fields(line)
        if fields[0].lstrip("#").upper() == "CHROM":
            if [field.upper() for field in fields[1:]] != list(_COLUMNS)[1:]:
                raise InputError(f"{file}, line {number}: these are not a VCF's columns. {_FORM}")
        elif not fields[0].startswith("#"):
            yield _record(file, number, fields)


def _fields(line: str) -> list[str]:
    count = len(_COLUMNS)
    fields = line.split("\t", count)
    if len(fields) < count or " " in fields[0].strip():  # Pasting turns tabs into spaces.
        fields = line.split(None, count)
    # A spreadsheet quotes what holds a comma.
    return [field.strip().strip('"') for field in fields[:count]]


def _record(file: InputFile, number: int, fields: list[str], gaps: bool = False) -> Record:
    """With `gaps`, an insertion's REF may be `-`."""
    place = f"{file}, line {number}"
    if len(fields) < len(_COLUMNS):
        raise InputError(
            f"{place}: cannot read {' '.join(fields)[:80]!r}. {_FORM} Other lines begin with #."
        )
    chrom, pos, name, ref, alt = fields
    if not _POSITION.fullmatch(pos):
        raise InputError(
            f"{place}: POS is {pos[:40]!r}, not a position in plain digits. {_FORM} "
            "Other lines begin with #."
        )
    if not _REFERENCE.fullmatch(ref) and not (gaps and ref == "-"):
        raise InputError(f"{place}: REF is {ref[:40]!r}, not one or more bases. {_FORM}")
    return Record(number, chrom, int(pos), name, ref, [one.strip() for one in alt.split(",")])
