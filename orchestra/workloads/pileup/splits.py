"""Which candidates are held out. A site is on one side in every file that shows it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from orchestra import InputError, InputFile, held_out, least_fraction
from orchestra.workloads.pileup.images import STRETCH, Images, Survey
from orchestra.workloads.pileup.settings import PileupData

logger = logging.getLogger(__name__)
_CONTIGS_SHOWN = 10


@dataclass(frozen=True)
class Split:
    by: str
    """One of `data.split_by`'s choices, or "site"."""
    chosen: frozenset[str] = frozenset()
    fraction: float = 0.0
    files: frozenset[str] = frozenset()
    """The addresses of those that are held out whole."""

    def key(self, file: InputFile, contig: str, position: int) -> str:
        if self.by == "file":
            return file.name
        if self.by == "contig":
            return contig
        return f"{contig}:{position // STRETCH if self.by == 'stretch' else position}"

    def holds_out(self, file: InputFile, part: Images) -> list[bool]:
        if file.uri in self.files:
            return [True] * len(part.contigs)
        sites = zip(part.contigs, part.positions.tolist(), strict=True)
        keys = (self.key(file, *site) for site in sites)
        return [key in self.chosen or held_out(key, self.fraction) for key in keys]


def choose_split(
    surveys: Sequence[Survey], valid: Sequence[InputFile], settings: PileupData
) -> Split:
    if valid or settings.valid_contigs:
        contigs = sorted({contig for survey in surveys for contig, _ in survey.stretches})
        if unknown := [name for name in settings.valid_contigs if name not in contigs]:
            raise InputError(
                f"No image lies on '{unknown[0]}'. Correct data.valid_contigs; the files' contigs "
                f"include {', '.join(contigs[:_CONTIGS_SHOWN])}."
            )
        files = frozenset(file.uri for file in valid)
        return Split("contig", frozenset(settings.valid_contigs), files=files)
    by, fraction = settings.split_by, settings.valid_fraction
    split = Split(by, fraction=fraction)
    keys = {
        split.key(survey.file, contig, index * STRETCH)
        for survey in surveys
        for contig, index in survey.stretches
    }
    if not fraction or 0 < sum(held_out(key, fraction) for key in keys) < len(keys):
        return split
    if len(keys) > 1:
        first = min(sorted(keys), key=least_fraction)
        logger.info(f"Too little input to split by data.valid_fraction: {first} is held out.")
        return Split(by, frozenset([first]))
    if by != "stretch":
        raise InputError(
            f"All images are of one {by}, so data.split_by={by} cannot hold any out. "
            "Set data.split_by=stretch, data.valid_path, or data.valid_fraction=0."
        )
    logger.info("All images lie in one stretch, so single sites are held out.")
    return Split("site", fraction=fraction)
