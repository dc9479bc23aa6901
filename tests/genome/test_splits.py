import gzip

import numpy as np
import pytest

from orchestra import ConfigError, InputError, InputFile, Rows
from orchestra.workloads.genome import GenomeData, GenomeSource
from orchestra.workloads.genome.fasta import CONTIG, Index
from orchestra.workloads.genome.splits import split
from tests.genome.helpers import dna, fasta, read, write
from tests.support import shared_file

SMALL = {"chr1": dna(1000, 1), "chr2": dna(500, 2), "chr3": dna(300, 3)}
DRAFT = {"chr1": dna(200_000), **{f"c{seed}": dna(150, seed) for seed in range(200)}}


@pytest.fixture
def small(tmp_path):
    return write(tmp_path / "g.fa", SMALL)


@pytest.fixture
def with_bed(small, tmp_path):
    def run(content, **settings):
        bed = write(tmp_path / "g.bed", content if isinstance(content, bytes) else content.encode())
        return read(small, intervals=bed, **settings).check({"g.fa": SMALL})

    return run


def test_what_is_held_out_depends_on_its_origin_alone(tmp_path):
    path = write(tmp_path / "g.fa", DRAFT)
    result = read(path, valid_fraction=0.1).check({"g.fa": DRAFT})
    stretch, *whole = held = result.stretches(True)
    assert stretch == ("chr1", 90_000, 110_000)
    assert 10 <= len(whole) <= 30
    assert {(start, end) for _, start, end in whole} == {(0, 150)}
    assert not result.totals["split_fallback"]
    for length in (37, 4096):
        assert read(path, valid_fraction=0.1, length=length).stretches(True) == held
    write(tmp_path / "more/a.fa", {"other": dna(100_000, 7)})
    write(tmp_path / "more/renamed.fa.gz", gzip.compress(fasta(DRAFT)))
    assert read(str(tmp_path / "more"), valid_fraction=0.1).stretches(True)[1:] == held
    stretch, *more = read(path, valid_fraction=0.2).stretches(True)
    assert stretch == ("chr1", 80_000, 120_000)
    assert set(whole) < set(more)
    assert not read(path, valid_fraction=0).stretches(True)


def test_whole_contigs_or_files_are_held_out(tmp_path):
    result = read(write(tmp_path / "g.fa", DRAFT), split_by="contig", valid_fraction=0.3)
    assert 40 < len(result.stretches(True)) < 80
    assert all((start, end) == (0, len(DRAFT[name])) for name, start, end in result.stretches(True))
    for seed in range(40):
        write(tmp_path / f"strains/{seed}/genome.fna", {"a": dna(150, seed), "b": dna(50, seed)})
    result = read(str(tmp_path / "strains"), split_by="file", valid_fraction=0.3)
    train, valid = ({row[0] for row in result.rows if row[4] == held} for held in (False, True))
    assert 5 < len(valid) < 20
    assert len(train) + len(valid) == 40


@pytest.mark.parametrize("split_by", ["stretch", "contig", "file"])
def test_a_small_input_still_has_both_splits(small, split_by):
    result = read(small, split_by=split_by, valid_fraction=0.02).check({"g.fa": SMALL})
    assert result.totals["split_fallback"]
    if split_by == "contig":
        ((name, start, end),) = result.stretches(True)
        assert (start, end) == (0, len(SMALL[name]))
    else:
        assert result.stretches(True) == [
            ("chr1", 490, 510),
            ("chr2", 245, 255),
            ("chr3", 147, 153),
        ]


def test_named_contigs(small):
    result = read(small, valid_contigs="chr2", test_contigs=["chr3"]).check({"g.fa": SMALL})
    assert result.stretches(False) == [("chr1", 0, 1000)]
    assert result.stretches(True) == [("chr2", 0, 500)]
    assert result.skipped == {"bases set aside for testing": 300}
    with pytest.raises(InputError, match="contig '2', which the FASTA calls 'chr2'"):
        read(small, valid_contigs=[2])
    with pytest.raises(InputError, match="'chr9', which the FASTA lacks"):
        read(small, test_contigs="chr1, chr9")
    with pytest.raises(InputError, match="No base"):
        read(small, test_contigs=list(SMALL))
    with pytest.raises(ConfigError, match="in both"):
        GenomeData(valid_contigs="chr1", test_contigs="chr1")


def test_a_held_out_file_is_never_trained_on_nor_is_its_copy(small, tmp_path):
    held = {"copy": SMALL["chr2"], "new": dna(70, 9)}
    result = read(str(tmp_path), valid_path=write(tmp_path / "held.fa", held))
    result.check({"g.fa": SMALL, "held.fa": held})
    assert {(row[0], row[4]) for row in result.rows} == {("g.fa", False), ("held.fa", True)}
    assert result.totals["bases_in_copied_contigs"] == 500
    assert result.stretches(False) == [("chr1", 0, 1000), ("chr3", 0, 300)]
    with pytest.raises(InputError, match="every file"):
        read(small, valid_path=small)


