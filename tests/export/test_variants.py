"""`genome score` on variants of any kind, with INFO fields, and into a VCF."""

import gzip
import json
import subprocess

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestra
from orchestra import ConfigError, InputError
from orchestra.cli import main
from orchestra.workloads.genome import score
from orchestra.workloads.genome.alleles import alleles
from orchestra.workloads.genome.vcf import Record
from tests.export import brute_force
from tests.genome.helpers import dna, write
from tests.support import program

GENOME = {
    "chr1": "AAAC" + dna(30, 1) + "TCACACACAG" + dna(9, 2) + "NR" + dna(25, 3),
    "s": "GATTACA",
}
EDITS = [
    ("chr1", 1, 1, ""),
    ("chr1", 0, 0, "GT"),
    ("chr1", 20, 0, "TTG"),
    ("chr1", 20, 5, ""),
    ("chr1", 41, 2, ""),
    ("chr1", 43, 0, "CACA"),
    ("chr1", 34, 3, "GGG"),
    ("chr1", 34, 4, "AG"),
    ("chr1", 52, 1, "GG"),
    ("chr1", 78, 2, ""),
    ("chr1", 80, 0, "C"),
    ("s", 2, 1, "C"),
    ("s", 3, 1, ""),
]
VCF = """\
##fileformat=VCFv4.2
##contig=<ID=chr1,length=80>
##INFO=<ID=CLNSIG,Number=.,Type=String,Description="Not Type=Float, but text">
##INFO=<ID=AF,Number=A,Type=Float,Description="">
##INFO=<ID=AD,Number=R,Type=Integer,Description="">
##INFO=<ID=DB,Number=0,Type=Flag,Description="">
##FORMAT=<ID=GT,Number=1,Type=String,Description="">
#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\tone\ttwo
chr1\t3\trs1\tAC\tA,*,AT\t50\tPASS\tCLNSIG=Benign,other;AF=0.5,.,0.25;AD=1,2,3,4;DB\tGT\t0/1\t2|3
chr1\t35\t.\tT\t.\t.\t.\t.\tGT\t0/0\t./.
s\t2\t.\tA\tAGG\t.\t.\tCLNSIG==1+1\tGT\t1/1\t0/0
"""


@pytest.fixture
def scored(genome_run, tmp_path):
    def run(text, name="out.tsv", architecture="hyenadna", **options):
        inputs = write(tmp_path / "g.fa", GENOME), write(tmp_path / "v.vcf", text.encode())
        return score(genome_run(architecture), *inputs, tmp_path / name, **options).path

    return run


@pytest.mark.parametrize("architecture", brute_force.ARCHITECTURES)
def test_any_variant_equals_brute_force(genome_run, scored, architecture):
    model, lines, contigs = orchestra.load(genome_run(architecture)), "", []
    for contig, start, removed, added in EDITS:
        letters = GENOME[contig]
        contigs.append((letters, changed := letters[:start] + added + letters[start + removed :]))
        first, end = max(0, start - 1), start + removed + (not start)
        alt = changed[first : end + len(added) - removed]
        lines += f"{contig}\t{first + 1}\t.\t{letters[first:end]}\t{alt}\n"
    cases = [(40, False, 1), (21, True, 5)] if brute_force.is_causal(model) else [(21, False, 9)]
    for window, both, size in cases:
        out = scored(
            lines, "o.tsv", architecture, window=window, both_strands=both, batch_size=size
        )
        expected = [brute_force.score(model, *pair, window, both) for pair in contigs]
        assert list(pd.read_table(out).score) == pytest.approx(expected, abs=1e-4)


class Contig:
    def __init__(self, letters):
        self.find, self.lengths = lambda name: 0, [len(letters)]
        self.letters = lambda contig, start, end: letters[start:end]


@given(st.text("AC", max_size=5), st.integers(0, 80), st.text("AC", max_size=4), st.data())
def test_all_ways_to_write_a_change_are_one(unit, repeats, added, data):
    genome = data.draw(st.text("ACG", max_size=4)) + unit * repeats + "CAT"
    start = len(genome) - data.draw(st.integers(0, min(12, len(genome))))
    changed = genome[:start] + added + genome[start + data.draw(st.integers(0, 4)) :]
    found = {
        alleles(Record(1, "c", left + 1, ".", ref or "-", [alt or "-"]), Contig(genome))[0]
        for left in {0, *range(max(0, start - 9), start + 9)}
        for right in range(18)
        if left + right < len(genome) and left + right <= len(changed)
        for ref, alt in [[one[left : len(one) - right] for one in (genome, changed)]]
        if genome[:left] + alt + genome[len(genome) - right :] == changed
    }
    (change,) = found
    if changed != genome:
        end = change.start + len(change.ref)
        assert genome[: change.start] + change.alt + genome[end:] == changed
        before = genome[: change.start][-1:]
        assert not before or (before + change.ref)[-1] != (before + change.alt)[-1]


def test_padding_shifting_and_dashes_give_one_score(scored):
    rows = ["35,TCA,T", "41,ACAG,AG", "38,CA,-", "36,CACA,CA"]
    rows += ["35,T,TCA", "43,A,ACA", "37,-,CA", "35,TC,TCAC"]
    text = "chrom,pos,ref,alt\n" + "".join(f"1,{row}\n" for row in rows)
    scores = pd.read_table(scored(text, batch_size=1)).score
    assert list(scores) == [scores[0]] * 4 + [scores[4]] * 4 != [scores[0]] * 8


