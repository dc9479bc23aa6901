"""`orchestra genome score`, against a computation that shares only the model with it."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import orchestra
from orchestra import ConfigError, InputError
from orchestra.cli import main
from orchestra.workloads.genome import score
from tests.export.brute_force import ARCHITECTURES, is_causal
from tests.genome.helpers import IDS, MASK, PAD, bgzf, dna, encode, fasta, parse, write
from tests.support import shared_file, tree_bytes

HEADER = '##fileformat=VCFv4.2\n##INFO=<ID=X,Description="a, b">\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\n'
GENOME = {
    "chr1": "ACGTACGTAC" + dna(40, 1) + "NNR" + dna(47, 2).lower(),
    "chrM": "GATTACAGATTACA",
}
OTHER = str.maketrans("ACGT", "TGCA")
CLEAN = [("chr1", 2, "C", "A,T"), ("chr1", 7, "G", "C"), ("chrM", 14, "A", "G")]


def direct(model, letters, pos, alt, window=32):
    start = int(np.clip(pos - 1 - window // 2, 0, max(0, len(letters) - window)))
    letters, at = letters[start : start + window].upper(), pos - 1 - start

    def log_likelihood(letters):
        logs = model(torch.tensor(encode(letters))[None])[0].double().log_softmax(-1)
        return sum(logs[i, IDS[base]] for i, base in enumerate(letters[1:]) if base in "ACGT")

    def masked(letters, at, alt):
        tokens = torch.tensor(encode(letters)).long()
        if type(model).__name__ == "Caduceus":
            tokens[tokens == IDS["N"]] = PAD
        tokens[at] = MASK
        logits = model(tokens[None], torch.ones(1, len(tokens), dtype=torch.bool))[0, at]
        return logits[IDS[alt]] - logits[IDS[letters[at]]]

    with torch.no_grad():
        if is_causal(model):
            changed = letters[:at] + alt + letters[at + 1 :]
            return float(log_likelihood(changed) - log_likelihood(letters))
        other = masked(letters.translate(OTHER)[::-1], len(letters) - 1 - at, alt.translate(OTHER))
        return float(masked(letters, at, alt) + other) / 2


def vcf(records):
    return HEADER + "".join(f"{c}\t{pos}\t.\t{ref}\t{alt}\t50\n" for c, pos, ref, alt in records)


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


@pytest.fixture
def scored(genome_run, tmp_path):
    def run(variants, genome=GENOME, architecture="hyenadna", **options):
        content = variants if isinstance(variants, bytes) else vcf(variants).encode()
        inputs = write(tmp_path / "g.fa", genome), write(tmp_path / "v.vcf", content)
        return read(score(genome_run(architecture), *inputs, tmp_path / "out.tsv", **options).path)

    return run


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("window", "batch_size"), [(None, None), (9, 3)])
def test_scores_equal_a_direct_computation(genome_run, scored, architecture, window, batch_size):
    places = [("chr1", pos) for pos in (100, 1, 2, 16, 17, 18, 50, 54, 85, 99)]
    places[3:3] = [("chrM", 1), ("chrM", 8)]
    records = []
    for contig, pos in places:
        ref = GENOME[contig][pos - 1].upper()
        records.append((contig, pos, ref, ",".join("ACGT".replace(ref, "")[: 1 + pos % 3])))
    rows = scored(records, architecture=architecture, window=window, batch_size=batch_size)
    model = orchestra.load(genome_run(architecture))
    alleles = [(contig, pos, alt) for contig, pos, _, alts in records for alt in alts.split(",")]
    assert [(row["chrom"], int(row["pos"]), row["alt"]) for row in rows] == alleles
    expected = [direct(model, GENOME[c], pos, alt, window or 32) for c, pos, alt in alleles]
    assert np.median(np.abs(expected)) > 0.01
    assert [float(row["score"]) for row in rows] == pytest.approx(expected, abs=1e-5)


def test_the_command_scores_real_variants_with_an_export(genome_run, tmp_path, capsys):
    genome = shared_file("data/genome/q.fa")
    variants = shared_file("data/genome/NA12878.chr22.tiny.giab.vcf")
    export, out = orchestra.export(genome_run(), tmp_path / "export").path, tmp_path / "out.tsv"
    assert main(["genome", "score", export, *map(str, (genome, variants, out)), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown == {"path": str(out), "window": 32, "scored": 14, "skipped": {}}
    model, letters = orchestra.load(genome_run()), parse(genome)["q"]
    for row in read(out):
        expected = direct(model, letters, int(row["pos"]), row["alt"])
        assert float(row["score"]) == pytest.approx(expected, abs=1e-5)


def test_what_cannot_be_scored_keeps_its_row_with_the_reason(scored):
    reasons = {
        ("chr1", 2, "C", "A"): "",
        ("chr1", 2, "C", "C" + "T" * 16): "",
        ("chr1", 2, "C", "C" + "T" * 17): "longer than half the window",
        ("chr1", 2, "C", "CTN"): "ambiguous base",
        ("chr1", 50, GENOME["chr1"][49:51], GENOME["chr1"][49]): "ambiguous base",
        ("chr1", 2, "N", "<DEL>"): "symbolic allele",
        ("chr1", 2, "C", "C[chrM:3["): "symbolic allele",
        ("chr1", 2, "C", ".C"): "symbolic allele",
        ("chr1", 2, "C", "*"): "overlapping deletion",
        ("chr1", 2, "C", "."): "no ALT allele",
        ("chr1", 2, "C", "c"): "ALT equals REF",
        ("chr1", 2, "C", "A/G"): "unreadable ALT",
        ("chr1", 2, "C", "N"): "ambiguous base",
        ("chr1", 51, "N", "A"): "ambiguous base",
        ("chr1", 53, "A", "T"): "ambiguous base",
        ("chr1", 0, "N", ".[chrM:3["): "outside the contig",
        ("chrUn", 2, "C", "A"): "contig not in the FASTA",
    }
    rows = scored(reasons)
    assert [row["reason"] for row in rows] == list(reasons.values())
    assert [bool(row["score"]) for row in rows] == [not reason for reason in reasons.values()]
    assert scored([]) == []


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: b"".join(bgzf(text.encode(), 50)),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: text.replace("\t50\n", "\n\n").rstrip().encode(),
        lambda text: text.replace("\t", "  ").encode(),
        lambda text: text.lower().encode(),
        lambda text: text.replace("chrM", "MT").replace("chr1", "1").encode(),
        lambda text: text.replace("A,T", '"A,T"').replace("##INFO", '"##INFO').encode(),
        lambda text: text.removeprefix(HEADER).encode(),
        lambda text: text.replace("\t50", "\t50" + "\t0/1" * 200).encode(),
    ],
)
def test_a_vcf_as_people_save_it_gives_the_same_scores(scored, save, monkeypatch):
    expected = [float(row["score"]) for row in scored(CLEAN)]
    monkeypatch.setattr("orchestra.contract.text.CHUNK_BYTES", 128)
    assert [float(row["score"]) for row in scored(save(vcf(CLEAN)))] == expected


def test_a_fasta_as_people_save_it_gives_the_same_scores(scored):
    expected = scored(CLEAN)
    renamed = {"1": GENOME["chr1"].lower(), "MT": GENOME["chrM"].replace("T", "U")}
    for genome in (gzip.compress(fasta(GENOME)), fasta(GENOME, 7).replace(b"AC", b"A C"), renamed):
        assert scored(CLEAN, genome) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chr1\t1.2E+3\t.\tA\tC", r"line 7: POS is '1.2E\+3'"),
        ("chr1\t3\t.\t-\tC", r"line 7: REF is '-'"),
        ("chr1\t3\t.\tG", r"line 7: cannot read"),
        ("#CHROM\tPOS\tREF\tALT\tID", r"line 7: these are not a VCF's columns"),
    ],
)
def test_a_bad_line_is_named_and_earlier_scores_stay(scored, tmp_path, line, message):
    before = scored(CLEAN)
    with pytest.raises(InputError, match=message):
        scored(f"{vcf(CLEAN)}{line}\n".replace("\n", "\r\n").encode())
    assert read(tmp_path / "out.tsv") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g.fa", "out.tsv", "v.vcf"]


@pytest.mark.parametrize(
    ("record", "reason", "message"),
    [
        (("chr1", 3, "A", "C"), "REF differs from the FASTA", r"A at chr1:3, but .*g.fa has G "),
        (("chr1", 3, "A", "G"), "REF differs from the FASTA, which has ALT", "A at chr1:3"),
        (("chr1", 3, "GTT", "G"), "REF differs from the FASTA", "GTT at chr1:3, but .* has GTA "),
        (("chr1", 53, "C", "T"), "REF differs from the FASTA", "C at chr1:53, but .* has R "),
        (("chrM", 15, "A", "C"), "REF passes the end of the contig", ".* that contig ends at 14"),
    ],
)
def test_one_contradicted_record_gets_a_reason_and_many_stop_it(scored, record, reason, message):
    *good, bad = scored([*CLEAN, record])
    assert good == scored(CLEAN)
    assert (bad["score"], bad["reason"]) == ("", reason)
    with pytest.raises(InputError, match=f"line 7: REF is {message}.* 3 of 6 .* the assembly"):
        scored([*CLEAN, *[record] * 3])


@pytest.mark.parametrize("options", [{}, {"sep": ";", "index": False}, {"sep": " ", "quoting": 2}])
def test_a_table_of_variants_is_scored(scored, options):
    frame = pd.DataFrame(CLEAN, columns=["Chr", "Position", "Ref", "Alt"])
    rows = scored(frame[["Alt", "Ref", "Chr", "Position"]].to_csv(**options).encode())
    assert [row["score"] for row in rows] == [row["score"] for row in scored(CLEAN)]


def test_text_that_a_spreadsheet_would_run_is_escaped(scored):
    ids = {"=cmd|x": "'=cmd|x", "@SUM(1)": "'@SUM(1)", "-1+A1": "'-1+A1", "-": "-", "-1.5": "-1.5"}
    rows = scored("".join(f"chr1\t2\t{name}\tC\tA\n" for name in ids).encode())
    assert [row["id"] for row in rows] == list(ids.values())
    assert all(float(row["score"]) for row in rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (fasta(GENOME), "is FASTA, not VCF"),
        (gzip.compress(b"BCF\x02\x02\x10\0\0\0##fileformat"), "bcftools view"),
        (b"".join(bgzf(vcf(CLEAN).encode(), 50)[:-1]), "is truncated"),
        (vcf([("NC_1", 2, "C", "A")]).encode(), "line 4: .* no contig 'NC_1', nor any other"),
    ],
    ids=["empty", "fasta", "bcf", "truncated", "other names"],
)
def test_a_wrong_file_is_refused(scored, content, message):
    with pytest.raises(InputError, match=message):
        scored(content)


def test_a_contig_of_one_base_gives_a_causal_model_nothing_to_predict(scored):
    assert scored([("one", 1, "A", "C")], {"one": "A"})[0]["score"] == "0.0"


def test_an_exact_name_wins_and_a_doubtful_one_is_refused(scored):
    genome = {**GENOME, "1": "TTTTTTTT"}
    assert all(row["score"] for row in scored([("chr1", 2, "C", "A"), ("1", 2, "T", "A")], genome))
    with pytest.raises(InputError, match="2 different contigs that could be 'Chr1'"):
        scored([("Chr1", 2, "C", "A")], genome)


def test_options_out_of_range_are_refused(scored):
    for options in ({"window": 0}, {"batch_size": 0}, {"device": "tpu"}):
        with pytest.raises(ConfigError, match=r"it must be|Choose one of"):
            scored(CLEAN, **options)


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.tsv.gz"])
def test_every_format_holds_the_same_table(genome_run, scored, tmp_path, name):
    scored([*CLEAN, ("chr1", 2, "C", "<DEL>")])
    out = score(genome_run(), tmp_path / "g.fa", tmp_path / "v.vcf", tmp_path / name).path
    separator = "," if "csv" in name else "\t"
    table = pd.read_parquet(out) if "parquet" in name else pd.read_csv(out, sep=separator)
    pd.testing.assert_frame_equal(table.fillna(0), pd.read_table(tmp_path / "out.tsv").fillna(0))


def test_an_input_is_never_overwritten(genome_run, scored, tmp_path):
    scored(CLEAN)
    inputs = Path(genome_run()), tmp_path / "g.fa", tmp_path / "v.vcf"
    (tmp_path / "link.tsv").symlink_to(inputs[2])
    before = tree_bytes(tmp_path), tree_bytes(inputs[0])
    for out in (*inputs[1:], tmp_path / "link.tsv", inputs[0] / "metrics.jsonl"):
        with pytest.raises(InputError, match="would be overwritten"):
            score(*inputs, out)
    assert (tree_bytes(tmp_path), tree_bytes(inputs[0])) == before


def test_only_a_table_is_replaced(genome_run, scored, tmp_path):
    scored(CLEAN)
    inputs = genome_run(), tmp_path / "g.fa", tmp_path / "v.vcf"
    others = {
        "other.fa": b">a\nAC\n",
        "g.fa.fai": b"chr1\t9\n",
        "v.vcf.gz.tbi": b"\0",
        "empty": b"",
    }
    for name, content in {**others, "OLD.TSV": b"old"}.items():
        (tmp_path / name).write_bytes(content)
    before = tree_bytes(tmp_path)
    for name in others:
        with pytest.raises(InputError, match="exists, and only"):
            score(*inputs, tmp_path / name)
    with pytest.raises(InputError, match=r"Leave out the \.gz"):
        score(*inputs, tmp_path / "scores.parquet.gz")
    assert tree_bytes(tmp_path) == before
    for name in ("OLD.TSV", "new.txt"):
        assert read(score(*inputs, tmp_path / name).path) == read(tmp_path / "out.tsv")
