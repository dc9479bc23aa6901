"""A task's work: from recordings to rows, with an account of every second."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from orchestra import InputFile, Rows, Skipped, Totals
from orchestra.workloads.audio import decode
from orchestra.workloads.audio.decode import Chunk
from orchestra.workloads.audio.features import Filterbank, Floats, Moments, Samples
from orchestra.workloads.audio.plan import Planned
from orchestra.workloads.audio.recordings import (
    EMPTY,
    NOT_FINITE,
    OUT_OF_RANGE,
    TOO_SHORT,
    Cancelling,
    Recording,
    Unusable,
    printable,
)
from orchestra.workloads.audio.review import suggested_lengths
from orchestra.workloads.audio.spool import Scratch, Spool
from orchestra.workloads.audio.waveform import FRAME_SAMPLES, as_int16, frames_in

_ROW_BYTES_AT_ONCE = 4 << 20


@dataclass
class _Heard:
    """What came of one recording."""

    recording: Recording
    problem: str | None
    features: Spool
    moments: Moments
    seconds: float = 0.0
    """Counted as they leave the decoder."""


class PieceReader:
    """Reads one piece. All meaning comes from `metadata`."""

    def __init__(self, metadata: Mapping[str, Any], scratch: Scratch) -> None:
        self._metadata, self._scratch = metadata, scratch
        self._is_waveform = metadata.get("features") == "waveform"
        self._bank = (Samples if self._is_waveform else Filterbank)(metadata)
        self._cancelling = 0

    def training_moments(self, piece: Sequence[Planned]) -> Moments:
        usable = (heard for heard in self._hear(piece) if not heard.problem)
        return sum((heard.moments for heard in usable if not heard.recording.valid), Moments())

    def read(self, piece: Sequence[Planned], length: int) -> Iterator[Rows | Skipped | Totals]:
        rows = _RowBuffer(self._bank, length)
        frames, decoded, skipped = [], 0.0, 0.0
        for heard in self._hear(piece):
            decoded += heard.seconds
            if heard.problem:
                skipped += heard.seconds
                yield Skipped(heard.problem, names=[heard.recording.name])
            else:
                # Kaldi's frames stop less than one hop before a recording's end.
                frames.append(rows.usable(heard))
                skipped += heard.seconds - self._bank.span(frames[-1]) / self._bank.rate
                yield from rows.add(heard, *self._mean_and_deviation(heard))
        yield from rows.flush()
        counts = np.array(frames, np.int64)
        suggested = suggested_lengths(self._is_waveform)
        kept = self._bank.span(counts).sum() / self._bank.rate
        yield Totals(
            {
                "recordings": len(counts),
                "frames": counts.sum(),
                "seconds_decoded": decoded,
                "seconds_kept": kept,
                "seconds_skipped": skipped,
                "rows_at_suggested_lengths": [(-(-counts // n)).sum() for n in suggested],
            }
        )
        yield self.losses(piece)

    def losses(self, piece: Sequence[Planned]) -> Totals:
        higher = (planned.rate for planned in piece if planned.rate > self._bank.rate)
        counts = Counter(f"downsampled_from_{rate}" for rate in higher)
        return Totals(counts + Counter(recordings_whose_channels_cancel=self._cancelling))

    def read_in_order(
        self, piece: Sequence[Planned], length: int, speakers: bool
    ) -> Iterator[Rows | Skipped]:
        """Every recording in its place, with its statistics from before normalisation."""
        buffer = _RowBuffer(self._bank, length)
        for heard in self._hear(piece):
            recording, windows = heard.recording, 0
            origin: dict[str, Any] = {"file": recording.file.uri, "name": recording.name}
            origin |= {"speaker": printable(recording.speaker or "")} if speakers else {}
            if heard.problem:
                place = {"start": float(recording.start), "end": [recording.end]}
                yield Skipped(heard.problem, origin=origin | place | {"window_number": 0})
                continue
            moments = np.concatenate(self._mel_moments(heard).mean_and_deviation())
            for rows in chain(buffer.add(heard, *self._mean_and_deviation(heard)), buffer.flush()):
                frames = rows.columns["length"]
                frames = frames_in(frames) if self._is_waveform else frames
                numbers = {"window_number": windows + np.arange(len(frames))}
                windows += len(frames)
                yield Rows(
                    {**rows.columns, "moments": np.tile(moments, (len(frames), 1))},
                    origin={**rows.origin, **origin, **numbers, "window_weight": frames},
                )

    def read_samples(self, samples: Floats, rate: int, length: int) -> Iterator[Rows]:
        """Of one recording in memory, (samples, channels). Raises `Unusable`."""
        recording, buffer = Recording(InputFile("", "", 0), ""), _RowBuffer(self._bank, length)
        for heard in self._hear_one(recording, partial(decode.in_chunks, samples, rate)):
            if heard.problem:
                raise Unusable(heard.problem)
            yield from buffer.add(heard, *self._mean_and_deviation(heard))
        yield from buffer.flush()

    def _hear(self, piece: Sequence[Planned]) -> Iterator[_Heard]:
        """Each is good until the next is asked for."""
        for planned in piece:
            with closing(_Segments(planned, self._bank.rate, self._scratch)) as segments:
                for recording in planned.recordings:
                    yield from self._hear_one(recording, partial(segments.chunks, recording))

    def _hear_one(
        self, recording: Recording, chunks_of: Callable[[int | None], Iterable[Chunk]]
    ) -> Iterator[_Heard]:
        own = recording.channel
        for channel in (self._metadata["channel"] if own is None else own, 0):
            with closing(Spool(self._scratch)) as features:
                heard = _Heard(recording, recording.problem, features, Moments())
                try:
                    if not heard.problem:
                        self._measure(heard, chunks_of(channel))
                except Cancelling:
                    self._cancelling += 1
                    continue
                except Unusable as why:
                    heard.problem = str(why)
                yield heard
            break

    def _measure(self, heard: _Heard, decoded: Iterable[Chunk]) -> None:
        def counted(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
            for rate, samples in chunks:
                heard.seconds += len(samples) / rate
                yield rate, samples

        recording = heard.recording
        chunks = counted(decoded)
        with np.errstate(all="ignore"):
            for features in self._bank.stream(decode.resample(chunks, self._bank.rate)):
                heard.features.append(features)
                heard.moments += Moments.of(features)
        if not heard.seconds:
            raise Unusable(EMPTY if recording.whole else OUT_OF_RANGE)
        if recording.end and recording.end - recording.start - heard.seconds > recording.overshoot:
            raise Unusable(OUT_OF_RANGE)
        if heard.moments.frames < (FRAME_SAMPLES if self._is_waveform else 1):
            raise Unusable(TOO_SHORT)
        if not np.isfinite(heard.moments.total).all():
            raise Unusable(NOT_FINITE)

    def _mel_moments(self, heard: _Heard) -> Moments:
        if not self._is_waveform:
            return heard.moments
        window = min(self._metadata["window_samples"], FRAME_SAMPLES)
        bank = Filterbank({**self._metadata, "window_samples": window})
        chunks = heard.features.chunks(0, heard.features.size, decode.READ_SAMPLES)
        return sum(map(Moments.of, bank.stream(chunks)), Moments())

    def _mean_and_deviation(self, heard: _Heard) -> tuple[Any, Any]:
        if self._is_waveform:  # A model normalises the samples that it is given.
            return 0, 1
        if self._metadata["normalize"] == "recording":
            return heard.moments.mean_and_deviation()
        return self._metadata.get("mean", 0), self._metadata.get("deviation", 1)


class _RowBuffer:
    """Gathers the rows of several recordings: each `Rows` has a cost, and clips can be short."""

    def __init__(self, bank: Filterbank, length: int) -> None:
        self._bank, self._length = bank, length
        self._capacity = max(1, _ROW_BYTES_AT_ONCE // (length * bank.bins * 4))
        self._features = np.zeros((self._capacity, length, bank.bins), np.float32)
        self._rows: list[tuple[Recording, int, int]] = []

    def usable(self, heard: _Heard) -> int:
        """Less the last samples of a waveform, if their row would not make one frame."""
        rest = heard.moments.frames % self._length
        return heard.moments.frames - rest * (
            isinstance(self._bank, Samples) and rest < FRAME_SAMPLES
        )

    def add(self, heard: _Heard, mean: Any, deviation: Any) -> Iterator[Rows]:
        for first in range(0, frames := self.usable(heard), self._length):
            count = min(self._length, frames - first)
            row = self._features[len(self._rows)]
            heard.features.read_into(row[:count], first * self._bank.bins)
            row[:count] -= mean
            row[:count] /= deviation
            row[count:] = 0
            self._rows.append((heard.recording, first, count))
            if len(self._rows) == self._capacity:
                yield from self.flush()

    def flush(self) -> Iterator[Rows]:
        """The features are good until more are added."""
        if not self._rows:
            return
        recordings, firsts, counts = zip(*self._rows, strict=True)
        self._rows = []
        bank, lengths = self._bank, np.array(counts, np.int32)
        starts = np.array([r.start for r in recordings]) + np.array(firsts) * bank.hop / bank.rate
        columns: dict[str, Any] = {"features": self._features[: len(lengths)]}
        if isinstance(bank, Samples):
            samples, scales = zip(*map(as_int16, columns["features"][..., 0]), strict=True)
            columns = {"waveform": np.stack(samples), "scale": np.array(scales, np.float32)}
        yield Rows(
            {**columns, "length": lengths},
            split=np.array([recording.valid for recording in recordings]),
            origin={
                "file": [recording.file.name for recording in recordings],
                "name": [recording.name for recording in recordings],
                "start": starts,
                "end": starts + bank.span(np.array(counts)) / bank.rate,
            },
        )


class _Segments:
    """A file's segments. One that cannot be entered exactly is decoded once for all of them."""

    def __init__(self, planned: Planned, rate: int, scratch: Scratch) -> None:
        self._seeks, self._rate, self._scratch = planned.seeks_exactly, rate, scratch
        self._decoded: dict[int | None, Spool] = {}
        self._problems: dict[int | None, Unusable] = {}

    def chunks(self, recording: Recording, channel: int | None) -> Iterator[Chunk]:
        if recording.whole or self._seeks:
            yield from decode.decode(recording, channel, recording.start, recording.end)
            return
        spool = self._whole(recording, channel)
        stop = spool.size if recording.end is None else round(recording.end * self._rate)
        stop = min(stop, spool.size)
        for samples in spool.chunks(round(recording.start * self._rate), stop, decode.READ_SAMPLES):
            yield self._rate, samples

    def close(self) -> None:
        for spool in self._decoded.values():
            spool.close()

    def _whole(self, recording: Recording, channel: int | None) -> Spool:
        if channel not in self._decoded:
            spool = self._decoded[channel] = Spool(self._scratch)
            try:
                for samples in decode.resample(decode.decode(recording, channel), self._rate):
                    spool.append(samples)
            except Unusable as problem:
                self._problems[channel] = problem
        if channel in self._problems:
            raise self._problems[channel].with_traceback(None)
        return self._decoded[channel]