def test_a_table_carries_chosen_info_fields(genome_run, scored, tmp_path, capsys):
    table = pd.read_parquet(scored(VCF, "out.parquet", info=["CLNSIG", "AF,AD", "DB"]))
    assert table.iloc[:, 7:].to_numpy(object, na_value="").tolist() == [
        ["Benign,other", 0.5, 2, True],
        ["Benign,other", "", 3, True],
        ["Benign,other", 0.25, 4, True],
        ["", "", "", False],
        ["=1+1", "", "", False],
    ]
    files = [str(tmp_path / name) for name in ("g.fa", "v.vcf", "out.csv")]
    words = ["genome", "score", genome_run(), *files, "--info", "CLNSIG", "cluster.device=cpu"]
    assert main([*words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scored"] == 3
    assert pd.read_csv(files[2]).CLNSIG[4] == "'=1+1"
    out = scored("chrom,pos,ref,alt,Score\ns,2,A,C,high\n", info="score")
    assert list(pd.read_table(out)["info.score"]) == ["high"]


@pytest.mark.parametrize(
    ("text", "info", "message"),
    [
        (VCF, "clnsig", "no INFO field 'clnsig'. Choose among AD, AF, CLNSIG, DB"),
        (VCF.replace("0.5,.,", ""), "AF", "line 9: AF is '0.25', but the header declares Number=A"),
        (VCF.replace("0.5,", "half,"), "AF", "line 9: AF is 'half'"),
    ],
    ids=["unknown", "count", "type"],
)
def test_a_bad_info_field_is_named(scored, text, info, message):
    with pytest.raises(InputError, match=message):
        scored(text, info=info)


def bcftools(*words):
    done = subprocess.run([program("bcftools"), *words], capture_output=True, text=True, check=True)
    assert not done.stderr
    return done.stdout


def test_bcftools_reads_the_vcf_and_all_else_is_kept(scored):
    padded = VCF.replace("Benign", dna(100_000))  # So that it fills several blocks.
    table, out = pd.read_table(scored(padded)), scored(padded, "out.vcf.gz")
    bcftools("index", "--tbi", out)
    bcftools("view", "-O", "b", "-o", f"{out}.bcf", out)
    lines = bcftools("query", "-f", "%ORCHESTRA_SCORE %ORCHESTRA_REASON\n", f"{out}.bcf").split(
        "\n"
    )
    assert [line.split()[1] for line in lines[:3]] == [".,overlapping_deletion,.", ".", "."]
    values = [one for line in lines[:3] for one in line.split()[0].split(",")]
    found = list(pd.to_numeric(pd.Series(values), errors="coerce"))
    assert found == pytest.approx(list(table.score), rel=1e-5, nan_ok=True)
    assert bcftools("query", "-r", "s", "-f", "%POS", out).strip() == "2"
    bare = bcftools("annotate", "-x", "INFO/ORCHESTRA_SCORE,INFO/ORCHESTRA_REASON", out)
    assert set(padded.splitlines()) <= set(bare.splitlines())


def test_a_vcf_scored_again_or_saved_otherwise_gives_the_same_vcf(scored, tmp_path):
    first = (tmp_path / scored(VCF, "out.vcf")).read_text()
    rows = pd.DataFrame([line.split("\t") for line in VCF.splitlines()])
    spreadsheet = rows.to_csv(sep="\t", header=False, index=False, lineterminator="\r\n")
    for text in first, spreadsheet, VCF.replace("\t", "  "), VCF.partition("\n")[2]:
        assert (tmp_path / scored(text, "out.vcf")).read_text() == first
    short = scored("s\t2\t.\tA\tC\n", "short.vcf.gz")
    assert float(bcftools("query", "-f", "%ORCHESTRA_SCORE", short))


def test_only_a_scored_vcf_is_replaced_and_a_table_makes_none(scored, tmp_path):
    write(tmp_path / "calls.vcf.gz", content := gzip.compress(VCF.encode()))
    with pytest.raises(InputError, match="only a VCF that has ORCHESTRA_SCORE is replaced"):
        scored(VCF, "calls.vcf.gz")
    assert (tmp_path / "calls.vcf.gz").read_bytes() == content
    with pytest.raises(InputError, match="is a table"):
        scored("chrom,pos,ref,alt\ns,2,A,C\n", "out.vcf")
    with pytest.raises(ConfigError, match=r"data\.intervals does not apply"):
        scored(VCF, settings={"data.intervals": "a.bed"})


def test_quotes_within_a_cell_are_kept_and_unknown_samples_refused(scored, tmp_path):
    header = "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\t"
    record = 's\t2\t.\tA\tC\t.\t.\tNOTE="hello"\tGT:X\t0/0:"a"\t0/1:b\n'
    text = f"##fileformat=VCFv4.2\n{header}x\ty\n{record}"
    cells = (tmp_path / scored(text, "out.vcf")).read_text().splitlines()[-1].split("\t")
    assert (cells[7].partition(";")[0], cells[9]) == ('NOTE="hello"', '0/0:"a"')
    with pytest.raises(InputError, match="line 4: a second header names other samples"):
        scored(f"{text}{header}y\tx\n{record}", "out.vcf")
    with pytest.raises(InputError, match="has no #CHROM line"):
        scored(record, "out.vcf")
