"""Do variant scores tell changes that ruin a gene of E. coli from those that do not?

python -m benchmarks.reading_frames [key=value ...]

It trains the demo on the first 85% of the shipped genome, and changes the open reading frames of
300 codons or more in the rest. Those that share 32 bases with the training part are left out.
"""

import argparse
import gzip
import math
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from sklearn.metrics import roc_auc_score

import orchestra
from orchestra.workloads.genome import markov, score
from orchestra.workloads.genome.reference import reverse_complement
from orchestra.workloads.genome.tokens import A

FASTA = Path(orchestra.__file__).parent / "samples/genome/NC_008253.fna.gz"
TRAINED, CODONS, MARGIN, WORD, ROUNDS = 0.85, 300, 30, 32, 3
_ACIDS = "FFLLSSSSYY**CC*WLLLLPPPPHHQQRRRRIIIMTTTTNNKKSSRRVVVVAAAADDEEGGGG"
CODE = dict(zip((a + b + c for a in "TCAG" for b in "TCAG" for c in "TCAG"), _ACIDS, strict=True))
COMPARED = {
    "New stop codons from silent changes": (["stop"], ["silent"]),
    "Insertions of 2 or 4 bases from those of 3": (["+2", "+4"], ["+3"]),
    "Deletions of 2 or 4 bases from those of 3": (["-2", "-4"], ["-3"]),
    "All that ruin the gene from all that do not": (
        ["stop", "+2", "+4", "-2", "-4"],
        ["silent", "+3", "-3"],
    ),
}


def translated(letters):
    return "".join(CODE[letters[at : at + 3]] for at in range(0, len(letters) - 2, 3))


def codes(letters):
    return np.frombuffer(
        letters.encode().translate(bytes.maketrans(b"ACGT", b"\0\1\2\3")), np.uint8
    )


def words(letters):
    bases, found = codes(letters), np.zeros(len(letters) - WORD + 1, np.uint64)
    for at in range(WORD):
        found = found << 2 | bases[at : at + len(found)]
    return found


def frames(letters, seen):
    """Each one's start and bases, from the first ATG after a stop codon to the next stop codon."""
    for phase in range(3):
        for match in re.finditer(r"M[^*]*(?=\*)", translated(letters[phase:])):
            start, end = (phase + 3 * place for place in match.span())
            if len(match[0]) >= CODONS:
                own = words(letters[start:end])
                if not (seen[np.searchsorted(seen, own) % len(seen)] == own).any():
                    yield start, letters[start:end]


def change(gene, kind, random):
    """Its place, REF and ALT: uniform among the changes of that kind, away from the gene's ends."""
    while True:
        at = int(random.integers(3 * MARGIN, len(gene) - 3 * MARGIN))
        size = abs(int(kind)) if kind[0] in "+-" else 1
        ref = "" if kind[0] == "+" else gene[at : at + size]
        alt = "" if kind[0] == "-" else "".join(random.choice(list("ACGT"), size))
        first, end = at - at % 3, at - at % 3 + 9
        old = translated(gene[first:end])
        new = translated(gene[first:at] + alt + gene[at + len(ref) : end])
        wanted = {"stop": "*" in new, "silent": new == old and alt != ref}
        if wanted.get(kind, size != 3 or "*" not in new):
            return at, ref, alt


def variants(genome, cut):
    random, found, genes = np.random.default_rng(0), [], 0
    seen = np.sort(np.concatenate([words(genome[:cut]), words(reverse_complement(genome[:cut]))]))
    for is_other in False, True:
        letters = reverse_complement(genome[cut:]) if is_other else genome[cut:]
        for start, gene in frames(letters, seen):
            genes += 1
            for kind in ROUNDS * ["stop", "silent", "+2", "+3", "+4", "-2", "-3", "-4"]:
                at, ref, alt = change(gene, kind, random)
                at += start
                if is_other:
                    at, ref, alt = (
                        len(letters) - at - len(ref),
                        *map(reverse_complement, (ref, alt)),
                    )
                anchor = genome[cut + at - 1]
                found.append((cut + at, anchor + ref, anchor + alt, kind, genes))
    return pd.DataFrame(found, columns=["pos", "ref", "alt", "kind", "gene"])


def markov_scores(genome, table, counts):
    """The same ratio. Ten bases on each side cover all that a chain of order 5 can see."""
    rows, lengths = [], []
    for pos, ref, alt in zip(table.pos, table.ref, table.alt, strict=True):
        for allele in alt, ref:
            letters = genome[pos - 11 : pos - 1] + allele + genome[pos - 1 + len(ref) :][:10]
            rows.append(codes(letters.ljust(30, "A")) + A)
            lengths.append(len(letters))
    losses = markov.losses(counts, np.array(rows))[5]
    sums = (losses * (np.arange(30) < np.array(lengths)[:, None])).sum(1)
    return sums[1::2] - sums[::2]


def auroc(table, scores, bad, harmless):
    """With its standard error, from drawing the genes again."""
    own, random = table.kind.isin(bad + harmless), np.random.default_rng(0)
    is_bad, genes = table.kind[own].isin(bad), table.gene[own]
    again = [
        roc_auc_score(is_bad, -scores[own], sample_weight=random.poisson(1, genes.max() + 1)[genes])
        for _ in range(50)
    ]
    return f"{roc_auc_score(is_bad, -scores[own]):.3f} ± {np.std(again):.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", metavar="key=value", nargs="*", help="for the training")
    parser.add_argument("--storage", type=Path, help="keep the run here")
    options = parser.parse_args()
    header, *lines = gzip.decompress(FASTA.read_bytes()).decode().splitlines()
    name, genome = header[1:].split()[0], "".join(lines)
    cut = int(TRAINED * len(genome))
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.storage or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        bed, listed = folder / "parts.bed", folder / "variants.csv"
        bed.write_text(f"{name}\t0\t{cut}\ttrain\n{name}\t{cut}\t{len(genome)}\tvalid\n")
        own = {"data.intervals": bed, "run.storage": folder, "cluster.address": "none"}
        own["train.steps"] = 800
        given = (setting.split("=", 1) for setting in options.settings)
        run = orchestra.pretrain("demo", own | {key: yaml.safe_load(text) for key, text in given})
        if run.summary["status"] != "finished":
            raise SystemExit("Stopped. With --storage, the same command resumes.")
        table = variants(genome, cut)
        table.assign(chrom=name).to_csv(listed, index=False)
        scores = {}
        for title, both in ("model", False), ("both strands", True):
            out = score(run.path, FASTA, listed, folder / "scores.parquet", both_strands=both).path
            scores[title] = pd.read_parquet(out).score
        counts = orchestra.load_workload(run.path).dataset.totals["markov_counts"]
    scores["markov_5"] = markov_scores(genome, table, counts)
    # A further base costs any model about ln 4, whatever it does to the gene.
    added = math.log(4) * (table.alt.str.len() - table.ref.str.len())
    print(f"{table.gene.max()} frames, {len(table):,} variants. AUROC of: {', '.join(scores)}")
    for note, offset in (("", 0), (", with length taken out", added)):
        for title, kinds in COMPARED.items():
            figures = [auroc(table, one + offset, *kinds) for one in scores.values()]
            print(f"| {' | '.join([title + note, *figures])} |")


if __name__ == "__main__":
    main()
