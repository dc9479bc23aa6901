"""However a file was saved, it gives the right value or a message that names the cause."""

import bz2
import gzip
import lzma
import os

import pytest

from orchestra import InputError, find_files
from orchestra.workloads.audio.recordings import find_recordings
from orchestra.workloads.audio.settings import AudioData
from tests.readers import formats
from tests.readers.formats import FORMATS, GENES


def rows(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


CHANGES = {
    "clean": str,
    "commas": lambda text: text.replace("\t", ","),
    "semicolons": lambda text: text.replace("\t", ";"),
    "spaces": lambda text: text.replace("\t", " "),
    "upper case": str.upper,
    "lower case": str.lower,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz of utf-16": lambda text: lzma.compress(text.encode("utf-16")),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "dos": lambda text: text.replace("\n", "\r\n") + "\x1a",
    "no last line ending": str.rstrip,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "rows of empty cells": rows(lambda line: f"{line}\n\t\t"),
    "title": lambda text: f"Our second try\n\n{text}",
    "title of one word": lambda text: f"Results\n\n{text}",
}
SEPARATORS, TITLES = ("commas", "semicolons"), ("title", "title of one word")
REFUSED = {
    ("fasta", TITLES): "not FASTA: line 1 begins .* remove what is above it",
    ("vcf", SEPARATORS): "line 3: cannot read .* with tabs between",
    ("matrix.mtx", SEPARATORS + TITLES): "line 1: expected '%%MatrixMarket matrix",
    ("barcodes.tsv", TITLES): "has 3 barcodes.* a title or a header",
    ("gene vectors", ("lower case",)): "It has 'cd4'.* the vocabulary has 'TP53'",
    ("wav.scp", (*SEPARATORS, "title of one word")): "line 1: write an id, a space",
    ("wav.scp", ("upper case",)): "line 1: .*has no recording 'r1'",
    ("segments", SEPARATORS + TITLES): "line 1: write an (id|utterance)",
    ("segments", ("upper case",)): "line 1: .*has no recording 'R1'",
    ("utt2spk", (*SEPARATORS, "title of one word")): "line 1: write an id, a space",
    ("utt2spk", ("upper case",)): "names none of the utterances, such as 'u1'",
    ("nemo", TITLES): "line 1 is not a JSON object",
}
MESSAGES = {(name, change): text for (name, changes), text in REFUSED.items() for change in changes}


def folded(value):
    if isinstance(value, list):
        return list(map(folded, value))
    return value.lower() if isinstance(value, str) else value


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", FORMATS)
def test_the_same_value_or_the_cause(tmp_path, name, change):
    form = FORMATS[name]
    path = form.save(tmp_path, CHANGES[change](form.text))
    if message := MESSAGES.get((name, change)):
        with pytest.raises(InputError, match=message) as caught:
            form.read(path)
        assert form.name in str(caught.value)
    elif change.endswith("case"):  # A name keeps the case that it was written in.
        assert folded(form.read(path)) == folded(form.value)
    else:
        assert form.read(path) == form.value


TABLE = "gene;AAACCTGA-1;TTTGGTCA-1\nTP53;1;0\nCD4;0;1.200\nHLA-A;2,5;4\n"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("bed", "chr1 1,000 2,000\n", [["chr1", 1000, 2000, ""]]),
        ("bed", "my contig\t0\t9\nc\t1\t2\n", [["my contig", 0, 9, ""], ["c", 1, 2, ""]]),
        ("gene list", "note,HGNC symbol\na,TP53\nb,CD4\nc,HLA-A\n", GENES),
        ("gene list", '"gene"\n"1" "TP53"\n"2" "CD4"\n"3" "HLA-A"\n', GENES),
        ("gene list", "Gene panel\nGene.Name\nTP53\nCD4\nHLA-A\n", GENES),
        ("gene list", "TP53,gene\nCD4,gene\nHLA-A,gene\n", GENES),
        ("gene list", ",n_cells\nTP53,3\nCD4,4\nHLA-A,5\n", GENES),
        ("gene list", "TP53\n\nCD4\nHLA-A\n", GENES),
        ("gene list", "Marker genes\nsymbol\nTP53\nCD4\nsymbol\nHLA-A\n", GENES),
        ("utt2spk", '"u1" "ann"\n"u2" "bo"\n', formats.SEGMENTS),
        ("fairseq", "/data\nA note\né.wav\t1\nb.wav\t7\n", formats.listed("/data")),
        ("audio table", "size\tsound\n7\té.wav\n8\tb.wav\n", formats.listed()),
        ("audio table", 'file,note\né.wav,"x\nb.wav,y\n', formats.listed()),
        ("plain list", "Audio file list\né.wav,\nb.wav,\n", formats.listed()),
        ("labels", 'b.wav,"dog\né.wav,cat\nc.wav,cat\nd.wav,dog\n', ["cat", "dog", "cat", "dog"]),
    ],
)
def test_other_layouts(tmp_path, name, text, value):
    assert FORMATS[name].read(FORMATS[name].save(tmp_path, text)) == value


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("bed", "chr1,O,300\nchr2,0,9\n", "line 1: cannot read 'chr1,O,300'"),
        ("gene list", "TP53,CD4,HLA-A\n", "is a single row"),
        ("gene list", "Panel\n\nTP53\nCD4\n", "line 1: 'Panel' stands apart like a title"),
        ("gene list", "Our panel\nTP53\nCD4\n", "line 1: 'Our panel' is no gene's name.*with #"),
        ("gene list", "CD4\ngene\nTP53\n", "line 1: 'CD4' stands above the heading in line 2"),
        ("audio table", "size\tspeaker\n7\ta\n", "has no column of paths"),
        ("audio table", "a.wav\npath\nz.wav\n", "line 1 stands above the header"),
        ("genes in rows", TABLE, "line 3 .*'1.200' has a point, but .* decimal commas"),
        ("nemo", '{"audio_filepath": "a\\u0000.wav"}', "line 1: .* cannot be a path"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        FORMATS[name].read(FORMATS[name].save(tmp_path, text))


def test_a_fairseq_entry_of_another_kind_is_no_title(tmp_path):
    path = FORMATS["fairseq"].save(tmp_path, "/data\na.zip:0:9\t1\nb.wav\t7\n")
    found = [entry[:2] for entry in formats.recordings(path)]
    assert found == [["/data", "a.zip:0:9"], ["/data", "b.wav"]]


def test_a_list_finds_a_file_whose_own_name_is_not_utf_8(tmp_path):
    (recording := tmp_path / os.fsdecode(b"caf\xe9.wav")).touch()
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"caf\xe9.wav\n"))
    (found,) = find_recordings(AudioData(path=str(tmp_path / "a.txt.gz")))
    assert (found.file.uri, found.problem) == (str(recording), None)


def test_a_folder_with_nothing_to_read_names_each_suffix_once(tmp_path):
    with pytest.raises(InputError, match=r"ending in \.fa, \.fna, compressed or not\. Correct"):
        find_files(tmp_path, [".fa", ".fa.gz", ".fna", ".fna.bgz"])
