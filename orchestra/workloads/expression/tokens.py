"""The tokens of the two encodings."""

from collections.abc import Mapping
from typing import Any

# Ranks: a token is a gene.
SPECIAL_TOKENS = ("<pad>", "<mask>", "<cls>", "<eos>")
PAD, RANK_MASK, CLS, EOS = range(len(SPECIAL_TOKENS))
FIRST_GENE = 2
"""Of rows that have no <cls> and <eos>."""
RANK_LENGTH = 2048
# Bins: a position is a gene, and its token is min(floor(log2(1 + x)), 5).
BIN_EDGES = (1, 3, 7, 15, 31)
BINS = len(BIN_EDGES) + 1
BIN_MASK = BINS


def first_gene(metadata: Mapping[str, Any]) -> int:
    return len(SPECIAL_TOKENS) if metadata.get("end_tokens") else FIRST_GENE
