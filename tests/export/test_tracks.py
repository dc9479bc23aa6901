import json
import subprocess

import numpy as np
import pandas as pd
import pyarrow.parquet
import pyBigWig
import pytest

import orchestra
from orchestra import ConfigError, InputError
from orchestra.cli import main
from orchestra.workloads.genome import track
from tests.export import brute_force
from tests.genome.helpers import dna, write
from tests.support import ROOT, program

GENOME = {"chr2": dna(30, 1) + "NNR" + dna(20, 2).lower(), "chr1": "GATTACA", "gap": "N" * 20}
VALUES = ["log_likelihood", "entropy"]


@pytest.fixture
def tracked(genome_run, tmp_path):
    def run(regions, name="out.parquet", architecture="hyenadna", **options):
        fasta = write(tmp_path / "g.fa", GENOME)
        if "\n" in regions:
            regions = write(tmp_path / "regions.bed", regions.encode())
        out = track(genome_run(architecture), fasta, regions, tmp_path / name, **options).path
        return pd.read_parquet(out) if name.endswith(".parquet") else out

    return run


@pytest.mark.parametrize("architecture", brute_force.ARCHITECTURES)
def test_a_track_equals_brute_force(genome_run, tracked, architecture):
    model = orchestra.load(genome_run(architecture))
    other = {"both_strands": True} if brute_force.is_causal(model) else {"mask_every": 3}
    places = [(name, at) for name, letters in GENOME.items() for at in range(len(letters))]
    for options in {"window": 32}, {"window": 15, **other}:
        table = tracked("all", architecture=architecture, batch_size=7, **options)
        assert list(zip(table.chrom, table.start, strict=True)) == places
        assert "".join(table.base) == "".join(GENOME.values()).upper()
        expected = [
            brute_force.base_values(model, GENOME[name].upper(), at, **options)
            for name, at in places
        ]
        np.testing.assert_allclose(table[VALUES], expected, atol=1e-5)


def test_a_base_has_one_value_whatever_the_regions(tracked, monkeypatch, caplog):
    whole = tracked("all", window=8)
    monkeypatch.setattr("orchestra.workloads.genome.tracks._BASES_AT_ONCE", 9)
    for regions, rows in {
        "2:11-40": range(10, 40),
        "chr2:50": range(49, 53),
        "chr1": range(53, 60),
        "chr1\t2\t4\nchr2\t9\t21\nchrUn\t0\t9\n2\t5\t11\n2\t22\t23\n": [*range(5, 21), 22, 55, 56],
    }.items():
        expected = whole.iloc[list(rows)].reset_index(drop=True)
        pd.testing.assert_frame_equal(tracked(regions, window=8), expected, atol=1e-5)
    assert "line 3: " in caplog.text


def test_bedtools_and_bigwig_give_the_same_values(genome_run, tracked, tmp_path, capsys):
    table = tracked("all")
    words = ["genome", "track", genome_run(), tmp_path / "g.fa", "all", tmp_path / "e.bedGraph.gz"]
    assert main([*map(str, words), "--value", "entropy", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["scored"] == 55
    assert shown["skipped"] == {"ambiguous base": 23, "first of its contig": 2}
    bed = write(tmp_path / "genes.bed", b"chr2\t0\t40\n")
    own = table[(table.chrom == "chr2") & (table.start < 40)]
    for value, out in zip(VALUES, (tracked("all", "l.bedgraph"), shown["path"]), strict=True):
        command = [program("bedtools"), "map", "-a", bed, "-b", out, "-c", "4", "-o", "count,mean"]
        count, mean = subprocess.check_output(command, text=True).split()[3:]
        assert (int(count), float(mean)) == (36, pytest.approx(own[value].mean(), abs=1e-5))
    with pyBigWig.open(tracked("all", "l.bw")) as file:
        values = [one for name in GENOME for one in file.values(name, 0, len(GENOME[name]))]
    np.testing.assert_array_equal(np.float32(values), table.log_likelihood)


def test_a_frozen_track_is_written_alike(tmp_path):
    frozen, out = ROOT / "tests/formats/track-1", tmp_path / "track.parquet"
    track(ROOT / "tests/formats/version-1/export", frozen / "genome.fa", "all", out)
    then, now = map(pd.read_parquet, (frozen / "track.parquet", out))
    pd.testing.assert_frame_equal(now[list(then)], then, atol=1e-5)
    assert pyarrow.parquet.read_schema(out).metadata[b"orchestra.format_version"] == b"1"


@pytest.mark.parametrize(
    ("regions", "options", "message"),
    [
        ("chr3:1-5", {}, "has no contig 'chr3'; its first is 'chr2'"),
        ("chr1:0-5", {}, "is not within chr1:1-7"),
        ("chr1:5-8", {}, "is not within chr1:1-7"),
        ("none.bed", {}, "none.bed does not exist"),
        ("chr1\t0\t8\n", {}, "line 1: it ends at 8, but .* ends at 7"),
        ("chr3\t0\t8\n", {}, "no contig 'chr3', nor any other"),
        ("chr1\t3\t3\n", {}, "covers no base"),
        ("all", {"name": "out.bed"}, "names no format"),
        ("all", {"mask_every": 4}, "is for masked models"),
        ("all", {"value": "score"}, "has no value 'score'"),
    ],
)
def test_a_bad_request_is_refused(tracked, regions, options, message):
    with pytest.raises((InputError, ConfigError), match=message):
        tracked(regions, **options)
