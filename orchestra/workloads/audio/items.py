"""Recordings to embed: each one once, in the order of the input."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from orchestra import Dataset, InputFile, Rows, Skipped, Totals, find_files
from orchestra.workloads.audio.lists import AUDIO_SUFFIXES, LIST_SUFFIXES
from orchestra.workloads.audio.plan import Planned, make_pieces, plan_files
from orchestra.workloads.audio.recordings import REPEATED
from orchestra.workloads.audio.review import report_losses
from orchestra.workloads.audio.settings import AudioData
from orchestra.workloads.audio.source import AudioSource
from orchestra.workloads.audio.waveform import FRAME_SAMPLES

_SPLIT_LIST = re.compile(r"(?i)(train|dev|val|valid|validation|test)\.[ct]sv(\.gz)?")


class AudioItems(AudioSource):
    """Also gives `moments`: each bin's mean and deviation over the whole recording."""

    def __init__(self, settings: AudioData, speakers: bool) -> None:
        super().__init__(replace(settings, path=_lists_by_split(settings.path) or settings.path))
        self._speakers = speakers

    def files(self) -> list[InputFile]:
        return list(dict.fromkeys(recording.file for recording in self._recordings))

    def pieces(self) -> list[list[Planned]]:
        self._speakers |= any(recording.speaker for recording in self._recordings)
        listed = [
            replace(r, problem=None) if r.problem == REPEATED else r for r in self._recordings
        ]
        files = plan_files(listed, self.settings, self.workspace.map)
        if self.settings.is_waveform:
            self.settings = replace(self.settings, length=self._whole_length(files))
        self.workspace.require_space(sum(planned.row_bytes(self.settings) for planned in files))
        waiting = {file.recordings[0].stream: (file, iter(file.recordings)) for file in files}
        runs = []
        for stream, run in groupby(listed, lambda recording: recording.stream):
            file, recordings = waiting[stream]
            runs.append(replace(file, recordings=list(islice(recordings, len(list(run))))))
        return list(make_pieces(runs, self.settings))

    def read(
        self, piece: Sequence[Planned], metadata: Mapping[str, Any]
    ) -> Iterator[Rows | Skipped | Totals]:
        reader = self._reader(metadata)
        yield from reader.read_in_order(piece, self.settings.length, self._speakers)
        yield reader.losses(piece)

    def _whole_length(self, files: Sequence[Planned]) -> int:
        """No longer than the longest recording needs, with a margin for an inexact header."""
        seconds = max(file.seconds_of(one) for file in files for one in file.recordings)
        return min(
            self.settings.item_samples,
            FRAME_SAMPLES + int((1.02 * seconds + 0.1) * self.settings.sample_rate),
        )

    def review(self, dataset: Dataset) -> None:
        report_losses(dataset, "That is the rate at which the model was trained.")


def _lists_by_split(path: Any) -> list[str]:
    """Those of a folder with no audio. Pretraining does not take them: it would see the test."""
    if not isinstance(path, str):
        return []
    files = find_files(path, AUDIO_SUFFIXES + LIST_SUFFIXES)
    if any(file.name.lower().endswith(AUDIO_SUFFIXES) for file in files):
        return []
    return [file.uri for file in files if _SPLIT_LIST.fullmatch(file.name)]
