"""Recordings as rows of log-mel frames, or of samples."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from orchestra import Dataset, InputError, InputFile, Rows, Skipped, Source, Totals, distinct_names
from orchestra.workloads.audio.plan import Planned, make_pieces, plan_files, told_apart
from orchestra.workloads.audio.recordings import Recording, find_recordings
from orchestra.workloads.audio.review import refuse_too_many_skipped, review
from orchestra.workloads.audio.settings import AudioData
from orchestra.workloads.audio.splits import check_speakers, split_origins

if TYPE_CHECKING:
    from orchestra.workloads.audio.features import Moments
    from orchestra.workloads.audio.rows import PieceReader

logger = logging.getLogger(__name__)


class AudioSource(Source):
    """Rows of `features` (float32, frames by bins) and `length` (frames that are not padding).

    With `data.features=waveform`: `waveform` (int16), the `scale` that turns it into values
    around [-1, 1], and `length` in samples.
    """

    version = 3

    def __init__(self, settings: AudioData) -> None:
        self.settings = settings

    def __getstate__(self) -> dict[str, Any]:
        # A task needs its own piece, not the list of every recording.
        return {
            k: v for k, v in vars(self).items() if k not in ("_recordings", "_pieces", "_joined")
        }

    def files(self) -> list[InputFile]:
        """The audio. Lists enter through `identity`, so how one is saved does not matter."""
        return list(dict.fromkeys(r.file for r in self._recordings if not r.problem))

    def identity(self) -> object:
        origins = split_origins(self._recordings, self.settings.split_by)
        return {
            **self.settings.meaning(),
            "length": self.settings.length,
            "valid_fraction": self.settings.valid_fraction,
            "origins": origins if len(set(origins)) > 1 else None,
            "names": distinct_names([r.file for r in self._recordings]),
            "recordings": [
                f"{r.file.name!r} {r.name!r} {r.member} {r.start} {r.end} {r.overshoot} "
                f"{r.channel} {r.valid} {r.problem} {r.slack} {r.in_samples}"
                for r in self._recordings
            ],
        }

    def glance(self) -> None:
        """Refuse what shows without opening a recording."""
        self.files()

    def pieces(self) -> list[list[Planned]]:
        return self._pieces

    def piece_identity(self, piece: Sequence[Planned]) -> object:
        return self.settings.length, [replace(planned, content=None) for planned in piece]

    def metadata(self, statistics: Mapping[str, Any]) -> Mapping[str, Any]:
        from orchestra.workloads.audio.features import Filterbank, Moments

        metadata = self.settings.meaning()
        if not self.settings.is_waveform and (empty := Filterbank(metadata).empty_bins):
            logger.warning(
                f"{empty} of the {self.settings.bins} mel bins are too narrow to hold any "
                "frequency, and will be constant. "
                "Lower data.bins, or raise data.window_ms or data.min_hz."
            )
        if self.settings.normalize == "dataset":
            # Not in `statistics`, whose pass over the pieces every other setting would pay for.
            moments = Moments()
            for one in vars(self).get("_joined", [self]):
                measure = partial(one._training_moments, metadata)
                moments = sum(one.workspace.map(measure, one._pieces), moments)
            if not moments.frames:
                raise InputError("No training recording gives a frame. Correct data.path.")
            metadata["mean"], metadata["deviation"] = moments.mean_and_deviation()
        return metadata

    def read(
        self, piece: Sequence[Planned], metadata: Mapping[str, Any]
    ) -> Iterator[Rows | Skipped | Totals]:
        return self._reader(metadata).read(piece, self.settings.length)

    def review(self, dataset: Dataset) -> None:
        review(dataset, self.settings)

    @classmethod
    def decode(cls, row: Mapping[str, Any], dataset: Dataset) -> Mapping[str, Any]:
        length = int(row["length"])
        if "waveform" in row:
            return {"waveform": row["waveform"][:length] * row["scale"], "length": length}
        return {"features": row["features"][:length], "length": length}

    @property
    def _metadata_varies(self) -> bool:
        return self.settings.normalize == "dataset"

    def _join(self, sources: Sequence[AudioSource]) -> None:
        """Those of a mixture, over all of which `metadata` then measures."""
        self._joined = sources

    @cached_property
    def _recordings(self) -> list[Recording]:
        recordings = find_recordings(self.settings)
        check_speakers(recordings, self.settings)
        return recordings

    @cached_property
    def _pieces(self) -> list[list[Planned]]:
        files = plan_files(self._recordings, self.settings, self.workspace.map)
        names = defaultdict(list)
        for planned in files:
            for recording in planned.recordings:
                names[recording.problem or ""].append(recording.name)
        counts = {reason: len(found) for reason, found in names.items()}
        refuse_too_many_skipped(
            counts, names, counts.get("", 0), self.settings.max_skipped_fraction
        )
        self.workspace.require_space(sum(planned.row_bytes(self.settings) for planned in files))
        return list(make_pieces(told_apart(files), self.settings))

    def _training_moments(self, metadata: Mapping[str, Any], piece: Sequence[Planned]) -> Moments:
        return self._reader(metadata).training_moments(piece)

    def _reader(self, metadata: Mapping[str, Any]) -> PieceReader:
        from orchestra.workloads.audio.rows import PieceReader

        # One empty spill for all. A spill for each recording would stay until the end, and
        # together they would be as large as the corpus.
        return PieceReader(metadata, partial(self.workspace.spill, "audio", lambda _: None))
