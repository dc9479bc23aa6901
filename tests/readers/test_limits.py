"""What is beyond a limit is refused, and real use is not."""

import bz2
import gzip
import lzma

import pytest

from orchestra import InputError
from orchestra.contract import tables, text
from orchestra.inference import labels
from orchestra.workloads.expression.readers import market, table
from orchestra.workloads.genome import bed, fasta, vcf
from tests.readers.formats import FORMATS, file_at
from tests.support import ROOT

MIB = 1 << 20


def refused(folder, name, content, message):
    form = FORMATS[name]
    path = form.save(folder, content)
    with pytest.raises(InputError, match=f"{form.name}.*{message}"):
        form.read(path)
    path.unlink()


@pytest.mark.parametrize("name", FORMATS)
def test_a_bomb_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "ALWAYS_UNPACKED_BYTES", 2 * MIB)
    monkeypatch.setattr(text, "MAX_EXPANSION", 10)
    bomb = gzip.compress(b"\n" * MIB) * 100
    refused(tmp_path, name, bomb, "over 10 times its size")


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_none_of_a_bomb_reaches_a_reader_or_a_spill(tmp_path, monkeypatch, pack):
    if pack is not gzip.compress:  # These are slow to unpack.
        monkeypatch.setattr(text, "ALWAYS_UNPACKED_BYTES", 48 * MIB)
    (tmp_path / "g.fa").write_bytes(pack(b">c\n") + pack(b"A" * MIB) * 300)
    written = []
    with pytest.raises(InputError, match=r"g\.fa unpacks to over .* unpack it yourself"):
        fasta.scan(file_at(tmp_path / "g.fa"), written.append)
    assert not written


def test_a_masked_chromosome_on_one_line_is_neither_a_bomb_nor_too_long(tmp_path):
    """The length of chromosome 1, and as tightly packed as gzip can."""
    (tmp_path / "g.fa").write_bytes(gzip.compress(b">chr1\n") + gzip.compress(b"N" * MIB) * 238)
    assert fasta.scan(file_at(tmp_path / "g.fa")).bases == 238 * MIB > 248_956_422


@pytest.mark.parametrize(("mark", "excess"), [(">", 1), (">", 3 * MIB), (";", 3 * MIB)])
def test_a_fasta_header_has_a_limit(tmp_path, mark, excess):
    form, longest = FORMATS["fasta"], f"{mark}x ".ljust(fasta.MAX_HEADER_BYTES, "A")
    found = form.read(form.save(tmp_path, f">c\nAC\n{longest}\nGT\n"))
    assert found == ([["c", "AC"], ["x", "GT"]] if mark == ">" else [["c", "ACGT"]])
    content = f">c\nAC\n{longest}{'A' * excess}\nGT\n"
    refused(tmp_path, "fasta", content, f"line 3: the '{mark}' line is longer than 1,048,576")


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("bed", bed.MAX_LINE_BYTES),
        ("vcf", vcf.MAX_LINE_BYTES),
        ("genes in rows", table.MAX_LINE_BYTES),
        *((name, text.MAX_LINE_BYTES) for name in ("matrix.mtx", "nemo", "wav.scp", "labels")),
    ],
)
def test_an_endless_line_is_refused(tmp_path, monkeypatch, name, limit):
    monkeypatch.setattr(text, "MAX_EXPANSION", 2000)  # So that the file may be small.
    content = gzip.compress(b"\n") + gzip.compress(b"x" * MIB) * 1000
    refused(tmp_path, name, content, f"line 2 is longer than {limit:,} bytes")


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("genes in rows", tables.MAX_COLUMNS),
        ("gene vectors", tables.MAX_COLUMNS),
        ("labels", labels.MAX_COLUMNS),
    ],
)
def test_too_many_columns_are_refused(tmp_path, name, limit):
    refused(tmp_path, name, "a,b\n" + "," * limit, f"line 2 has more than {limit:,} columns")


def test_too_many_features_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(market, "MAX_FEATURES", 2)
    refused(tmp_path, "features.tsv", FORMATS["features.tsv"].text, "more than 2 features")


def test_the_manual_states_each_limit():
    page = (ROOT / "docs/data.md").read_text().partition("## Limits")[2]
    sizes = (fasta.MAX_HEADER_BYTES, vcf.MAX_LINE_BYTES, table.MAX_LINE_BYTES)
    for size in (*sizes, text.MAX_LINE_BYTES, text.ALWAYS_UNPACKED_BYTES):
        assert f" {size // MIB} MiB" in page
    for count in bed.MAX_LINE_BYTES, tables.MAX_COLUMNS, labels.MAX_COLUMNS:
        assert f" {count:,} " in page
    assert f" {text.MAX_EXPANSION} times" in page
