"""Genomes to test with, and a reading of FASTA that shares no code with the product's."""

import gzip
import struct
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from orchestra import Config, Dataset, Rows, Skipped
from orchestra.workloads.genome import (
    Genome,
    GenomeData,
    GenomeModel,
    GenomeObjective,
    GenomeSource,
)

IDS = {"A": 7, "C": 8, "G": 9, "T": 10, "U": 10, "N": 11}
MASK, PAD, UNK = 3, 4, 6
_TABLE = np.array([IDS.get(chr(byte).upper(), UNK) for byte in range(128)], np.uint8)


def encode(letters):
    return _TABLE[np.frombuffer(letters.encode(), np.uint8)]


def dna(size, seed=0, alphabet="ACGT"):
    letters = np.frombuffer(alphabet.encode(), np.uint8)
    return np.random.default_rng(seed).choice(letters, size).tobytes().decode()


def fasta(contigs, width=60):
    lines = []
    for name, letters in contigs.items():
        lines.append(f">{name} a description")
        lines += [letters[at : at + width] for at in range(0, len(letters), width)]
    return ("\n".join(lines) + "\n").encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(fasta(content) if isinstance(content, dict) else content)
    return str(path)


def parse(path):
    content = Path(path).read_bytes()
    content = gzip.decompress(content) if str(path).endswith(".gz") else content
    records = [record.split("\n") for record in ("\n" + content.decode()).split("\n>")[1:]]
    return {lines[0].split()[0]: "".join(lines[1:]) for lines in records}


def bgzf(content, size=500):
    blocks = []
    for part in [*(content[at : at + size] for at in range(0, len(content), size)), b""]:
        packed = zlib.compress(part, wbits=-15)
        head = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x06\0BC\x02\0" + struct.pack("<H", len(packed) + 25)
        blocks.append(head + packed + struct.pack("<II", zlib.crc32(part), len(part)))
    return blocks


@dataclass
class Result:
    rows: list = field(default_factory=list)
    """(file, contig, start, end, held out, tokens, soft mask) for each."""
    skipped: Counter = field(default_factory=Counter)
    totals: dict = field(default_factory=dict)

    def stretches(self, valid):
        """One split's (contig, start, end), with neighbouring rows joined."""
        joined = []
        for _, contig, start, end, held, *_ in self.rows:
            if held == valid:
                if joined and joined[-1][0] == contig and joined[-1][2] == start:
                    start = joined.pop()[1]
                joined.append((contig, start, end))
        return joined

    def check(self, genomes):
        """Each row is the FASTA at its origin, no base is used twice, and none is unaccounted."""
        used = {}
        for file, contig, start, end, _, tokens, soft_mask in self.rows:
            letters = genomes[file][contig][start:end]
            assert 0 < len(letters) == end - start
            assert tokens == encode(letters).tobytes().ljust(len(tokens), bytes([PAD]))
            lower = np.frombuffer(letters.ljust(len(tokens)).encode(), np.uint8) >= 97
            assert soft_mask == np.packbits(lower, bitorder="little").tobytes()
            used.setdefault((file, contig), []).append((start, end))
        for spans in used.values():
            assert (np.diff(np.ravel(sorted(spans))) >= 0).all()
        kept = sum(end - start for _, _, start, end, *_ in self.rows)
        skipped = sum(count for reason, count in self.skipped.items() if reason.startswith("bases"))
        total = sum(len(letters) for contigs in genomes.values() for letters in contigs.values())
        assert kept == self.totals["bases_kept"]
        assert kept + skipped == total == self.totals["bases_read"]
        return self


def read(path, **settings):
    """What the source yields, with no help from the core."""
    source = GenomeSource(GenomeData(path=path, **{"length": 100, **settings}))
    return collect(item for piece in source.pieces() for item in source.read(piece, {}))


def collect(items):
    result = Result()
    for item in items:
        if isinstance(item, Rows):
            origin, columns = item.origin, item.columns
            result.rows += zip(
                [origin["file"]] * len(item.split),
                map(str, origin["name"]),
                *(column.tolist() for column in (origin["start"], origin["end"], item.split)),
                *(map(bytes, columns[name]) for name in ("tokens", "soft_mask")),
                strict=True,
            )
        elif isinstance(item, Skipped):
            result.skipped[item.reason] += item.count
        else:
            for name, value in item.values.items():
                result.totals[name] = result.totals.get(name, 0) + value
    return result


def workload(objective=None, totals=None, **model):
    """A workload as the core would set it up, for rows of 100 bases."""
    genome = Genome()
    genome.config = Config(
        data=GenomeData(length=100),
        model=GenomeModel(**model),
        objective=GenomeObjective(**objective or {}),
    )
    genome.dataset = Dataset({"tokens": (100,)}, totals=totals or {})
    return genome
