"""FASTA files as rows of tokens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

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
from orchestra.workloads.genome.review import review
from orchestra.workloads.genome.settings import GenomeData
from orchestra.workloads.genome.tokens import PAD, UNK, VOCABULARY

if TYPE_CHECKING:
    import numpy as np

    from orchestra.workloads.genome.fasta import Index
    from orchestra.workloads.genome.splits import Account

SUFFIXES = [
    kind + packing
    for packing in ("", ".gz", ".bgz", ".bz2", ".xz")
    for kind in (".fa", ".fasta", ".fna", ".fas", ".fsa")
]
_GLANCE_FILES = 20
_GLANCE_BYTES = 8 << 20
"""Input below this size is read whole before Ray starts; that takes a fraction of a second."""


class _Inputs(NamedTuple):
    fasta: list[InputFile]
    """Those of `data.valid_path` come last."""
    held_out: int
    bed: InputFile | None


class GenomeSource(Source):
    """Rows of `tokens` (uint8, padded on the right) and `soft_mask` (a bit for each base)."""

    version = 3
    _metadata_varies = False

    def __init__(self, settings: GenomeData) -> None:
        self.settings = settings

    def __getstate__(self) -> dict[str, Any]:
        # A piece names its own files; a task has no use for the list of all of them.
        return {
            key: value for key, value in vars(self).items() if key not in ("_inputs", "_planned")
        }

    def files(self) -> list[InputFile]:
        fasta, _, bed = self._inputs
        return [*fasta, bed] if bed else fasta

    def identity(self) -> object:
        fasta, held_out, bed = self._inputs
        inputs = {"path": distinct_names(fasta), "valid_path": held_out, "intervals": bool(bed)}
        return asdict(self.settings) | inputs

    def glance(self, batch_size: int = 1) -> None:
        """Refuse what shows in the first files' first lines; and small input with too few rows."""
        from orchestra.workloads.genome.fasta import glance
        from orchestra.workloads.genome.rows import row_counts

        settings, fasta = self.settings, self._inputs.fasta
        for file in [*fasta[:_GLANCE_FILES], *(file for file in fasta if not file.size)]:
            glance(file)
        if sum(file.size for file in self.files()) >= _GLANCE_BYTES:
            return
        _, spans, _ = self._plan()
        if not (rows := int(row_counts(spans[~spans["valid"]], settings.length).sum())):
            raise InputError(
                f"Nothing of {settings.path} is left to train on. Hold out less of it."
            )
        if rows < batch_size:
            raise InputError(
                f"{settings.path} is shorter than one batch: it gives {rows:,} training rows of "
                f"{settings.length:,} bases, and a batch is {batch_size:,}. "
                "Lower train.batch_size or data.length, or give more sequence."
            )

    def pieces(self) -> list[Any]:
        from orchestra.workloads.genome.rows import make_pieces, row_counts

        self._planned = indexes, spans, account = self._plan()
        indexes = [
            replace(index, file=replace(index.file, name=name))
            for index, name in zip(indexes, distinct_names(self._inputs.fasta), strict=True)
        ]
        length = self.settings.length
        origins = 24 + max(len(index.file.name) + len(index.names[0]) for index in indexes)
        row_bytes = length + (length + 7) // 8 + origins
        self.workspace.require_space(int(row_counts(spans, length).sum()) * row_bytes)
        return make_pieces(indexes, spans, account, length)

    def piece_identity(self, piece: Any) -> object:
        # The Markov counts are scaled to the whole piece, however thinly it was sampled.
        settings = self.settings
        return settings.length, settings.max_n_fraction, replace(piece, sample_every=0)

    def metadata(self, statistics: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"vocabulary": list(VOCABULARY)}

    def read(self, piece: Any, metadata: Mapping[str, Any]) -> Iterator[Rows | Skipped | Totals]:
        from orchestra.workloads.genome.rows import read_piece

        return read_piece(self, piece, self.settings)

    def review(self, dataset: Dataset) -> None:
        review(dataset, self.settings)

    @classmethod
    def decode(cls, row: Mapping[str, Any], dataset: Dataset) -> Mapping[str, Any]:
        letters = []
        for position, token in enumerate(map(int, row["tokens"])):
            letter = {PAD: "", UNK: "?"}.get(token, VOCABULARY[token])
            lower = int(row["soft_mask"][position // 8]) >> position % 8 & 1
            letters.append(letter.lower() if lower else letter)
        return {"sequence": "".join(letters)}

    def _contigs(self) -> Mapping[str, Any]:
        """For finding copies among a mixture's sources, whose rows may begin at other bases."""
        import numpy as np

        indexes, _, account = vars(self).pop("_planned", None) or self._plan()
        files = zip(indexes, distinct_names(self._inputs.fasta), strict=True)
        contigs = np.concatenate([index.contigs for index in indexes])
        return {
            "file": [name for index, name in files for _ in index.names],
            "name": [name for index in indexes for name in index.names],
            "digest": contigs["sample"],
            "length": contigs["length"],
            "set_aside": np.array(account.set_aside, np.int64).reshape(-1, 3),
        }

    @cached_property
    def _inputs(self) -> _Inputs:
        settings = self.settings
        train = find_files(settings.path, SUFFIXES)
        valid, bed = [], []
        if settings.valid_path:
            valid = find_files(settings.valid_path, SUFFIXES, key="data.valid_path")
            held = {file.uri for file in valid}
            train = [file for file in train if file.uri not in held]
            if not train:
                raise InputError("data.valid_path holds every file of data.path. Change one.")
        if settings.intervals:
            bed = find_files(settings.intervals, key="data.intervals")
            if len(bed) > 1:
                raise InputError(f"{settings.intervals} is {len(bed)} files. Name one BED file.")
        return _Inputs(train + valid, len(valid), bed[0] if bed else None)

    def _plan(self) -> tuple[list[Index], np.ndarray, Account]:
        from orchestra.workloads.genome.indexed import index_files
        from orchestra.workloads.genome.splits import split

        fasta, held_out, bed = self._inputs
        indexes = index_files(self, fasta)
        spans, account = split(indexes, held_out, bed, self.settings)
        if not len(spans):
            raise InputError(
                f"No base of {self.settings.path} is left to use. "
                "Correct data.intervals or data.test_contigs."
            )
        return indexes, spans, account
