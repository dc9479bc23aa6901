"""PEPPER's training images as rows."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from orchestra import Dataset, InputError, InputFile, Rows, Skipped, Source, Totals, find_files
from orchestra.workloads.pileup.settings import GENOTYPES, PileupData

if TYPE_CHECKING:
    from orchestra.workloads.pileup.images import Images, Survey
    from orchestra.workloads.pileup.splits import Split

logger = logging.getLogger(__name__)
SUFFIXES = (".hdf5", ".hdf", ".h5")
PIECE_BYTES = 32 << 20
_ORIGIN_BYTES = 64


@dataclass
class _Piece:
    file: InputFile
    split: Split
    skipped: list[Skipped] = field(default_factory=list)
    parts: list[tuple[str, slice]] = field(default_factory=list)


class PileupSource(Source):
    """Rows of `images` (int8, positions by features) and `type_label` (copies of the allele)."""

    def __init__(self, settings: PileupData) -> None:
        self.settings = settings

    def files(self) -> list[InputFile]:
        valid = self._valid_files()
        held = {file.uri for file in valid}
        return [f for f in find_files(self.settings.path, SUFFIXES) if f.uri not in held] + valid

    def identity(self) -> object:
        return {**asdict(self.settings), "path": None, "valid_path": len(self._valid_files())}

    def pieces(self) -> list[_Piece]:
        from orchestra.workloads.pileup.splits import choose_split

        surveys = self._surveys()
        self._shape = self._common_shape(surveys)
        split = choose_split(surveys, self._valid_files(), self.settings)
        row_bytes = math.prod(self._shape) + _ORIGIN_BYTES
        self.workspace.require_space(row_bytes * sum(sum(s.groups.values()) for s in surveys))
        size = max(1, PIECE_BYTES // row_bytes)
        return [piece for found in surveys for piece in _cut(found, split, size)]

    def metadata(self, statistics: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"genotypes": list(GENOTYPES), "image_shape": list(self._shape)}

    def read(self, piece: _Piece, metadata: Mapping[str, Any]) -> Iterator[Rows | Skipped | Totals]:
        import numpy as np

        yield from piece.skipped
        for part, origin in self._parts(piece, metadata):
            valid = np.array(piece.split.holds_out(piece.file, part))
            yield Rows({"images": part.images, "type_label": part.labels}, valid, origin)
            counts = np.bincount(part.labels[~valid], minlength=len(GENOTYPES))
            yield Totals({"training_genotypes": counts})

    def _surveys(self) -> list[Survey]:
        from orchestra.workloads.pileup.images import survey

        return self.workspace.map(survey, self.files())

    def _parts(
        self, piece: _Piece, metadata: Mapping[str, Any]
    ) -> Iterator[tuple[Images, dict[str, Any]]]:
        from orchestra.workloads.pileup.images import read, summaries

        with summaries(piece.file) as groups:
            parts = [read(piece.file, groups[name], rows) for name, rows in piece.parts]
        for part in parts:
            if (shape := list(part.images.shape[1:])) != metadata["image_shape"]:
                raise InputError(
                    f"{piece.file} has images of shape {shape}, but the run's model takes "
                    f"{metadata['image_shape']}. Make them with the same PEPPER version and mode."
                )
            origin = {
                "file": piece.file.name,
                "name": part.contigs,
                "start": part.positions,
                "end": part.positions + 1,
                "candidate": part.candidates,
            }
            yield part, origin

    def review(self, dataset: Dataset) -> None:
        if not dataset.rows["train"]:
            raise InputError(
                f"No labelled image of {self.settings.path} is left to train on. Hold out less."
            )
        if self.settings.valid_path and not dataset.rows["valid"]:
            raise InputError(
                f"{self.settings.valid_path} holds no labelled image. Correct data.valid_path."
            )
        if count := dataset.skipped.get(reason := "images with no label"):
            logger.warning(
                f"Skipped {count:,} {reason}, as in {dataset.skipped_names[reason][0]}, "
                "which was made for inference."
            )

    @classmethod
    def decode(cls, row: Mapping[str, Any], dataset: Dataset) -> Mapping[str, Any]:
        centre = row["images"][len(row["images"]) // 2]
        return {"genotype": GENOTYPES[int(row["type_label"])], "centre": list(map(int, centre))}

    def _valid_files(self) -> list[InputFile]:
        path = self.settings.valid_path
        return find_files(path, SUFFIXES, "data.valid_path") if path else []

    def _common_shape(self, surveys: list[Survey]) -> tuple[int, ...]:
        shapes = {shape: found.file for found in surveys for shape in sorted(found.shapes)}
        if not shapes:
            raise InputError(
                f"{self.settings.path} holds no labelled image under /summaries. "
                "Give the output of PEPPER's make_train_images, not that of make_images."
            )
        if len(shapes) > 1:
            kinds = ", and ".join(f"{file} has {list(shape)}" for shape, file in shapes.items())
            raise InputError(
                f"The images differ in shape: {kinds}. Use files of one PEPPER version and mode."
            )
        ((shape, file),) = shapes.items()
        if self.settings.length not in (None, shape[0]):
            raise InputError(
                f"{file} has windows of {shape[0]} positions, not data.length="
                f"{self.settings.length}. Leave data.length unset."
            )
        return shape


def _cut(found: Survey, split: Split, size: int) -> Iterator[_Piece]:
    piece, room = _Piece(found.file, split, found.skipped), size
    for name, rows in found.groups.items():
        start = 0
        while start < rows:
            if not room:
                yield piece
                piece, room = _Piece(found.file, split), size
            taken = min(room, rows - start)
            piece.parts.append((name, slice(start, start + taken)))
            start, room = start + taken, room - taken
    yield piece
