"""Deciding what is held out from its origin alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

import xxhash

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def held_out(origin: str, fraction: float) -> bool:
    """Whether the thing called `origin` is held out.

    The answer depends on nothing else, and what a smaller fraction holds out, a larger one does.
    """
    return xxhash.xxh3_64_intdigest(origin.encode(errors="surrogatepass")) < fraction * 2**64


def held_out_by_position(first: int, count: int, fraction: float) -> NDArray[np.bool_]:
    """Which of `count` consecutive rows are held out.

    Multiples of the golden ratio spread evenly and never repeat, so even a few rows give nearly
    the share asked for, and no pattern in the rows' order lines up with the split.
    """
    import numpy as np  # Not before it is needed, so that a wrong setting is refused sooner.

    positions = np.arange(first, first + count, dtype=np.uint64)
    return positions * np.uint64(0x9E3779B97F4A7C15) < fraction * 2.0**64
