"""Small files under the names that the manual uses."""

import gzip

import numpy as np

from tests.audio import sounds
from tests.expression import matrices
from tests.pileup.simulate import write_region

CHROMOSOMES = ("chr1", "chr8", "chr9", "chr20")


def write_all(folder):
    for write in (_genomes, _recordings, _cells, _pileups):
        write(folder)
    np.save(folder / "spectra.npy", np.random.default_rng(0).random((200, 16), "float32"))


def _put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())


def _genomes(folder):
    names = ["hg38.fa", "chr8.fa", "human.fa", "mouse.fa", "genomes/a.fa.gz"]
    for seed, name in enumerate([*names, "assemblies/a.fna.gz", "assemblies/b.fna.gz"]):
        bases = np.random.default_rng(seed).choice(list("ACGT"), (len(CHROMOSOMES), 600))
        records = zip(CHROMOSOMES, map("".join, bases), strict=True)
        _put(folder / name, "".join(f">{contig}\nGATTACA{rest}\n" for contig, rest in records))
    for seed, name in enumerate(["train", "dev", "test"]):
        rows = np.random.default_rng(seed).choice(list("ACGT"), (12, 20))
        lines = "".join(f"{''.join(row)},{number % 2}\n" for number, row in enumerate(rows))
        _put(folder / f"promoters/{name}.csv", f"sequence,label\n{lines}")
    _put(folder / "recipe.yaml", "extends: hyenadna\ndata: {path: hg38.fa}\n")
    _put(folder / "human-sequences.bed", "chr1\t0\t600\ttrain\nchr8\t0\t600\tvalid\n")
    header = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"
    _put(folder / "calls.vcf.gz", header + "chr1\t3\t.\tT\tG\t.\t.\t.\n")


def _recordings(folder):
    names = [f"{take % 2}_{take}.wav" for take in range(12)]
    for take, name in enumerate(names):
        samples = sounds.speech()[take * 4000 : (take + 1) * 4000]
        for place in ("recordings", "corpora/LibriSpeech"):
            sounds.save(folder / place / name, samples)
        sounds.save(folder / "bats" / name, samples, rate=250_000)
    _put(folder / "labels.csv", "file,label\n" + "".join(f"{n},{n[0]}\n" for n in names))
    _put(folder / "transcripts.csv", "file,text\n" + "".join(f"{n},no {n[0]}\n" for n in names))
    _put(folder / "train-clean-360.csv", "\n".join(["file_path", *names]))


def _cells(folder):
    (folder / "atlas").mkdir()
    obs = {"cell_type": ["B", "T"] * 15, "donor": ["a", "b", "c"] * 10}
    for seed, name in enumerate(["cells.h5ad", "atlas/a.h5ad", "atlas/b.h5ad"]):
        counts = matrices.random_counts(30, 600, seed)
        matrices.h5ad(folder / name, counts, obs=obs)
    matrices.gene_list(folder / "panel.txt", counts.columns)
    np.save(folder / "gene2vec.npy", np.random.default_rng(0).random((600, 8), "float32"))


def _pileups(folder):
    for seed, place in enumerate(["images", "train_images", "test_images"]):
        (folder / place).mkdir()
        for contig in CHROMOSOMES:
            write_region(folder / place / "images.hdf5", contig, 0, 6, seed)
