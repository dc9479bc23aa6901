"""The input's VCF again, with the scores in INFO."""

import re
from collections.abc import Iterable
from itertools import islice, takewhile
from pathlib import Path

from orchestra import InputError
from orchestra.workloads.genome.info import INFO, declared_id
from orchestra.workloads.genome.score_table import Scored
from orchestra.workloads.genome.vcf import FIXED, MAX_LINE_BYTES, Variants
from orchestra.workloads.genome.writing import existing, open_text

SCORE, REASON = "ORCHESTRA_SCORE", "ORCHESTRA_REASON"
_DECLARATIONS = (
    f'##INFO=<ID={SCORE},Number=A,Type=Float,Description="ln P(ALT) - ln P(REF), by a model">',
    f'##INFO=<ID={REASON},Number=A,Type=String,Description="Why an allele has no {SCORE}">',
)
_CONTIG = re.compile(r"##contig=<(?:.*?,)??ID=([^,>]+)")


def is_vcf_name(name: str) -> bool:
    return name.lower().endswith((".vcf", ".vcf.gz", ".vcf.bgz"))


def require_vcf_output(name: str, variants: Variants) -> None:
    if not variants.is_vcf:
        raise InputError(
            f"{variants.file} is a table, and {name} could not keep its columns. "
            "End the output's name in .tsv, .csv or .parquet."
        )
    if not variants.header and any(
        cells[FIXED.index("QUAL") :] for _, cells in islice(variants, 1)
    ):
        raise InputError(
            f"{variants.file} has no #CHROM line to say what its columns are. Add one, or end the "
            "output's name in .tsv, .csv or .parquet."
        )
    if (file := existing(name)) and file.size:
        header = takewhile(lambda line: line[:1] == "#", file.lines(max_bytes=MAX_LINE_BYTES))
        if SCORE not in map(declared_id, header):
            raise InputError(
                f"{name} exists, and only a VCF that has {SCORE} is replaced. "
                "Give the output another name."
            )


def write_vcf(
    records: Iterable[Scored], variants: Variants, contigs: Iterable[str], path: Path, name: str
) -> None:
    """`contigs` are those of the records. Scores from an earlier time are replaced."""
    if number := variants.other_samples:
        raise InputError(
            f"{variants.file}, line {number}: a second header names other samples, or the same in "
            "another order. Join such files with `bcftools merge`, or write a table."
        )
    meta = [line for line in variants.meta if declared_id(line) not in (SCORE, REASON)]
    if not (meta and meta[0].startswith("##fileformat")):
        meta.insert(0, "##fileformat=VCFv4.2")
    declared = {match[1] for match in map(_CONTIG.match, meta) if match}
    meta += [f"##contig=<ID={contig}>" for contig in contigs if contig not in declared]
    header = "#" + "\t".join([*FIXED, *variants.header[len(FIXED) :]])
    with open_text(path, name) as file:
        file.writelines(f"{line}\n" for line in (*meta, *_DECLARATIONS, header))
        for record, cells, scores in records:
            cells = [cell or "." for cell in cells] + ["."] * (len(FIXED) - len(cells))
            cells[1] = str(record.pos)
            if record.alts not in ([""], ["."]):
                cells[INFO] = _annotated(cells[INFO], scores)
            file.write("\t".join(cells) + "\n")


def _annotated(info: str, scores: list[float | str]) -> str:
    kept = [one for one in info.split(";") if one.partition("=")[0] not in ("", ".", SCORE, REASON)]
    numbers = ["." if isinstance(one, str) else repr(one) for one in scores]
    reasons = [re.sub(r"\W+", "_", one) if isinstance(one, str) else "." for one in scores]
    for key, values in (SCORE, numbers), (REASON, reasons):
        if set(values) != {"."}:
            kept.append(f"{key}={','.join(values)}")
    return ";".join(kept)
