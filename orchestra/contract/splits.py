"""Naming where rows came from, and deciding what is held out from that alone."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING

import xxhash

from orchestra.contract.inputs import InputFile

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


_STEPS = 1 << 52


def distinct_names(files: Sequence[InputFile]) -> list[str]:
    """Each file's `name`; where several files share one, with the folders that tell them apart.

    These suit origin columns. Split by `name` itself, which does not depend on the other files.
    """
    names = [file.name for file in files]
    while True:
        owners: dict[str, str] = {}
        pairs = list(zip(names, (file.uri for file in files), strict=True))
        if not (shared := {name for name, uri in pairs if owners.setdefault(name, uri) != uri}):
            return names
        names = [_one_folder_more(name, uri) if name in shared else name for name, uri in pairs]


def least_fraction(origin: str) -> float:
    """The smallest fraction at which `held_out(origin, fraction)` is true.

    It ranks origins, for input so small that the fraction asked for holds out none or all.
    """
    return bisect.bisect(range(_STEPS), False, key=lambda n: held_out(origin, n / _STEPS)) / _STEPS


def _one_folder_more(name: str, uri: str) -> str:
    return "/".join(uri.split("/")[-name.count("/") - 2 :])
