import bz2
import codecs
import gzip
import lzma
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from orchestra import InputError, find_files
from orchestra.contract import text
from orchestra.workloads.genome import GenomeData, GenomeSource, indexed, rows, spans
from orchestra.workloads.genome.fasta import scan
from tests.genome.helpers import PAD, UNK, bgzf, collect, dna, fasta, parse, read, write
from tests.support import ROOT, shared_file

CONTIGS = {
    "chr1": dna(700, 1) + "N" * 350 + dna(450, 2, "ACGTacgtACGTnRy"),
    "full-lines": dna(120, 3),
    "empty": "",
    "tiny": "g",
    "é|x>y": dna(333, 4),
}
CLEAN = fasta(CONTIGS)
VARIANTS = {
    "gzip": gzip.compress(CLEAN),
    "gzip in two members": gzip.compress(CLEAN[:999]) + gzip.compress(CLEAN[999:]),
    "bgzf": b"".join(bgzf(CLEAN)),
    "bzip2": bz2.compress(CLEAN),
    "xz": lzma.compress(CLEAN),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "mixed line ends": CLEAN.replace(b"A\n", b"A\r\n").replace(b"C\n", b"C\r"),
    "byte-order mark": codecs.BOM_UTF8 + CLEAN,
    "marks of joined files": CLEAN.replace(b"\n>", b"\n" + codecs.BOM_UTF8 + b">"),
    "utf-16": CLEAN.decode().encode("utf-16"),
    "utf-16 with no mark": CLEAN.decode().encode("utf-16-be"),
    "cp1252": CLEAN.decode().encode("cp1252"),
    "blank lines between records": b"\n\n" + CLEAN.replace(b"\n>", b"\n\n\n>") + b"\n\n",
    "blank lines inside records": CLEAN.replace(b"G\n", b"G\n\n"),
    "trailing spaces": CLEAN.replace(b"\n", b" \t\n"),
    "space before names": CLEAN.replace(b"\n>", b"\n> "),
    "comments": b"; made > by hand\n" + CLEAN.replace(b"description\n", b"description\n;note\n"),
    "ragged": CLEAN.replace(b"AC", b"A\nC"),
    "unwrapped": fasta(CONTIGS, 10**6),
    "one base a line": fasta(CONTIGS, 1),
    "no final newline": CLEAN.rstrip(),
    "joined without a newline": CLEAN.replace(b"\n>\xc3", b">\xc3"),
    "rna": CLEAN.replace(b"T", b"U"),
}


@pytest.fixture(params=["whole", "in small parts"])
def sizes(request, monkeypatch):
    """With small parts, every kind of boundary falls inside these files."""
    if request.param != "whole":
        monkeypatch.setattr(text, "CHUNK_BYTES", 53)
        monkeypatch.setattr(spans, "SPAN_BYTES", 211)
        monkeypatch.setattr(rows, "PIECE_ROWS", 7)
        monkeypatch.setattr(rows, "READ_BASES", 300)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_rows_of_the_clean_file(tmp_path, sizes, variant):
    clean = read(write(tmp_path / "clean/g.fa", CLEAN)).check({"g.fa": CONTIGS})
    result = read(write(tmp_path / "g.fa", VARIANTS[variant]))
    assert result.rows == clean.rows
    assert result.skipped == clean.skipped


