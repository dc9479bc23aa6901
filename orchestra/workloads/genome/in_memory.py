"""Sequences in memory, as rows and as a model's arguments."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from orchestra import Encoded, InputError
from orchestra.workloads.genome.layers import as_read
from orchestra.workloads.genome.rows import encoded
from orchestra.workloads.genome.settings import GenomeModel
from orchestra.workloads.genome.tokens import PAD, tokens_of

_OF_SEQUENCES = ("complement", "reverse_complement", "unpadded_len")


def encode_sequences(sequences: Any, length: int, kind: GenomeModel) -> Encoded:
    is_one = isinstance(sequences, str | bytes) or not isinstance(sequences, Iterable)
    if hasattr(sequences, "keys") and not hasattr(sequences, "dtype"):  # Not so a pandas Series.
        raise InputError(
            f"A {type(sequences).__name__} would give its names as sequences. Give its values, "
            "or the column that holds the bases."
        )
    given = [sequences] if is_one or _is_sequence(sequences) else sequences
    texts = [_bases(one, f"Sequence {number}") for number, one in enumerate(given)]
    if not texts:
        raise InputError("There is no sequence to encode. Give a text of bases, or a list of them.")
    letters = "".join(text + "\0" * (-len(text) % length) for text in texts).encode()
    lower = np.frombuffer(letters, np.uint8).reshape(-1, length) >= ord("a")
    columns = {
        "tokens": encoded(letters, length).copy(),
        "soft_mask": np.packbits(lower, axis=1, bitorder="little"),
    }
    rows = Encoded(
        columns, [n for n, text in enumerate(texts) for _ in range(0, len(text), length)]
    )
    tokens = rows.batch["tokens"][:, : max(map(len, texts))].long()
    rows.arguments = {"tokens": as_read(tokens, kind)}
    rows.arguments |= {} if kind.is_causal else {"real": tokens != PAD}
    return rows


def _is_sequence(thing: object) -> bool:
    """Biopython's would pass for a list of single bases, and pyfaidx's for one of lines."""
    return any(hasattr(type(thing), name) for name in _OF_SEQUENCES)


def _bases(sequence: Any, what: str) -> str:
    if isinstance(sequence, bytes):
        sequence = sequence.decode(errors="replace")
    if not (isinstance(sequence, str) or _is_sequence(sequence)):
        raise InputError(f"{what} is a {type(sequence).__name__}. Give its bases as text.")
    bases = "".join(str(getattr(sequence, "seq", sequence)).split())
    if not tokens_of(bases, what):
        raise InputError(f"{what} has no bases. Leave it out.")
    return bases
