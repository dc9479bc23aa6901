"""Recordings as rows of log-mel frames."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from orchestra import Dataset, InputError, InputFile, Rows, Skipped, Source, Totals
from orchestra.workloads.audio.plan import Planned, group_into_pieces, plan_files
from orchestra.workloads.audio.recordings import Recording, find_recordings
from orchestra.workloads.audio.review import refuse_too_many_skipped, review_audio
from orchestra.workloads.audio.settings import AudioData
from orchestra.workloads.audio.splits import check_speakers, split_origins

if TYPE_CHECKING:
    from orchestra.workloads.audio.extract import Extractor
    from orchestra.workloads.audio.features import Moments

log = logging.getLogger(__name__)


class AudioSource(Source):
    """Gives `features`, float32 `(data.length, data.bins)`, and `length`, the frames that are not
    padding. Origins are `file`, `name`, and `start` and `end` in seconds."""

    def __init__(self, data: AudioData) -> None:
        self.data = data

    def __getstate__(self) -> dict[str, Any]:
        # A task needs its own piece, not the list of every recording.
        return {k: v for k, v in vars(self).items() if k not in ("_recordings", "_pieces")}

    @cached_property
    def _recordings(self) -> list[Recording]:
        recordings = find_recordings(self.data)
        check_speakers(recordings, self.data)
        return recordings

    @cached_property
    def _pieces(self) -> list[list[Planned]]:
        files = plan_files(self._recordings, self.data, self.workspace.map)
        names = defaultdict(list)
        for planned in files:
            for recording in planned.recordings:
                names[recording.problem or ""].append(recording.name)
        counts = {reason: len(found) for reason, found in names.items()}
        refuse_too_many_skipped(counts, names, counts.get("", 0), self.data.max_skipped_fraction)
        self.workspace.require_space(sum(planned.row_bytes(self.data) for planned in files))
        return list(group_into_pieces(files, self.data))

    def files(self) -> Sequence[InputFile]:
        """The audio. Lists enter through `identity`, so how one is saved does not matter."""
        return list(dict.fromkeys(r.file for r in self._recordings if not r.problem))

    def identity(self) -> object:
        origins = split_origins(self._recordings, self.data.split_by)
        return {
            **self._feature_settings(),
            "length": self.data.length,
            "valid_fraction": self.data.valid_fraction,
            "origins": origins if len(set(origins)) > 1 else None,
            "recordings": [
                f"{r.file.name!r} {r.name!r} {r.member} {r.start} {r.end} {r.overshoot} "
                f"{r.channel} {r.valid} {r.problem}"
                for r in self._recordings
            ],
        }

    def pieces(self) -> list[list[Planned]]:
        return self._pieces

    def metadata(self, statistics: Mapping[str, Any]) -> Mapping[str, Any]:
        from orchestra.workloads.audio.features import Filterbank, Moments

        metadata = self._feature_settings()
        if empty := Filterbank(metadata).empty_bins:
            log.warning(
                f"{empty} of the {self.data.bins} mel bins are too narrow to hold any frequency, "
                "and will be constant. Lower data.bins, or raise data.window_ms or data.min_hz."
            )
        if self.data.normalize == "dataset":
            # Not in `statistics`, whose pass over the pieces every other setting would pay for.
            measure = partial(self._training_moments, metadata)
            moments = sum(self.workspace.map(measure, self._pieces), Moments())
            if not moments.frames:
                raise InputError("No training recording gives a frame. Correct data.path.")
            metadata["mean"], metadata["deviation"] = moments.mean_and_deviation()
        return metadata

    def read(
        self, piece: Sequence[Planned], metadata: Mapping[str, Any]
    ) -> Iterator[Rows | Skipped | Totals]:
        return self._extractor(metadata).read(piece, self.data.length)

    def review(self, dataset: Dataset) -> None:
        review_audio(dataset, self.data)

    @classmethod
    def decode(cls, row: Mapping[str, Any], dataset: Dataset) -> Mapping[str, Any]:
        length = int(row["length"])
        return {"features": row["features"][:length], "length": length}

    def _training_moments(self, metadata: Mapping[str, Any], piece: Sequence[Planned]) -> "Moments":
        return self._extractor(metadata).training_moments(piece)

    def _extractor(self, metadata: Mapping[str, Any]) -> "Extractor":
        from orchestra.workloads.audio.extract import Extractor

        # One empty spill for all. A spill for each recording would stay until the end, and
        # together they would be as large as the corpus.
        return Extractor(metadata, partial(self.workspace.spill, "audio", lambda _: None))

    def _feature_settings(self) -> dict[str, Any]:
        data = self.data
        return {
            "sample_rate": data.sample_rate,
            "channel": data.channel,
            "window_samples": data.window_samples,
            "hop_samples": data.hop_samples,
            "bins": data.bins,
            "min_hz": float(data.min_hz),
            "max_hz": data.top_hz,
            "normalize": data.normalize,
        }
