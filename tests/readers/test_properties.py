"""What is written is read back, and no damage gives anything but a value or an `InputError`."""

import csv
import gzip
import io
import json
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestra import InputError
from orchestra.contract import text
from tests.readers import formats
from tests.readers.formats import FORMATS, file_at

few = settings(max_examples=30)
endings = st.sampled_from(["\n", "\r\n", "\r"])
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
separators = st.sampled_from("\t,;|")
words = st.text("ABCab019_-.é", max_size=5).map("N{}".format)
phrases = st.text("ab1 ,;'\"é", max_size=5).map("N{}z".format)
numbers = st.integers(0, 3 * 10**9)
bases = st.text("ACGT", min_size=1, max_size=4)
styles = st.tuples(endings, encodings, st.booleans(), st.integers(4, 64))


def lists(elements, least=1, **options):
    return st.lists(elements, min_size=least, max_size=6, **options)


def table(rows, separator):
    lines = io.StringIO()
    csv.writer(lines, delimiter=separator, lineterminator="\n").writerows(rows)
    return lines.getvalue()


@contextmanager
def saved(style, files):
    """The path of the first file. Small chunks put a boundary at every kind of place."""
    ending, encoding, packed, chunk = style
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(text, "CHUNK_BYTES", chunk):
        for name, content in files.items():
            content = content.replace("\n", ending).encode(encoding)
            Path(folder, name).write_bytes(gzip.compress(content) if packed else content)
        yield Path(folder, next(iter(files)))


@given(styles, lists(st.text("a \té\x0c\x85\u2028𝄞", max_size=99)), st.integers(1, 200))
def test_lines(style, lines, limit):
    with saved(style, {"a": "".join(f"{line}\n" for line in ["top", *lines])}) as path:
        assert list(file_at(path).lines()) == ["top", *lines]
        sizes = [6 if style[1] == "utf-8-sig" else 3, *(len(line.encode()) for line in lines)]
        if too_long := [number for number, size in enumerate(sizes, 1) if size > limit]:
            with pytest.raises(InputError, match=f"line {too_long[0]} is longer"):
                list(file_at(path).lines(max_bytes=limit))
        else:
            assert list(file_at(path).lines(max_bytes=limit)) == ["top", *lines]


@settings(max_examples=100)
@given(
    styles,
    lists(st.tuples(words, st.text("ACGTN", min_size=1, max_size=99))),
    st.integers(1, 99),
    st.sampled_from(["\n", "", "\n\n", "\n;GATTACA > CAT\n"]),
)
def test_fasta(style, contigs, width, between):
    content = between.join(
        f">{name} a GATTACA\n" + "\n".join(dna[at : at + width] for at in range(0, len(dna), width))
        for name, dna in contigs
    )
    with saved(style, {"g.fa": content}) as path:
        assert formats.fasta(path) == list(map(list, contigs))


@few
@given(styles, separators, lists(st.tuples(words, numbers, numbers, words.map(str.lower))))
def test_bed(style, separator, spans):
    rows = [[name, start, start + size, label] for name, start, size, label in spans]
    with saved(style, {"g.bed": table(rows, separator)}) as path:
        assert formats.bed(path) == rows


@few
@given(styles, lists(st.tuples(words, numbers, words, bases, lists(bases))), st.integers(0, 50))
def test_vcf(style, records, samples):
    rows = [[*record[:4], ",".join(record[4]), *["0|1"] * samples] for record in records]
    with saved(style, {"v.vcf": "##fileformat=VCFv4.3\n" + table(rows, "\t")}) as path:
        assert formats.vcf(path) == list(map(list, records))


@few
@given(styles, separators, lists(words, 2, unique=True), st.booleans(), st.booleans())
def test_gene_list(style, separator, genes, headed, numbered):
    rows = [["", "symbol"]] * headed + list(enumerate(genes))
    with saved(style, {"a": table([row[not numbered :] for row in rows], separator)}) as path:
        assert formats.gene_list(path) == genes


