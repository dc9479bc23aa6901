"""What a user should know about the prepared cells."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from orchestra import Dataset, InputError
from orchestra.workloads.expression.genes import Alignment, Genes, Vocabulary, examples
from orchestra.workloads.expression.readers.matrix import ENSEMBL, INDEX, Array, are_row_numbers
from orchestra.workloads.expression.settings import ExpressionData
from orchestra.workloads.expression.survey import Survey

logger = logging.getLogger(__name__)

_FILES_REPORTED = 10


def review(dataset: Dataset, settings: ExpressionData, surveys: Sequence[Survey]) -> None:
    genes = Genes(dataset.metadata)
    found = report_files(surveys, genes, settings)
    # In a list with no heading, only the data can tell a one-word title from a gene.
    # Blocks that are used again come with no surveys.
    if settings.genes and surveys and not found[0] and not ENSEMBL.fullmatch(genes[0]):
        logger.warning(
            f"{settings.genes} begins with {genes[0][:60]!r}, which no file of cells has. "
            "It was taken as a gene; if it is a title, begin it with #."
        )
    dropped, kept = dataset.totals["dropped_by_genes"], sum(dataset.rows.values())
    if not kept:
        raise nothing_to_train_on(dropped, settings.min_genes)
    if dropped.sum() > kept:
        logger.warning(
            f"data.min_genes={settings.min_genes} dropped {dropped.sum():,} cells and "
            f"kept {kept:,}. Lower it, unless those are empty droplets."
        )


def nothing_to_train_on(dropped_by_genes: Array, min_genes: int) -> InputError:
    if not dropped_by_genes.any():
        return InputError("Every cell is held out. Lower data.valid_fraction, or add cells.")
    return InputError(
        f"No cell is left: {dropped_by_genes.sum():,} have fewer than "
        f"data.min_genes={min_genes} of the vocabulary's genes, and the best of them has "
        f"{np.flatnonzero(dropped_by_genes)[-1]:,}. Lower data.min_genes, or check data.genes."
    )


def report_files(
    surveys: Sequence[Survey], genes: Sequence[str], settings: ExpressionData
) -> Array:
    """Tell what each file was taken to be. Of many files, those that overlap least.

    Returns, for each of `genes`, whether any file has it.
    """
    vocabulary, found = Vocabulary(genes), np.zeros(len(genes), bool)
    lines: dict[bytes, tuple[int, str, list[str]]] = {}
    for one in surveys:
        if one.packed_names not in lines:
            alignment = vocabulary.align(one.label, one.names, settings.gene_key)
            lines[one.packed_names] = _describe(alignment, len(genes))
            found[alignment.positions[alignment.positions >= 0]] = True
    shown = sorted(surveys, key=lambda one: lines[one.packed_names][0])[:_FILES_REPORTED]
    for one in shown:
        _, overlap, notes = lines[one.packed_names]
        if one.layout:
            logger.info(one.layout)
        if are_row_numbers(one.names[INDEX]):
            logger.warning(
                f"{one.label}: its genes have row numbers for names, so they match no other "
                "file's. Name them, or set data.gene_key to the column that does."
            )
        logger.info(f"{one.label} holds {one.meaning.description}. {overlap}")
        for note in notes:
            logger.warning(f"{one.label}: {note}")
    if len(surveys) > len(shown):
        kinds = Counter(one.meaning.description for one in surveys)
        held = "; ".join(f"{count:,} hold {kind}" for kind, count in kinds.items())
        logger.info(f"The other files have at least as many of the genes. Of all files, {held}.")
    if annotated := [one for one in surveys if one.annotations]:
        names = dict.fromkeys(name for one in annotated for name in one.annotations)
        others = f" and {len(annotated) - 1:,} more" * (len(annotated) > 1)
        logger.warning(
            f"{annotated[0].label}{others}: {', '.join(list(names)[:200])} were not taken as "
            "genes or cells. Rename any that holds a gene's expression."
        )
    for one in surveys:
        if settings.values not in ("auto", one.meaning.scale):
            logger.warning(
                f"{one.label} plainly holds {one.meaning.description}, so "
                f"data.values={settings.values} was not applied to it."
            )
    return found


def _describe(alignment: Alignment, genes: int) -> tuple[int, str, list[str]]:
    overlap = f"It has {alignment.shared:,} of the vocabulary's {genes:,} genes"
    if unknown := alignment.unknown:
        overlap += f", and {len(unknown):,} others, such as {examples(unknown)}"
    notes = []
    if duplicates := alignment.duplicates:
        notes.append(
            f"{len(duplicates):,} genes repeat an earlier one and were added to it, such as "
            f"{examples(duplicates)}."
        )
    if dates := alignment.dates:
        notes.append(
            f"{len(dates):,} gene names look like a spreadsheet's dates, such as "
            f"{examples(dates)}, and were left out. Export the names again as text to keep them."
        )
    return alignment.shared, f"{overlap}.", notes
