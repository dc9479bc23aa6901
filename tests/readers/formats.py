"""A small file of each text format, its reader, and what it holds."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from orchestra import find_files
from orchestra.inference.labels import LabelTable
from orchestra.workloads.audio.lists import read_list
from orchestra.workloads.expression.readers.files import find_matrices
from orchestra.workloads.expression.readers.formats import open_matrix
from orchestra.workloads.expression.readers.gene_files import read_gene_list, read_gene_vectors
from orchestra.workloads.expression.readers.matrix import INDEX
from orchestra.workloads.expression.settings import ExpressionData
from orchestra.workloads.genome.bed import listed_intervals
from orchestra.workloads.genome.reference import open_reference
from orchestra.workloads.genome.vcf import read_vcf


def file_at(path):
    return find_files(path)[0]


def fasta(path):
    with open_reference(file_at(path)) as genome:
        return [
            [name, genome.letters(number, 0, length) if length else ""]
            for number, (name, length) in enumerate(zip(genome.names, genome.lengths, strict=True))
        ]


def bed(path):
    return [[*one[:3], one.label or one.name] for one in listed_intervals(file_at(path))]


def vcf(path):
    return [list(record[1:]) for record in read_vcf(file_at(path))]


def gene_list(path):
    return read_gene_list(file_at(path))


def gene_vectors(path, genes=("TP53", "CD4", "HLA-A")):
    return read_gene_vectors(file_at(path), genes).tolist()


def matrix(path, **settings):
    """Its genes, its cells and its rows."""
    with tempfile.TemporaryDirectory() as folder:

        def spill(_, write):
            write(Path(folder))
            return Path(folder)

        (found,) = find_matrices(path, "data.path")
        with open_matrix(found, ExpressionData(**settings), (), spill) as opened:
            values = opened.read(0, opened.cells).toarray().tolist()
            return [opened.names[INDEX], opened.barcodes(0, opened.cells), values]


def market(path):
    return matrix(path.with_name("matrix.mtx"))


def recordings(path):
    entries = read_list(file_at(path))
    return [[entry.root, entry.path, entry.speaker, entry.start, entry.end] for entry in entries]


def kaldi(path):
    return recordings(path.with_name("wav.scp"))


def labels(path, names=("é.wav", "b.wav", "c.wav", "d.wav")):
    origins = {"name": names, "file": names, "start": ["0"] * len(names), "end": [""] * len(names)}
    return LabelTable(file_at(path)).columns(origins, None, None)[0]


class Format(NamedTuple):
    name: str
    read: Callable
    text: str
    """With tabs between its fields."""
    value: list
    beside: tuple[tuple[str, str], ...] = ()
    """The names and texts of the files that belong with it."""

    def save(self, folder, content):
        for name, text in self.beside:
            (folder / name).write_text(text, "utf-8")
        (folder / self.name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / self.name


GENES, CELLS = ["TP53", "CD4", "HLA-A"], ["AAACCTGA-1", "TTTGGTCA-1"]
MATRIX = [GENES, CELLS, [[1, 0, 2.5], [0, 1200, 4]]]
MARKET = {
    "matrix.mtx": "%%MatrixMarket\tmatrix\tcoordinate\treal\tgeneral\n%\tmade\n3\t2\t4\n"
    "1\t1\t1\n3\t1\t2.5\n2\t2\t1200\n3\t2\t4\n",
    "features.tsv": "".join(f"ENSG0000000{n}\t{g}\tGene Expression\n" for n, g in enumerate(GENES)),
    "barcodes.tsv": "\n".join([*CELLS, ""]),
}
KALDI = {
    "wav.scp": "r1\té.wav\nr2\tb.wav\n",
    "segments": "u1\tr1\t0\t1.5\nu2\tr2\t2\t3\n",
    "utt2spk": "u1\tann\nu2\tbo\n",
}
SEGMENTS = [["", "é.wav", "ann", 0, 1.5], ["", "b.wav", "bo", 2, 3]]


def listed(root="", speakers=(None, None)):
    return [[root, "é.wav", speakers[0], 0, None], [root, "b.wav", speakers[1], 0, None]]


FORMATS = {
    "fasta": Format(
        "g.fa",
        fasta,
        ">chré first\nACGT\nNNac\nG\n>chr2\nTTGA\n",
        [["chré", "ACGTNNACG"], ["chr2", "TTGA"]],
    ),
    "bed": Format(
        "g.bed",
        bed,
        "chré\t0\t1200\ttrain\nchr2\t5\t9\tvalid\n",
        [["chré", 0, 1200, "train"], ["chr2", 5, 9, "valid"]],
    ),
    "vcf": Format(
        "v.vcf",
        vcf,
        "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\n"
        "chré\t1200\trs1\tA\tC\t50\nchr2\t7\t.\tGT\tG\t.\n",
        [["chré", 1200, "rs1", "A", ["C"]], ["chr2", 7, ".", "GT", ["G"]]],
    ),
    "gene list": Format("genes.txt", gene_list, "gene\nTP53\nCD4\nHLA-A\n", GENES),
    "gene table": Format(
        "genes.tsv", gene_list, "symbol\tnote\nTP53\té\nCD4\tb\nHLA-A\tc\n", GENES
    ),
    "gene vectors": Format(
        "vectors.tsv",
        gene_vectors,
        "gene\tx\ty\nCD4\t0.5\t-1\nTP53\t2\t3\nHLA-A\t4\t1200\n",
        [[2, 3], [0.5, -1], [4, 1200]],
    ),
    "genes in rows": Format(
        "m.tsv",
        matrix,
        "gene\tAAACCTGA-1\tTTTGGTCA-1\nTP53\t1\t0\nCD4\t0\t1200\nHLA-A\t2.5\t4\n",
        MATRIX,
    ),
    "genes in columns": Format(
        "m.tsv",
        matrix,
        "cell\tTP53\tCD4\tHLA-A\nAAACCTGA-1\t1\t0\t2.5\nTTTGGTCA-1\t0\t1200\t4\n",
        MATRIX,
    ),
    **{name: Format(name, market, MARKET[name], MATRIX, tuple(MARKET.items())) for name in MARKET},
    **{name: Format(name, kaldi, KALDI[name], SEGMENTS, tuple(KALDI.items())) for name in KALDI},
    "nemo": Format(
        "a.jsonl",
        recordings,
        '{"audio_filepath": "é.wav", "speaker": "ann", "offset": 0, "duration": 1.5}\n'
        '{"audio_filepath": "b.wav", "speaker": "bo", "offset": 2, "duration": 1}\n',
        SEGMENTS,
    ),
    "fairseq": Format("a.tsv", recordings, "/data\né.wav\t1200\nb.wav\t7\n", listed("/data")),
    "audio table": Format(
        "a.tsv",
        recordings,
        "length\tfile_path\tspeaker\n1200\té.wav\tann\n7\tb.wav\tbo\n",
        listed(speakers=("ann", "bo")),
    ),
    "plain list": Format("a.txt", recordings, "é.wav\nb.wav\n", listed()),
    "labels": Format(
        "labels.tsv",
        labels,
        "file\tlabel\nb.wav\tdog\né.wav\tcat\nc.wav\tcat\nd.wav\tdog\n",
        ["cat", "dog", "cat", "dog"],
    ),
}
