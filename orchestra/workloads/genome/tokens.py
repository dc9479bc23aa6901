"""The vocabulary of the published models, and what each letter of a FASTA file becomes."""

from orchestra import InputError

VOCABULARY = ("[CLS]", "[SEP]", "[BOS]", "[MASK]", "[PAD]", "[RESERVED]", "[UNK]", *"ACGTN")
MASK, PAD, UNK, A, C, G, T, N = 3, 4, 6, 7, 8, 9, 10, 11
LOGITS = 16
"""The vocabulary, padded. The softmax covers all of it."""

_UPPER = {**dict.fromkeys("RYSWKMBDHVX-.", UNK), "A": A, "C": C, "G": G, "T": T, "U": T, "N": N}
LETTERS = {ord(form): token for name, token in _UPPER.items() for form in (name, name.lower())}
"""Each byte that a sequence may hold, with its token."""
_TO_TOKENS = bytes(LETTERS.get(byte, 0) for byte in range(256))


def tokens_of(bases: str, what: str) -> bytes:
    """Of text that a user gave, which `what` names in the error."""
    tokens = bases.encode("ascii", errors="replace").translate(_TO_TOKENS)
    if (at := tokens.find(0)) >= 0:
        raise InputError(
            f"{what} has {bases[at]!r} at position {at + 1:,}, which is not a base or an IUPAC "
            "code. Give only the bases, with N for an unknown one."
        )
    return tokens