def test_copies_are_found_through_soft_masking_and_intervals(small, tmp_path):
    held = write(tmp_path / "held.fa", {"copy": SMALL["chr2"][:99].lower() + SMALL["chr2"][99:]})
    assert read(small, valid_path=held).totals["bases_in_copied_contigs"] == 500
    bed = write(tmp_path / "most.bed", b"chr2\t0\t450\n")
    result = read(small, valid_path=held, intervals=bed)
    assert result.totals["bases_in_copied_contigs"] == 450
    assert result.stretches(True) == [("copy", 0, 500)]
    # Copies whose held-out stretches coincide leak nothing.
    twins = write(tmp_path / "twins.fa", dict.fromkeys("ab", DRAFT["chr1"]))
    assert read(twins).totals["bases_in_copied_contigs"] == 0


BED = """\
chr1	0	300	train
chr1	200	600	train
chr1	550	700	valid
chr1	900	1000	test
chr2	400	1000	valid
chr2	800	900	train
chrUn	0	10	train
"""


def test_intervals_are_joined_clipped_and_counted(with_bed):
    result = with_bed(BED)
    assert result.stretches(False) == [("chr1", 0, 550)]
    assert result.stretches(True) == [("chr1", 550, 700), ("chr2", 400, 500)]
    assert result.totals["bases_in_overlapping_intervals"] == 50
    assert result.skipped == {
        "bases set aside for testing": 100,
        "bases outside the intervals": 900,
        "ends of intervals that pass their contig's end": 2,
        "intervals on contigs that the FASTA lacks": 1,
    }


@pytest.mark.parametrize(
    "content",
    [
        BED.replace("\t", " "),
        BED.replace("\t", ", "),
        "sep=;\nchrom;start;end;split\n;;;\n" + BED.replace("\t", ";"),
        "".join('"' + line.replace("\t", '","') + '"\n' for line in BED.splitlines()),
        "Our regions, 2024\n\ntrack name=x\n# note\n" + BED.replace("\n", "\t+\t\n\n"),
        "\ufeff" + BED.replace("\n", "\r\n"),
        BED.replace("\n", "\r").strip(),
        BED.replace("train", "Train").replace("valid", "VAL"),
        BED.replace("1000", "1e+03").replace("300", "300.0"),
        BED.replace("1000", "1,000"),
        BED.encode("utf-16"),
        gzip.compress(BED.encode()),
    ],
    ids=range(12),
)
def test_bed_files_as_people_save_them(with_bed, content):
    clean, result = with_bed(BED), with_bed(content)
    assert (result.rows, result.skipped) == (clean.rows, clean.skipped)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no interval"),
        (BED.replace("chr", ""), "contig '1', which the FASTA calls 'chr1'"),
        (BED.replace("chr2", "2"), "contig '2', which the FASTA calls 'chr2'"),
        ("scaffold\t0\t9\n", "which the FASTA lacks"),
        (BED.replace("\t0\t300", "\t-5\t300"), "line 1: cannot read"),
        (BED.replace("\t0\t300", "\tO\t300"), "line 1: cannot read"),
        (BED.replace("1000", "1.000"), "line 4: cannot read"),
        (BED.replace("200\t600", "600\t200"), "line 2: 200 is before 600"),
        (BED.replace("test", "tset"), "line 4: 'tset' is not a known split"),
        ("chr1\t0\t9\tfold0\nchr2\t0\t9\tfold1\n", "'fold0', 'fold1'.*data.valid_labels"),
        ("x" * 200_000, "line 1 is longer"),
        ("chr1\t0\t9\ttrain\nchr8\t0\t9\tvalid\n", "line 2: no held-out.*'chr8'.*valid_contigs"),
        ("chr1\t0\t9\ttrain\nchr3\t400\t500\tvalid\n", "line 2: no held-out"),
    ],
    ids=range(13),
)
def test_bad_bed_files_are_explained(with_bed, content, message):
    with pytest.raises(InputError, match=rf"g\.bed.*{message}"):
        with_bed(content)


@pytest.mark.parametrize("label", ["", "\tpeak1"])
def test_regions_without_a_split_are_split_by_fraction(with_bed, label):
    labels = {"valid_labels": []} if label else {}
    result = with_bed(f"chr1\t100\t800{label}\n", valid_fraction=0.1, **labels)
    assert result.stretches(True) == [("chr1", 450, 550)]
    assert result.stretches(False) == [("chr1", 100, 450), ("chr1", 550, 800)]


def test_regions_that_miss_the_usual_stretch_still_have_both_splits(with_bed):
    result = with_bed("chr1\t0\t200\n", valid_fraction=0.1)
    assert result.stretches(True) == [("chr1", 90, 110)]
    assert result.totals["split_fallback"]
    assert not with_bed("chr1\t0\t200\n", valid_contigs="chr2").stretches(True)


