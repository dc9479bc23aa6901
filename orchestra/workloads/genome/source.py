"""FASTA files as rows of tokens."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any

from orchestra import Dataset, InputError, InputFile, Rows, Skipped, Source, Totals, find_files
from orchestra.workloads.genome.settings import GenomeData
from orchestra.workloads.genome.tokens import PAD, UNK, VOCABULARY

logger = logging.getLogger(__name__)

SUFFIXES = [
    kind + packing
    for packing in ("", ".gz", ".bgz", ".bz2", ".xz")
    for kind in (".fa", ".fasta", ".fna", ".fas", ".fsa")
]
_WARNINGS = {
    "bases_in_overlapping_intervals": (
        "{:,} bases lie both in a training interval and in a held-out or test one. "
        "They are not trained on."
    ),
    "bases_in_copied_contigs": (
        "Train and valid overlap: {:,} held-out bases are trained on in a copy of their "
        "contig, so the held-out loss will flatter the model. Remove the copies."
    ),
    "repeated_names": "{:,} contigs repeat the name of another in the same file. All are used.",
    "split_fallback": (
        "The input is too small for data.valid_fraction to choose by name, so the middle of each "
        "contig or interval is held out, or one whole contig or file if data.split_by asks for "
        "that. Adding input may change which part that is."
    ),
}


class GenomeSource(Source):
    """Rows of `tokens` (uint8, padded on the right) and `soft_mask` (a bit for each base)."""

    def __init__(self, settings: GenomeData) -> None:
        self.settings = settings

    def __getstate__(self) -> dict[str, Any]:
        # A piece names its own files; a task has no use for the list of all of them.
        return {key: value for key, value in vars(self).items() if key != "_inputs"}

    @cached_property
    def _inputs(self) -> tuple[list[InputFile], list[InputFile], list[InputFile]]:
        """The files to train on, those held out, and the BED file if there is one."""
        settings = self.settings
        train = find_files(settings.path, SUFFIXES)
        valid, bed = [], []
        if settings.valid_path:
            valid = find_files(settings.valid_path, SUFFIXES, "data.valid_path")
            held = {file.uri for file in valid}
            train = [file for file in train if file.uri not in held]
            if not train:
                raise InputError("data.valid_path holds every file of data.path. Change one.")
        if settings.intervals:
            bed = find_files(settings.intervals, (), "data.intervals")
            if len(bed) > 1:
                raise InputError(f"{settings.intervals} is {len(bed)} files. Name one BED file.")
        return train, valid, bed

    def files(self) -> list[InputFile]:
        return [file for group in self._inputs for file in group]

    def fasta_files(self) -> list[InputFile]:
        return self._inputs[0] + self._inputs[1]

    def identity(self) -> object:
        counts = dict(zip(("path", "valid_path", "intervals"), map(len, self._inputs), strict=True))
        return {**asdict(self.settings), **counts}

    def pieces(self) -> list[Any]:
        from orchestra.workloads.genome.rows import make_pieces, row_counts

        indexes, spans, account = self._plan()
        length = self.settings.length
        origins = 24 + max(len(index.file.name) + len(index.names[0]) for index in indexes)
        row_bytes = length + (length + 7) // 8 + origins
        self.workspace.require_space(int(row_counts(spans, length).sum()) * row_bytes)
        return make_pieces(indexes, spans, account, length)

    def training_rows(self) -> int:
        """At most this many; rows that are mostly N are yet to be dropped. Reads every file."""
        from orchestra.workloads.genome.rows import row_counts

        _, spans, _ = self._plan()
        return int(row_counts(spans[~spans["valid"]], self.settings.length).sum())

    def _plan(self) -> tuple[Any, Any, Any]:
        from orchestra.workloads.genome.indexed import index_files
        from orchestra.workloads.genome.splits import split

        _, valid, bed = self._inputs
        indexes = index_files(self, self.fasta_files())
        spans, account = split(indexes, len(valid), bed[0] if bed else None, self.settings)
        if not len(spans):
            raise InputError(
                f"No base of {self.settings.path} is left to use. "
                "Correct data.intervals or data.test_contigs."
            )
        return indexes, spans, account

    def metadata(self, statistics: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"vocabulary": list(VOCABULARY)}

    def read(self, piece: Any, metadata: Mapping[str, Any]) -> Iterator[Rows | Skipped | Totals]:
        from orchestra.workloads.genome.rows import read_piece

        return read_piece(self, piece, self.settings)

    def review(self, dataset: Dataset) -> None:
        if not dataset.totals["bases_kept"]:
            raise InputError(
                f"Every row of {self.settings.path} is mostly N or other unknown bases. "
                "Give another genome, or raise data.max_n_fraction."
            )
        for name, warning in _WARNINGS.items():
            if count := int(dataset.totals.get(name, 0)):
                logger.warning(warning.format(count))
        for reason, names in dataset.skipped_names.items():
            logger.warning(f"Skipped {reason}: {dataset.skipped[reason]:,}, such as {names[0]}.")

    @classmethod
    def decode(cls, row: Mapping[str, Any], dataset: Dataset) -> Mapping[str, Any]:
        letters = []
        for position, token in enumerate(map(int, row["tokens"])):
            letter = {PAD: "", UNK: "?"}.get(token, VOCABULARY[token])
            lower = int(row["soft_mask"][position // 8]) >> position % 8 & 1
            letters.append(letter.lower() if lower else letter)
        return {"sequence": "".join(letters)}