def test_any_layout_of_lines_gives_the_same_letters(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    in_place = []
    for seed in range(300):
        monkeypatch.setattr(text, "CHUNK_BYTES", int(random.integers(24, 90)))
        sizes = random.integers(1, 200, random.integers(1, 4))
        contigs = {f"c{n}": dna(size, seed + n, "ACGTacgtN") for n, size in enumerate(sizes)}
        ending = random.choice(["\n", "\r\n", "\r", "\n\n"])
        content = fasta(contigs, random.integers(1, 150)).decode().replace("\n", ending)
        if seed % 2:  # One line break too many, or one too few.
            at = random.choice([n for n, c in enumerate(content) if c in "ACGT"]) + 1
            rest = content[at:]
            content = content[:at] + (rest.lstrip() if rest[0].isspace() else "\n" + rest)
        path = write(tmp_path / "g.fa", content.encode())
        read(path, length=int(random.integers(2, 70))).check({"g.fa": contigs})
        in_place.append(scan(find_files(path)[0]).in_place)
    assert all(in_place[::2]), "a regular file needs no copy"
    assert not all(in_place[1::2])


def index_or_error(index, *arguments):
    try:
        found = index(*arguments)
    except InputError as error:
        return str(error)
    return found.names, found.contigs.tolist(), found.in_place, found.bases


def test_a_scan_in_spans_gives_the_index_or_the_error_of_one_pass(tmp_path, monkeypatch):
    random, kinds = np.random.default_rng(0), set()
    extras = b"", b">\n", b"\n>\n", b"\n;a > b\n", b"\n\n", b" ", b"!", codecs.BOM_UTF8
    for content in [*VARIANTS.values(), b">a\n>b\n" * 300, b";note\n" * 99 + CLEAN] * 12:
        monkeypatch.setattr(spans, "SPAN_BYTES", int(random.choice([7, 61, 300, 900])))
        monkeypatch.setattr(spans, "_READ_BYTES", int(random.integers(1, 99)))
        at, extra = random.integers(len(content)), extras[random.integers(len(extras))]
        path = write(tmp_path / "g.fa", content[:at] + extra + content[at:])
        source, (file,) = GenomeSource(GenomeData(path=path)), find_files(path)
        whole = index_or_error(scan, file)
        assert (
            index_or_error(lambda *given: indexed.index_files(*given)[0], source, [file]) == whole
        )
        kinds.add("error" if isinstance(whole, str) else whole[2])
    assert kinds == {"error", True, False}


def test_spans_hold_each_contig_once(tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "SPAN_BYTES", 5)
    (file,) = find_files(write(tmp_path / "g.fa", b">a\nA\n>b\nCCCCCCCC\n>c\nG"))
    found = [b"".join(spans.span_from(file, at).chunks()) for at in range(0, file.size, 5)]
    assert found == [b">a\nA\n", b">b\nCCCCCCCC\n", b"", b">c\nG", b""]


def test_letters_become_tokens(tmp_path):
    path = write(tmp_path / "g.fa", b">c\nACGTUNacgtunRy-\n")
    ((*_, tokens, soft_mask),) = read(path, length=17, valid_fraction=0).rows
    assert list(tokens) == [7, 8, 9, 10, 10, 11] * 2 + [UNK] * 3 + [PAD] * 2
    assert list(soft_mask) == [0b11000000, 0b00101111, 0]
    row = {"tokens": tokens, "soft_mask": soft_mask}
    assert GenomeSource.decode(row, None) == {"sequence": "ACGTTNacgttn???"}


def test_rows_that_are_mostly_n_are_dropped_and_counted(tmp_path):
    contigs = {"c": "N" * 51 + dna(49) + "N" * 50 + dna(50) + "NNA", "short": "ACG", "none": ""}
    path = write(tmp_path / "g.fa", contigs)
    result = read(path, valid_fraction=0).check({"g.fa": contigs})
    assert result.stretches(False) == [("c", 100, 200), ("short", 0, 3)]
    assert result.skipped == {"bases in rows that are mostly N": 103, "contigs with no bases": 1}
    assert read(path, max_n_fraction=1).totals["bases_kept"] == 206


@pytest.mark.parametrize("pattern", ["", "**/[ab].*"])
def test_many_species_may_share_contig_names(tmp_path, sizes, pattern):
    names = ("a.fa", "b.FASTA", "more/a.fna.gz")
    genomes = {name: {"chr1": dna(450, seed)} for seed, name in enumerate(names)}
    for name, contigs in genomes.items():
        write(tmp_path / name, gzip.compress(fasta(contigs)) if name.endswith("gz") else contigs)
    write(tmp_path / "a.fa.fai", b"chr1\t7\t6\t60\t61\n")
    write(tmp_path / "README.txt", b"Three species.")
    before = {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}
    read(str(tmp_path / pattern)).check(genomes)
    assert before == {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}


def test_a_name_that_repeats_within_a_file_loses_nothing(tmp_path):
    result = read(write(tmp_path / "g.fa", b">c\nAAAA\n>c\nCC\n>\nG\n"), valid_fraction=0)
    assert [row[1:4] for row in result.rows] == [("c", 0, 4), ("c", 0, 2), ("unnamed3", 0, 1)]
    assert result.totals["repeated_names"] == 1


def test_an_unpacked_file_may_still_be_called_gz(tmp_path):
    read(write(tmp_path / "g.fa.gz", CLEAN)).check({"g.fa.gz": CONTIGS})


@pytest.mark.parametrize("variant", ["gzip", "ragged"])
def test_a_large_file_is_spilled_once(tmp_path, monkeypatch, variant):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    monkeypatch.setattr(indexed, "SPILL_BASES", 100)
    monkeypatch.setattr(rows, "PIECE_ROWS", 3)
    read(write(tmp_path / "g.fa", VARIANTS[variant])).check({"g.fa": CONTIGS})
    assert len(list(tmp_path.glob("scratch/*/*/letters"))) == 1


def test_many_short_contigs_and_files_share_a_piece(tmp_path):
    letters = dna(30_000)
    genomes = {
        f"{file}.fa": {f"c{at}": letters[at : at + 20 + file] for at in range(300)}
        for file in range(70)
    }
    for name, contigs in genomes.items():
        write(tmp_path / name, contigs)
    assert len(GenomeSource(GenomeData(path=str(tmp_path))).pieces()) == 1
    assert len(read(str(tmp_path)).check(genomes).rows) == 21_000


@pytest.mark.parametrize(
    "name",
    [
        "NC_008253.fna.gz",
        "lambda_virus.fa.gz",
        "mg1655_contigs.fasta.gz",
        "chr3.42M.fa",
        "chr2R.2M-7M.fa.gz",
        "hg38_piece_softmasked.fa",
        "q.fa",
    ],
)
def test_real_genomes(name):
    path = shared_file(f"data/genome/{name}")
    result = read(str(path), length=1024).check({name: parse(path)})
    assert not result.skipped
    assert result.stretches(True)


PROTEIN = b">sp|P69905\nMVLSPADKTNVKAAWGKVGAHAGEYGAEALERMFLSFPTTKTYFPHF\n"
LONG = fasta({"c": dna(3000)})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n \n", "is empty"),
        (gzip.compress(b""), "is empty"),
        (b">a\n>b\n", "has names but no sequence"),
        (b"\nMy genome\n>a\nACGT\n", "not FASTA: line 2 begins 'My genome'"),
        (b"ACGTACGT\n", "not FASTA: line 1"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not FASTA"),
        (b"@read1\nACGT\n+\nIIII\n", "FASTQ"),
        (gzip.compress(b"@read1\nACGT\n+\n>III\n"), "FASTQ"),
        (b"LOCUS       NC_001416\n", "GenBank"),
        (b"PK\x03\x04....", "ZIP"),
        (PROTEIN, "line 2: this is protein"),
        (PROTEIN.lower(), "protein"),
        (LONG + PROTEIN, "line 53: this is protein"),
        (LONG + b"ACG7\n", "line 52: '7' is not a base"),
        (LONG.replace(b"\n", b"\r\n") + b"ACGE\r\n", "line 52: 'E' is not a base"),
        (LONG + b"\0" * 99, r"line 52: '\\x00' is not a base"),
        (gzip.compress(LONG)[:-4], "truncated"),
        (gzip.compress(LONG)[:500], "truncated"),
        (b"".join(bgzf(LONG)[:-2]), "truncated"),
        (gzip.compress(LONG)[:-8] + bytes(8), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"g\.fa.*{message}"):
        read(write(tmp_path / "g.fa", content))


def test_an_endless_name_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1: the '>' line is longer"):
        read(write(tmp_path / "g.fa", b">c " + b"ACGT" * (1 << 20)))


def test_a_file_that_shrinks_or_goes_after_the_first_pass_is_refused(tmp_path):
    source = GenomeSource(GenomeData(path=write(tmp_path / "g.fa", LONG)))
    (piece,) = source.pieces()
    os.truncate(tmp_path / "g.fa", 1000)
    with pytest.raises(InputError, match="changed while"):
        list(source.read(piece, {}))
    os.remove(tmp_path / "g.fa")
    with pytest.raises(InputError, match="Cannot read"):
        list(source.read(piece, {}))


FORKED_READERS = """
import multiprocessing, pickle, sys
from tests.genome.helpers import collect

source, pieces = pickle.load(sys.stdin.buffer)

def epoch(_):
    return collect(item for piece in pieces for item in source.read(piece, {})).rows

open_reader = source.read(pieces[-1], {})
next(open_reader)
with multiprocessing.get_context("fork").Pool(8) as pool:
    pickle.dump(pool.map(epoch, range(64), chunksize=1), sys.stdout.buffer)
"""


def test_concurrent_readers_never_share_a_handle(tmp_path, monkeypatch):
    """Loader workers that forked with one FASTA handle raced on its offset, and got wrong rows."""
    monkeypatch.setattr(rows, "PIECE_ROWS", 16)
    contigs = {f"c{seed}": dna(512, seed) for seed in range(160)}
    source = GenomeSource(GenomeData(path=write(tmp_path / "g.fa", contigs), length=256))
    pieces = source.pieces()

    def epoch(_):
        return collect(item for piece in pieces for item in source.read(piece, {}))

    expected = epoch(0).check({"g.fa": contigs}).rows
    assert [end - start for _, _, start, end, *_ in expected] == [256] * 320
    with ThreadPoolExecutor(8) as threads:
        assert all(result.rows == expected for result in threads.map(epoch, range(16)))
    # A process of its own, since forking one that has threads is unsafe.
    forked = subprocess.check_output(
        [sys.executable, "-c", FORKED_READERS], input=pickle.dumps((source, pieces)), cwd=ROOT
    )
    assert pickle.loads(forked) == [expected] * 64
