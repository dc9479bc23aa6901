"""PEPPER's training images as rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from orchestra import (
    Dataset,
    InputError,
    InputFile,
    Rows,
    Skipped,
    Source,
    Totals,
    distinct_names,
    find_files,
)
from orchestra.workloads.pileup.review import review
from orchestra.workloads.pileup.settings import GENOTYPES, PileupData

if TYPE_CHECKING:
    from orchestra.workloads.pileup.images import Survey
    from orchestra.workloads.pileup.rows import Piece

SUFFIXES = (".hdf5", ".hdf", ".h5")
_GLANCE_FILES = 20
_ORIGIN_BYTES = 64


class PileupSource(Source):
    """Rows of `images` (int8, positions by features) and `type_label` (copies of the allele)."""

    _metadata_varies = False

    def __init__(self, settings: PileupData) -> None:
        self.settings = settings

    def files(self) -> list[InputFile]:
        valid = self._valid_files()
        held = {file.uri for file in valid}
        return [f for f in find_files(self.settings.path, SUFFIXES) if f.uri not in held] + valid

    def identity(self) -> object:
        inputs = {"path": distinct_names(self.files()), "valid_path": len(self._valid_files())}
        return asdict(self.settings) | inputs

    def glance(self) -> None:
        """Refuse what shows on opening the first files."""
        from orchestra.workloads.pileup.images import opened

        for file in self.files()[:_GLANCE_FILES]:
            with opened(file):
                pass

    def pieces(self) -> list[Piece]:
        from orchestra.workloads.pileup.rows import make_pieces
        from orchestra.workloads.pileup.splits import choose_split

        surveys = self._surveys()
        self._shape = self._common_shape(surveys)
        split = choose_split(surveys, self._valid_files(), self.settings)
        row_bytes = math.prod(self._shape) + _ORIGIN_BYTES
        self.workspace.require_space(row_bytes * sum(sum(s.groups.values()) for s in surveys))
        return list(make_pieces(surveys, split, row_bytes))

    def piece_identity(self, piece: Piece) -> object:
        parts = [(group, rows.start, rows.stop) for group, rows in piece.parts]
        return piece.file, piece.origin_name, piece.split, piece.skipped, parts

    def metadata(self, statistics: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"genotypes": list(GENOTYPES), "image_shape": list(self._shape)}

    def read(self, piece: Piece, metadata: Mapping[str, Any]) -> Iterator[Rows | Skipped | Totals]:
        from orchestra.workloads.pileup.rows import read_piece

        return read_piece(piece, metadata["image_shape"])

    def review(self, dataset: Dataset) -> None:
        review(dataset, self.settings)

    @classmethod
    def decode(cls, row: Mapping[str, Any], dataset: Dataset) -> Mapping[str, Any]:
        centre = row["images"][len(row["images"]) // 2]
        return {"genotype": GENOTYPES[int(row["type_label"])], "centre": list(map(int, centre))}

    def _surveys(self) -> list[Survey]:
        from orchestra.workloads.pileup.images import survey

        return self.workspace.map(survey, self.files())

    def _valid_files(self) -> list[InputFile]:
        path = self.settings.valid_path
        return find_files(path, SUFFIXES, key="data.valid_path") if path else []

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
