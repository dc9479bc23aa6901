"""What a user should know about the prepared images."""

import logging

from orchestra import Dataset, InputError
from orchestra.workloads.pileup.settings import PileupData

logger = logging.getLogger(__name__)


def review(dataset: Dataset, settings: PileupData) -> None:
    if not dataset.rows["train"]:
        raise InputError(
            f"No labelled image of {settings.path} is left to train on. Hold out less."
        )
    if settings.valid_path and not dataset.rows["valid"]:
        raise InputError(f"{settings.valid_path} holds no labelled image. Correct data.valid_path.")
    if count := dataset.skipped.get(reason := "images with no label"):
        logger.warning(
            f"Skipped {count:,} {reason}, as in {dataset.skipped_names[reason][0]}, "
            "which was made for inference."
        )
