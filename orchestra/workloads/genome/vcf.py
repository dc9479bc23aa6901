"""Streaming the records of a VCF file, or of a table that names its first columns."""

import csv
import re
from collections.abc import Iterator
from itertools import takewhile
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
FIXED = (*_COLUMNS, "QUAL", "FILTER", "INFO")
_FORM = (
    "A record begins with CHROM, POS, ID, REF and ALT, with tabs between; "
    "any other table needs a header that names chrom, pos, ref and alt."
)
_POSITION = re.compile(r"[0-9]{1,18}")
_REFERENCE = re.compile(r"[ACGTUNRYSWKMBDHV]+", re.IGNORECASE)
_OTHER_FORMATS = {
    b"BCF\x02": "BCF. Convert it with `bcftools view -O z`",
    b">": "FASTA, not VCF. The FASTA comes first, then the VCF",
    b"PAR1": "Parquet. Save it as CSV or TSV",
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


class Variants:
    """Iterate for each record with its cells. Those of a VCF's samples are left as one."""

    def __init__(self, file: InputFile) -> None:
        beginning = next(filter(None, map(bytes.lstrip, file.chunks())), b"")
        for start, kind in _OTHER_FORMATS.items():
            if beginning.startswith(start):
                raise InputError(f"{file} is {kind}.")
        if not beginning:
            raise InputError(f"{file} is empty. Give a VCF file.")
        self.file, self._table = file, None
        self.other_samples = 0
        """The line of a further header that has them, once the records have been read."""
        if not beginning.startswith(b"##fileformat"):
            table = Table(file, _COLUMNS, max_bytes=MAX_LINE_BYTES)
            self._table = table if table.columns.keys() >= _COLUMNS.keys() - {"ID"} else None
        lines = (line for _, line in self._lines())
        top = list(takewhile(lambda line: line.lstrip('"').startswith("#"), lines))
        self.meta = [_unquoted(line) for line in top if line.lstrip('"').startswith("##")]
        """The lines that begin with ##."""
        headers = (cells for cells in map(_cells, top) if _is_header(cells))
        self.header = self._table.header if self._table else next(headers, [])
        named = tuple(cell.lstrip("#") for cell in self.header[: len(FIXED)])
        self.is_vcf = not self._table or named == FIXED[: max(len(named), len(_COLUMNS))]

    def __iter__(self) -> Iterator[tuple[Record, list[str]]]:
        if table := self._table:
            table.report(at := table.columns, "positions counted from 1")
            for number, cells in table:
                fields = [cells[at[name]] if name in at else "." for name in _COLUMNS]
                fields[1] = str(position(fields[1]) or fields[1])
                yield _record(self.file, number, fields, gaps=True), cells
            return
        for number, line in self._lines():
            fields = (cells := _cells(line))[: len(_COLUMNS)]
            if _is_header(fields):
                if [field.upper() for field in fields[1:]] != list(_COLUMNS)[1:]:
                    raise InputError(
                        f"{self.file}, line {number}: these are not a VCF's columns. {_FORM}"
                    )
                if self.header and cells[len(FIXED) :] != self.header[len(FIXED) :]:
                    self.other_samples = self.other_samples or number
            elif not fields[0].lstrip('"').startswith("#"):
                yield _record(self.file, number, fields), cells

    def _lines(self) -> Iterator[tuple[int, str]]:
        lines = enumerate(map(str.lstrip, self.file.lines(max_bytes=MAX_LINE_BYTES)), 1)
        return (entry for entry in lines if entry[1])


def read_vcf(file: InputFile) -> Iterator[Record]:
    return (record for record, _ in Variants(file))


def _is_header(cells: list[str]) -> bool:
    return cells[0].lstrip("#").upper() == "CHROM"


def _cells(line: str) -> list[str]:
    count = len(FIXED)
    cells = line.split("\t", count)
    if len(cells) < len(_COLUMNS) or " " in cells[0].strip():  # Pasting turns tabs into spaces.
        words = line.split()
        cells = [*words[:count], "\t".join(words[count:])] if words[count:] else words
    # A spreadsheet quotes what holds a comma, and gives all lines as many tabs.
    if '"' in (samples := "".join(cells[count:]).rstrip()):
        samples = "\t".join(map(_bare, samples.split("\t")))
    cells = [_bare(cell.strip()) for cell in cells[:count]]
    return [*cells, samples] if samples else cells


def _bare(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if cell[1:] and cell[0] == cell[-1] == '"' else cell


def _unquoted(line: str) -> str:
    return ("".join(next(csv.reader([line], delimiter="\t"))) if line[0] == '"' else line).rstrip()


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
