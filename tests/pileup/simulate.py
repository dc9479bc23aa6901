"""Simulated reads, counted into PEPPER r0.7's features and written in its file layout.

`python -m tests.pileup.simulate DIRECTORY` writes a set of such files.
"""

import sys
from itertools import combinations_with_replacement
from pathlib import Path

import h5py
import numpy as np

SNP, INSERTION, DELETION = 1, 2, 3
_PAIRS = list(combinations_with_replacement("RACTG*#", 2))
_ERROR = 0.04
# The share of reads with the allele: an artefact, one copy, two copies.
_SUPPORT = (0.14, 0.47, 0.88)


def candidate(rng, window):
    """One site's image, and its values for the other datasets."""
    centre, reference = window // 2, rng.integers(4, size=window)
    copies, kind = rng.choice(3, p=[0.4, 0.35, 0.25]), rng.choice([1, 2, 3], p=[0.6, 0.2, 0.2])
    depth, size = int(rng.poisson(rng.choice([30, 40, 50]))), int(rng.integers(1, 4))
    other = (reference[centre] + size) % 4
    reads = np.where(
        rng.random((depth, window)) < _ERROR, rng.integers(4, size=(depth, window)), reference
    )
    inserts, deletes = rng.random((2, depth, window)) < _ERROR / 2
    deleted = np.zeros_like(deletes)
    deleted[:, 1:] = deletes[:, :-1]
    carriers = rng.random(depth) < _SUPPORT[copies]
    carriers[:2] = True  # Or it would be no candidate.
    if kind == SNP:
        reads[carriers, centre], deleted[carriers, centre] = other, False
        allele, symbol = "ACGT"[other], "ACGT"[other]
    elif kind == INSERTION:
        inserts[carriers, centre] = True
        allele, symbol = "ACGT"[reference[centre]] + "ACGT"[other] * size, "*"
    else:
        deletes[carriers, centre] = deleted[carriers, centre + 1 : centre + 1 + size] = True
        allele, symbol = "".join("ACGT"[b] for b in reference[centre : centre + 1 + size]), "#"

    image = np.zeros((window, 26), int)
    image[:, 0] = reference + 1
    image[centre, kind] = other + 1 if kind == SNP else len(allele)
    forward = rng.random(depth) < 0.5
    for first, strand in ((4, forward), (15, ~forward)):
        image[:, first] = -strand.sum()
        image[centre, first + kind] = (carriers & strand).sum()
        for base in range(4):
            count = ((reads == base) & ~deleted)[strand].sum(0)
            image[:, first + 4 + base] = np.where(reference == base, -count, count)
        for offset, events in enumerate((inserts, deletes, deleted), 8):
            image[:, first + offset] = events[strand].sum(0)
    pair = ("R",) * (2 - copies) + (symbol,) * copies
    return image, copies, _PAIRS.index(pair), depth, f"{kind}{allele}", carriers.sum()


def write_region(path, contig, start, rows, seed=0, window=21, labelled=True):
    """Add the group for 100,000 bases from `start`. Gives its name in the file."""
    rng = np.random.default_rng([seed, start, *contig.encode()])
    drawn = [candidate(rng, window) for _ in range(rows)]
    images, copies, pairs, depths, alleles, support = ([row[i] for row in drawn] for i in range(6))
    with h5py.File(path, "a") as file:
        group = file.create_group(f"summaries/{contig}_{start}_{start + 100_000}")
        group["images"] = np.array(images, np.int8)
        group["contigs"] = np.array([contig.encode()] * rows, "S")
        group["positions"] = (start + np.arange(rows) * (100_000 // max(1, rows))).astype(np.int32)
        group["depths"] = np.array(depths, np.uint8)
        group["candidates"] = np.array(alleles, h5py.string_dtype()).reshape(-1, 1)
        group["candidate_frequency"] = np.array(support, np.uint8).reshape(-1, 1)
        if labelled:
            group["type_label"] = np.array(copies, np.uint8)
            group["base_labels"] = np.array(pairs, np.uint8)
        return group.name


def write_corpus(directory, rows=400):
    """Two files of the same regions, with every oddity that PEPPER's output has."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for seed in range(2):
        for contig in ("chr1", "chr2", "chr3", "chr20"):
            write_region(Path(directory, f"thread_{seed}.hdf5"), contig, 0, rows, seed)
    write_region(Path(directory, "thread_1.hdf5"), "chr1", 100_000, 0)
    h5py.File(Path(directory, "thread_2.hdf5"), "w").close()
    write_region(Path(directory, "inference.hdf5"), "chr1", 0, 7, labelled=False)
    return directory


if __name__ == "__main__":
    write_corpus(sys.argv[1])
