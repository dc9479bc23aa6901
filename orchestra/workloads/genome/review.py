"""What a user should know about the prepared genomes."""

import logging

from orchestra import Dataset, InputError
from orchestra.workloads.genome.settings import GenomeData

logger = logging.getLogger(__name__)

_WARNINGS = {
    "bases_in_overlapping_intervals": (
        "{:,} bases lie both in a training interval and in a held-out or test one. "
        "They are not trained on."
    ),
    "bases_in_copied_contigs": (
        "{:,} bases are not trained on, as a copy of their contig is held out or set aside."
    ),
    "repeated_names": "{:,} contigs repeat the name of another in the same file. All are used.",
    "split_fallback": (
        "The input is too small for data.valid_fraction to choose by name, so the middle of each "
        "contig or interval is held out, or one whole contig or file if data.split_by asks for "
        "that. Adding input may change which part that is."
    ),
}


def review(dataset: Dataset, settings: GenomeData) -> None:
    if not dataset.totals["bases_kept"]:
        raise InputError(
            f"Every row of {settings.path} is mostly N or other unknown bases. "
            "Give another genome, or raise data.max_n_fraction."
        )
    kept, read = (int(dataset.totals[name]) for name in ("bases_kept", "bases_read"))
    logger.info(f"Kept {kept:,} of {read:,} bases read.")
    for name, warning in _WARNINGS.items():
        if count := int(dataset.totals.get(name, 0)):
            logger.warning(warning.format(count))
    for reason, names in dataset.skipped_names.items():
        logger.warning(f"Skipped {reason}: {dataset.skipped[reason]:,}, such as {names[0]}.")
