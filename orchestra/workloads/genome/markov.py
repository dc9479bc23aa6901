"""Markov chains fitted to the training rows: the baselines that a model has to beat."""

import numpy as np

from orchestra.workloads.genome.tokens import A

ORDERS = (0, 2, 5)
SAMPLE_BASES = 1 << 23
"""Enough for the largest chain to come within about 0.0002 nats of its best."""

_CONTEXT = max(ORDERS)
_OTHER = 4  # Anything but A, C, G or T, and what lies before the row.
_SHAPE = (5,) * (_CONTEXT + 1)


def no_counts() -> np.ndarray:
    return np.zeros(np.prod(_SHAPE), np.int64)


def count(tokens: np.ndarray) -> np.ndarray:
    """How often each symbol follows each context, in these rows."""
    return np.bincount(_words(tokens).ravel(), minlength=np.prod(_SHAPE))


def losses(counts: np.ndarray, tokens: np.ndarray) -> dict[int, np.ndarray]:
    """Each chain's loss at every position, given the bases before it in its row.

    Near the row's start or an unknown base, a chain uses the shorter context that it has.
    """
    counts = np.reshape(counts, _SHAPE)
    words = _words(tokens)
    table = np.zeros(())
    result = {}
    for order in range(_CONTEXT + 1):
        known = (slice(_OTHER),) * (order + 1)
        seen = counts.sum(tuple(range(_CONTEXT - order)))[known] + 1.0
        table = np.broadcast_to(table, _SHAPE[: order + 1]).copy()
        table[known] = np.log(seen.sum(-1, keepdims=True) / seen)
        if order in ORDERS:
            result[order] = np.broadcast_to(table, _SHAPE).astype(np.float32).ravel()[words]
    return result


def _words(tokens: np.ndarray) -> np.ndarray:
    """Each position and the five before it, as one number in base 5."""
    rows, length = tokens.shape
    symbols = np.full((rows, _CONTEXT + length), _OTHER, np.uint16)
    symbols[:, _CONTEXT:] = np.minimum(tokens.astype(np.uint8) - np.uint8(A), _OTHER)
    words = symbols[:, :length].copy()
    for shift in range(1, _CONTEXT + 1):
        words *= 5
        words += symbols[:, shift : shift + length]
    return words
