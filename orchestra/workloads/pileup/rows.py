"""A task's work: groups of images dealt into pieces, and a piece turned into rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orchestra import InputError, InputFile, Rows, Skipped, Totals, distinct_names
from orchestra.workloads.pileup.images import Images, Survey, opened, read, summaries
from orchestra.workloads.pileup.settings import GENOTYPES
from orchestra.workloads.pileup.splits import Split

PIECE_BYTES = 32 << 20


@dataclass
class Piece:
    file: InputFile
    origin_name: str
    split: Split
    skipped: list[Skipped] = field(default_factory=list)
    parts: list[tuple[str, slice]] = field(default_factory=list)


def make_pieces(surveys: Sequence[Survey], split: Split, row_bytes: int) -> Iterator[Piece]:
    size = max(1, PIECE_BYTES // row_bytes)
    names = distinct_names([found.file for found in surveys])
    for found, name in zip(surveys, names, strict=True):
        piece, room = Piece(found.file, name, split, found.skipped), size
        for group, rows in found.groups.items():
            start = 0
            while start < rows:
                if not room:
                    yield piece
                    piece, room = Piece(found.file, name, split), size
                taken = min(room, rows - start)
                piece.parts.append((group, slice(start, start + taken)))
                start, room = start + taken, room - taken
        yield piece


def read_piece(piece: Piece, image_shape: list[int]) -> Iterator[Rows | Skipped | Totals]:
    yield from piece.skipped
    for part, origin in read_parts(piece, image_shape):
        valid = np.array(piece.split.holds_out(piece.file, part))
        yield Rows({"images": part.images, "type_label": part.labels}, valid, origin)
        counts = np.bincount(part.labels[~valid], minlength=len(GENOTYPES))
        yield Totals({"training_genotypes": counts})


def read_parts(piece: Piece, image_shape: list[int]) -> Iterator[tuple[Images, dict[str, Any]]]:
    """Each part's images, and their origin columns."""
    with opened(piece.file) as root:
        groups = summaries(root)
        parts = [read(piece.file, groups[name], rows) for name, rows in piece.parts]
    for part in parts:
        if (shape := list(part.images.shape[1:])) != image_shape:
            raise InputError(
                f"{piece.file} has images of shape {shape}, but the run's model takes "
                f"{image_shape}. Make them with the same PEPPER version and mode."
            )
        origin = {
            "file": piece.origin_name,
            "name": part.contigs,
            "start": part.positions,
            "end": part.positions + 1,
            "candidate": part.candidates,
        }
        yield part, origin
