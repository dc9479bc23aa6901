"""Candidates to embed: all of them, with a label or without."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from orchestra import Dataset, InputError, Rows
from orchestra.workloads.pileup.images import Survey, survey
from orchestra.workloads.pileup.rows import Piece, read_parts
from orchestra.workloads.pileup.settings import GENOTYPES
from orchestra.workloads.pileup.source import PileupSource


class PileupItems(PileupSource):
    """A label is the origin column `genotype`."""

    def read(self, piece: Piece, metadata: Mapping[str, Any]) -> Iterator[Rows]:
        for part, origin in read_parts(piece, metadata["image_shape"]):
            genotypes = [GENOTYPES[label] for label in part.labels.tolist()] or ""
            own = {"file": piece.file.uri, "genotype": genotypes}
            yield Rows({"images": part.images}, origin=origin | own)

    def review(self, dataset: Dataset) -> None:
        pass

    def _surveys(self) -> list[Survey]:
        surveys = self.workspace.map(partial(survey, labelled_only=False), self.files())
        if not any(found.groups for found in surveys):
            raise InputError(
                f"{self.settings.path} holds no image under /summaries. "
                "Give the output of PEPPER's make_images or make_train_images."
            )
        return surveys
