"""The tokens of the two encodings."""

# Ranks: a token is a gene.
PAD, RANK_MASK, FIRST_GENE = 0, 1, 2
RANK_LENGTH = 2048
# Bins: a position is a gene, and its token is min(floor(log2(1 + x)), 5).
BIN_EDGES = (1, 3, 7, 15, 31)
BINS = len(BIN_EDGES) + 1
BIN_MASK = BINS
