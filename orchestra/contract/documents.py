"""Keeping all the rows of a document, and of its copies, on one side of the split.

`token_rows` notes in two columns whose each token is. They never reach the blocks.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestra.contract.source import Rows, Skipped, Totals

DOCUMENT, PAD = "_document", "_pad"
SPLIT_BY_DOCUMENT = "rows split by document"
KEYS = 1 << 16


def document_key(tokens: NDArray[np.int32]) -> int:
    """By content, so that a copy has the same. The documents with the lowest keys are held out."""
    return xxhash.xxh3_64_intdigest(tokens.tobytes()) % KEYS


def by_document(rows: Rows, fraction: float) -> Iterator[Rows | Skipped | Totals]:
    """The rows with their split, unless they have one."""
    columns = {name: values for name, values in rows.columns.items() if name not in (DOCUMENT, PAD)}
    if rows.split is not None or not fraction:
        yield replace(rows, columns=columns)
        return
    held = np.asarray(rows.columns[DOCUMENT]) < fraction * KEYS
    yield Totals({SPLIT_BY_DOCUMENT: len(held)})
    if held.ndim == 1:
        yield replace(rows, columns=columns, split=held)
    elif columns.keys() == {"tokens", "length"} and np.shape(columns["tokens"]) == held.shape:
        yield from _packed_again(rows, held)
    else:
        mixed = held.any(1) & ~held.all(1)
        yield Skipped("packed rows with both training and held-out documents", int(mixed.sum()))
        origin = {n: v if np.isscalar(v) else np.asarray(v)[~mixed] for n, v in rows.origin.items()}
        yield Rows({n: np.asarray(v)[~mixed] for n, v in columns.items()}, held[~mixed, 0], origin)


def _packed_again(rows: Rows, held: NDArray[np.bool_]) -> Iterator[Rows]:
    """Each side's documents run on from one another."""
    tokens, lengths = np.asarray(rows.columns["tokens"]), np.asarray(rows.columns["length"])
    width = tokens.shape[1]
    real = np.arange(width) < lengths[:, None]
    for split, chosen in (("train", real & ~held), ("valid", real & held)):
        if count := int(chosen.sum()):
            starts = np.arange(0, count, width)
            packed = np.full((len(starts), width), rows.columns[PAD][0], tokens.dtype)
            packed.reshape(-1)[:count] = tokens[chosen]
            length = np.minimum(count - starts, width).astype(lengths.dtype)
            first = np.searchsorted(np.cumsum(chosen.sum(1)), starts, side="right")
            origin: dict[str, Any] = {
                n: v if np.isscalar(v) else np.asarray(v)[first] for n, v in rows.origin.items()
            }
            yield Rows({"tokens": packed, "length": length}, split, origin)