@few
@given(styles, separators, st.dictionaries(words, st.floats(-9, 9, width=32), min_size=1))
def test_gene_vectors(style, separator, firsts):
    rows = [[gene, first, 0.5, -2.0] for gene, first in firsts.items()]
    with saved(style, {"a": table([[len(rows), 3], *rows[::-1]], separator)}) as path:
        assert formats.gene_vectors(path, list(firsts)) == [row[1:] for row in rows]


@st.composite
def matrices(draw):
    genes, cells = draw(lists(words, 2, unique=True)), draw(lists(phrases, 2, unique=True))
    values = st.just(0) | st.integers(0, 10**6) | st.floats(0, 1e6)
    return [genes, cells, [[draw(values) for _ in genes] for _ in cells]]


@few
@given(styles, separators, matrices(), st.sampled_from(["rows", "columns"]))
def test_expression_table(style, separator, matrix, genes_in):
    genes, cells, values = matrix
    rows = [["", *genes], *([cell, *row] for cell, row in zip(cells, values, strict=True))]
    rows = zip(*rows, strict=True) if genes_in == "rows" else rows
    with saved(style, {"m.csv": table(rows, separator)}) as path:
        assert formats.matrix(path, genes_in=genes_in) == matrix


@few
@given(styles, matrices(), st.randoms(use_true_random=False))
def test_matrix_market(style, matrix, random):
    genes, _, values = matrix
    cells = [f"AC-{number}" for number in range(len(values))]
    entries = [
        (gene, cell, value)
        for cell, row in enumerate(values, 1)
        for gene, value in enumerate(row, 1)
        if value
    ]
    random.shuffle(entries)
    content = table([(len(genes), len(cells), len(entries)), *entries], " ")
    files = {
        "matrix.mtx": f"%%MatrixMarket matrix coordinate real general\n{content}",
        "genes.tsv": table(enumerate(genes), "\t"),
        "barcodes.tsv": "\n".join(cells),
    }
    with saved(style, files) as path:
        assert formats.matrix(path) == [genes, cells, values]


@few
@given(styles, separators, lists(st.tuples(phrases.map("{}.wav".format), words)))
def test_audio_lists(style, separator, listed):
    nemo = (json.dumps({"audio_filepath": path, "speaker": who}) for path, who in listed)
    kaldi = {
        "wav.scp": "".join(f"u{n} {path}\n" for n, (path, _) in enumerate(listed)),
        "utt2spk": "".join(f"u{n} {who}\n" for n, (_, who) in enumerate(listed)),
    }
    columns = {"a.csv": table([("path", "speaker"), *listed], separator)}
    for files in kaldi, columns, {"a.jsonl": "\n".join(nemo)}:
        with saved(style, files) as path:
            assert [tuple(entry[1:3]) for entry in formats.recordings(path)] == listed
    for name, start, end in ("a.txt", "", ""), ("a.tsv", "root\n", "\t7"):
        with saved(style, {name: start + "".join(f"{path}{end}\n" for path, _ in listed)}) as path:
            found = [entry[:2] for entry in formats.recordings(path)]
            assert found == [[start.strip(), path] for path, _ in listed]


@few
@given(styles, separators, lists(phrases, 2), st.permutations([0, 1]), st.booleans())
def test_label_table(style, separator, labels, order, headed):
    names = [f"{number}.wav" for number in range(len(labels))]
    rows = [("file", "label")] * headed + list(zip(names, labels, strict=True))[::-1]
    with saved(style, {"a": table([[row[n] for n in order] for row in rows], separator)}) as path:
        assert formats.labels(path, names) == labels


DEBRIS = [b"", *(bytes([byte]) for byte in b'\n\r\t ,;"#>%-.09e\0\xff'), b"9" * 30, "²".encode()]


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=25)
@given(lists(st.tuples(st.integers(0, 200), st.integers(0, 9), st.sampled_from(DEBRIS))))
def test_damage_gives_a_value_or_an_input_error(name, edits):
    form = FORMATS[name]
    content = bytearray(form.text.encode())
    for at, size, debris in edits:
        at %= len(content) + 1
        content[at : at + size] = debris
    with tempfile.TemporaryDirectory() as folder, suppress(InputError):
        assert isinstance(form.read(form.save(Path(folder), content)), list)
