"""Which cells are held out: those whose barcode, file or `obs` value hashes low enough."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from orchestra import InputError, InputFile, held_out, least_fraction
from orchestra.workloads.expression.readers.files import bare_name
from orchestra.workloads.expression.readers.matrix import Matrix

logger = logging.getLogger(__name__)


def split_keys(matrix: Matrix, file: InputFile, by: str, start: int, stop: int) -> list[str]:
    if by == "cell":
        return list(map(plain_barcode, matrix.barcodes(start, stop)))
    return [bare_name(file)] * (stop - start) if by == "file" else matrix.obs(by, start, stop)


def plain_barcode(barcode: str) -> str:
    """R writes AAAC-1 as AAAC.1, and it is still the same cell."""
    return barcode.replace(".", "-")


@dataclass
class Span:
    """The least fractions that hold out one of some keys, and all of them."""

    one: float = 1.0
    every: float = 0.0

    def include(self, keys: Iterable[str]) -> None:
        for key in set(keys):
            if held_out(key, self.one) or not held_out(key, self.every):
                fraction = least_fraction(key)
                self.one, self.every = min(self.one, fraction), max(self.every, fraction)


def usable_fraction(spans: list[Span], fraction: float, by: str) -> float:
    """`fraction`, unless it holds out nothing or everything; then one that holds out one key."""
    one, every = min(span.one for span in spans), max(span.every for span in spans)
    if fraction == 0 or one <= fraction < every:
        return fraction
    if one < every:
        logger.info(
            f"data.valid_fraction={fraction} would hold out no {by} or every one, so one is held "
            "out instead."
        )
        return one
    if by == "cell":
        return 0.0
    raise InputError(
        f"Every cell has the same {'file name' if by == 'file' else by}, so data.split_by={by} "
        "cannot hold any out. Set data.split_by=cell, data.valid_path, or data.valid_fraction=0."
    )