def test_random_intervals_against_a_label_for_each_base(with_bed):
    random = np.random.default_rng(0)
    labels = ["train", "valid", "test"]
    for _ in range(50):
        lines = ["chr3\t0\t1\tvalid"]
        expected = {name: np.full(len(letters), -1) for name, letters in SMALL.items()}
        expected["chr3"][0] = 1
        for _ in range(random.integers(1, 12)):
            name, label = random.choice(["chr1", "chr2"]), random.integers(3)
            start, end = sorted(random.integers(0, 22, 2) * 50)
            lines.append(f"{name}\t{start}\t{end}\t{labels[label]}")
            expected[name][start:end] = np.maximum(expected[name][start:end], label)
        result = with_bed("\n".join(lines), length=64)
        for held in (0, 1):
            found = {
                (n, at) for n, start, end in result.stretches(held) for at in range(start, end)
            }
            assert found == {(n, at) for n in SMALL for at in np.flatnonzero(expected[n] == held)}


@pytest.fixture
def hg38():
    """The real contigs' names and lengths; splitting needs no more."""
    sizes = dict(
        map(str.split, shared_file("data/genome/hg38.chrom.sizes").read_text().splitlines())
    )
    contigs = np.zeros(len(sizes), CONTIG)
    contigs["length"] = contigs["digest"] = list(map(int, sizes.values()))
    return Index(InputFile("hg38.fa", "hg38.fa", 0), list(sizes), contigs, True, 0)


def test_the_human_genome_is_held_out_in_stretches_longer_than_any_row(hg38):
    spans, _ = split([hg38], 0, None, GenomeData())
    sizes = spans["end"] - spans["start"]
    assert sizes.sum() == 3_209_302_674
    assert sizes[spans["valid"]].sum() / sizes.sum() == pytest.approx(0.05, abs=1e-3)
    on_chromosomes = hg38.contigs["length"][spans["contig"]] > 40e6
    assert sizes[on_chromosomes].min() > 1_048_576


def test_borzois_folds(hg38):
    bed = InputFile(str(shared_file("data/genome/sequences_human.bed.gz")), "human.bed.gz", 1)
    spans, account = split([hg38], 0, bed, GenomeData(valid_labels="fold4", test_labels="fold3"))
    sizes = spans["end"] - spans["start"]
    assert sizes.sum() + sum(skipped.count for skipped in account.skipped) == 3_209_302_674
    assert 0.1 < sizes[spans["valid"]].sum() / sizes.sum() < 0.2
    with pytest.raises(InputError, match="no label 'fold9'"):
        split([hg38], 0, bed, GenomeData(valid_labels="fold4", test_labels="fold9"))


@pytest.mark.parametrize("split_by", ["stretch", "contig", "file"])
def test_a_copied_contig_is_on_the_side_of_its_original(tmp_path, split_by):
    for seed in range(30):
        write(tmp_path / f"{seed}.fa", {f"c{seed}": dna(150, seed)})
    held = read(str(tmp_path), split_by=split_by, valid_fraction=0.3).stretches(True)
    for seed in range(30):
        write(tmp_path / f"copy{seed}.fa", {f"c{seed}_copy": dna(150, seed)})
    both = read(str(tmp_path), split_by=split_by, valid_fraction=0.3).stretches(True)
    assert sorted(both) == sorted(held + [(f"{name}_copy", *span) for name, *span in held])


def test_rows_keep_the_strand_and_the_name_of_their_interval(small, tmp_path):
    lines = b"chr1\t0\t150\tup\t0\t+\nchr1\t100\t170\tdown\t0\t-\nchr1\t150\t300\tnext\t0\t+\n"
    bed = str(write(tmp_path / "g.bed", lines))
    source = GenomeSource(GenomeData(path=small, intervals=bed, length=100, valid_fraction=0))
    (rows,) = (item for item in source.read(*source.pieces(), {}) if isinstance(item, Rows))
    found = zip(*(rows.origin[key] for key in ("start", "end", "strand", "interval")), strict=True)
    assert list(found) == [
        (0, 100, "+", "up"),
        (100, 200, "+", "up"),
        (200, 300, "+", "next"),
        (100, 170, "-", "down"),
    ]
    last = GenomeSource.decode({name: values[-1] for name, values in rows.columns.items()}, None)
    assert last["sequence"] == SMALL["chr1"][100:170][::-1].translate(str.maketrans("ACGT", "TGCA"))


def test_splits_are_found_after_a_column_of_names(with_bed):
    result = with_bed("chr1\t0\t64\ta\ttrain\nchr1\t100\t164\tb\tvalid\nchr2\t0\t64\tc\ttest\n")
    assert result.stretches(False) == [("chr1", 0, 64)]
    assert result.stretches(True) == [("chr1", 100, 164)]
