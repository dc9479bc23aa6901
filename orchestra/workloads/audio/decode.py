"""Decoding and resampling a file in pieces of bounded size."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from operator import itemgetter
from typing import Any, BinaryIO

import numpy as np
import soundfile
import soxr

from orchestra.workloads.audio.containers import ID3V1_BYTES, Part, PartFile, find_parts
from orchestra.workloads.audio.features import Floats
from orchestra.workloads.audio.recordings import (
    EMPTY,
    HIGH_RATE,
    LOW_RATE,
    MISSING,
    NO_CHANNEL,
    UNREADABLE,
    Cancelling,
    Recording,
    Unusable,
)
from orchestra.workloads.audio.settings import MAX_SAMPLE_RATE, MAX_UPSAMPLING

Chunk = tuple[int, Floats]
"""A sample rate, and some samples of one channel."""

READ_SAMPLES = 1 << 18
_UNKNOWN_LENGTH = 1 << 62
_CANCELLED = 0.1
"""The energy of the channels' sum, as a share of their own. Unrelated channels give 1."""
_MP3_GRANULE = 576
# MP3 bit rates differ by a factor of 40 at most.
_MP3_STRETCH = 64


class _ForwardOnly(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after each read of a seekable file, and a seek corrupts an MP3's samples."""

    def seekable(self) -> bool:
        return False

    def seeks_exactly(self) -> bool:
        return bool(super().seekable()) and "MPEG" not in self.subtype


def read_header(recording: Recording, target: int) -> tuple[float, int, bool]:
    """The claimed seconds, which never decide how much is read; the rate; whether seeks work.

    A file is unusable if its rate is too far from the `target` to be believed.
    """
    seconds, rate, exact = 0.0, 0, True
    with _opened(recording) as (file, parts):
        for part in parts:
            with _sound(file, part) as (sound, _):
                if sound.samplerate * MAX_UPSAMPLING < target:
                    raise Unusable(LOW_RATE)
                if sound.samplerate > MAX_SAMPLE_RATE:
                    raise Unusable(HIGH_RATE)
                known = sound.frames < _UNKNOWN_LENGTH
                seconds += (sound.frames if known else part.stop - part.start) / sound.samplerate
                rate = max(rate, sound.samplerate)
                exact &= known and sound.seeks_exactly()
    return seconds, rate, exact and len(parts) == 1


def decode(
    recording: Recording, channel: int | None, start: float = 0.0, end: float | None = None
) -> Iterator[Chunk]:
    """The file's samples. Only one that seeks exactly may be given a `start` or an `end`."""
    with _opened(recording) as (file, parts):
        chunks = (chunk for part in parts for chunk in _decode_part(file, part, start, end))
        with closing(chunks):
            yield from _one_channel(chunks, channel)


def in_chunks(samples: Floats, rate: int, channel: int | None) -> Iterator[Chunk]:
    """Of (samples, channels), as `decode` would give them from a file."""
    size = max(1, READ_SAMPLES // samples.shape[1])
    starts = range(0, len(samples), size)
    return _one_channel(((rate, samples[at : at + size]) for at in starts), channel)


def _one_channel(chunks: Iterable[Chunk], channel: int | None) -> Iterator[Chunk]:
    apart = together = 0.0
    for rate, samples in chunks:
        mono = _mono(samples, channel)
        if channel is None and (channels := samples.shape[1]) > 1:
            apart += float(np.vdot(samples, samples))
            together += float(np.vdot(mono, mono)) * channels**2
        yield rate, mono
    if together < _CANCELLED * apart < np.inf:
        raise Cancelling


def resample(chunks: Iterable[Chunk], target: int) -> Iterator[Floats]:
    for rate, run in itertools.groupby(chunks, key=itemgetter(0)):
        if rate == target:
            yield from (samples for _, samples in run)
        else:
            stream = soxr.ResampleStream(rate, target, 1)
            step = max(1, READ_SAMPLES * rate // target)
            for _, samples in run:
                for at in range(0, len(samples), step):
                    yield stream.resample_chunk(samples[at : at + step])
            yield stream.resample_chunk(np.empty(0, np.float32), last=True)


@contextmanager
def _opened(recording: Recording) -> Iterator[tuple[BinaryIO, list[Part]]]:
    try:
        with open(os.fsencode(recording.file.local()), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if not size:
                raise Unusable(EMPTY)
            offset, length = recording.member or (0, size)
            yield file, find_parts(file, min(offset, size), min(offset + length, size))
    except FileNotFoundError:
        raise Unusable(MISSING) from None
    except (OSError, soundfile.SoundFileError):
        raise Unusable(UNREADABLE) from None


@contextmanager
def _sound(file: BinaryIO, part: Part, stretch: int = 1) -> Iterator[tuple[Any, PartFile]]:
    window = PartFile(file, part, stretch)
    # By name is faster, but then soundfile takes ".raw" to mean that there is no header.
    plain = part == Part(0, os.fstat(file.fileno()).st_size)
    by_name = plain and not os.fsdecode(file.name).lower().endswith(".raw")
    with _ForwardOnly(file.name if by_name else window) as sound:
        yield sound, window
    if window.failed:
        raise Unusable(UNREADABLE)


def _decode_part(file: BinaryIO, part: Part, start: float, end: float | None) -> Iterator[Chunk]:
    with _sound(file, part) as (sound, window):
        rate, first = sound.samplerate, round(start * sound.samplerate)
        if first >= sound.frames:
            return
        if first:
            sound.seek(first)
        wanted = min(sound.frames, _UNKNOWN_LENGTH if end is None else round(end * rate)) - first
        done = 0
        for samples in _read(sound, wanted, READ_SAMPLES // sound.channels):
            done += len(samples)
            yield rate, samples
        unread = window.size - window.tell()
        if not (part.length_is_guess and done == sound.frames and unread > ID3V1_BYTES):
            return
    # libsndfile stopped at the length that it guessed from the first frame. Make it guess higher.
    with _sound(file, part, _MP3_STRETCH) as (sound, _):
        for _samples in _read(sound, done, READ_SAMPLES):
            pass
        # Now an incomplete last frame is an error, which takes that read's samples with it.
        with suppress(soundfile.LibsndfileError):
            head = _read(sound, -done % _MP3_GRANULE, _MP3_GRANULE)
            for samples in itertools.chain(head, _read(sound, _UNKNOWN_LENGTH, _MP3_GRANULE)):
                yield rate, samples


def _read(sound: Any, wanted: int, at_once: int) -> Iterator[Floats]:
    while wanted > 0 and len(samples := sound.read(min(wanted, at_once), "float32", True)):
        wanted -= len(samples)
        yield samples


def _mono(samples: Floats, channel: int | None) -> Floats:
    channels = samples.shape[1]
    if channel is not None and channel >= channels:
        raise Unusable(NO_CHANNEL)
    if channel is not None or channels == 1:
        return np.ascontiguousarray(samples[:, channel or 0])
    # In float64, the mean of any number of equal channels is exact.
    total = samples[:, 0].astype(np.float64)
    for other in range(1, channels):
        total += samples[:, other]
    return np.asarray(total / channels, np.float32)
