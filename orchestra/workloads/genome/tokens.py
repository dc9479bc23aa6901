"""The vocabulary of the published models, and what each letter of a FASTA file becomes."""

VOCABULARY = ("[CLS]", "[SEP]", "[BOS]", "[MASK]", "[PAD]", "[RESERVED]", "[UNK]", *"ACGTN")
MASK, PAD, UNK, A, C, G, T, N = 3, 4, 6, 7, 8, 9, 10, 11
LOGITS = 16
"""The vocabulary, padded. The softmax covers all of it."""

_UPPER = {**dict.fromkeys("RYSWKMBDHVX-.", UNK), "A": A, "C": C, "G": G, "T": T, "U": T, "N": N}
LETTERS = {ord(form): token for name, token in _UPPER.items() for form in (name, name.lower())}
"""Each byte that a sequence may hold, with its token."""
