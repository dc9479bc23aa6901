"""Reading each file's header, then deciding the split and the pieces."""

import itertools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import xxhash

from orchestra import distinct_names
from orchestra.workloads.audio.recordings import OVERLAPPING, Recording, Unusable, overlap
from orchestra.workloads.audio.settings import AudioData
from orchestra.workloads.audio.splits import choose_held_out
from orchestra.workloads.audio.waveform import FRAME_SAMPLES

PIECE_BYTES = 48 << 20
_FILES_PER_PIECE = 2000
_FEW_PIECES = 4
_HEADERS_PER_TASK = 1000
_FEWEST_BYTES_A_SECOND = 500


@dataclass(frozen=True, slots=True)
class Planned:
    """One file's recordings, and what its header claims."""

    recordings: list[Recording]
    seconds: float = 0.0
    rate: int = 0
    seeks_exactly: bool = False
    content: object = None
    """Equal for the copies of a file."""

    def seconds_of(self, recording: Recording) -> float:
        if recording.problem:
            return 0.0
        end = self.seconds if recording.end is None else min(recording.end, self.seconds)
        return max(0.0, end - recording.start)

    def row_bytes(self, settings: AudioData) -> int:
        hop, size = (1, 2) if settings.is_waveform else (settings.hop_samples, 4 * settings.bins)
        row_seconds = settings.length * hop / settings.sample_rate
        # A damaged header can claim years, and must not get the whole input refused for its size.
        most = self.recordings[0].file.size / _FEWEST_BYTES_A_SECOND
        rows = sum(math.ceil(min(self.seconds_of(r), most) / row_seconds) for r in self.recordings)
        return rows * settings.length * size


def plan_files(
    recordings: Sequence[Recording],
    settings: AudioData,
    spread: Callable[..., Iterable[list[Planned]]],
) -> list[Planned]:
    by_stream: dict[object, list[Recording]] = {}
    for recording in recordings:
        by_stream.setdefault(recording.stream, []).append(recording)
    files = list(by_stream.values())
    tasks = [files[at : at + _HEADERS_PER_TASK] for at in range(0, len(files), _HEADERS_PER_TASK)]
    sizes = Counter(_size(recordings[0]) for recordings in files)
    splits = settings.valid_path or settings.valid_fraction
    shared = frozenset(size for size, count in sizes.items() if count > 1 and splits)
    # Starting tasks would take longer than reading a few headers.
    results = (spread if len(tasks) > 1 else map)(
        partial(_read_headers, settings.sample_rate),
        [[(own, _size(own[0]) in shared) for own in task] for task in tasks],
    )
    planned = list(itertools.chain.from_iterable(results))
    return _without_held_copies(planned) if settings.valid_path else _with_split(planned, settings)


def told_apart(files: list[Planned]) -> Iterator[Planned]:
    """Files of one name get their folders' too. The split, which comes first, goes without."""
    names = distinct_names([planned.recordings[0].file for planned in files])
    for planned, name in zip(files, names, strict=True):
        if name == planned.recordings[0].file.name:
            yield planned
        else:
            renamed = [replace(r, file=replace(r.file, name=name)) for r in planned.recordings]
            yield replace(planned, recordings=renamed)


def make_pieces(files: Iterable[Planned], settings: AudioData) -> Iterator[list[Planned]]:
    """A long file is one piece, whose rows stream out: its statistics need all of it.

    In a large input the files' names say where pieces end, so that a new file changes few.
    """
    sized = [(planned, planned.row_bytes(settings)) for planned in files]
    is_large = sum(own for _, own in sized) > _FEW_PIECES * PIECE_BYTES
    piece: list[Planned] = []
    size, most = 0, PIECE_BYTES * (2 if is_large else 1)
    for planned, own in sized:
        piece.append(planned)
        size += own
        draw = zlib.crc32(planned.recordings[0].name.encode(errors="replace")) / 2**32
        is_cut = is_large and draw * PIECE_BYTES < own
        if is_cut or size >= most or len(piece) == _FILES_PER_PIECE:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


def _size(recording: Recording) -> int:
    return recording.member[1] if recording.member else recording.file.size


def _read_headers(target: int, files: list[tuple[list[Recording], bool]]) -> list[Planned]:
    """With each file comes whether another has its size, and so may be a copy."""
    from orchestra.workloads.audio.decode import read_header

    def read(recordings: list[Recording], compare: bool) -> Planned:
        if all(recording.problem for recording in recordings):
            return Planned(recordings)
        try:
            seconds, rate, exact = read_header(first := recordings[0], target)
        except Unusable as why:
            return Planned([replace(r, problem=r.problem or str(why)) for r in recordings])
        settled = [_in_seconds(recording, seconds, rate) for recording in recordings]
        return Planned(settled, seconds, rate, exact, _digest(first) if compare else first.stream)

    return list(itertools.starmap(read, files))


def _in_seconds(recording: Recording, seconds: float, rate: int) -> Recording:
    if recording.in_samples and rate:
        start, end = recording.start / rate, recording.end and recording.end / rate
        recording = replace(recording, start=start, end=end, in_samples=False)
    if recording.slack and recording.end and recording.end + recording.slack > seconds:
        return replace(recording, end=None)
    return recording


def _digest(recording: Recording) -> object:
    hasher, left = xxhash.xxh3_128(), _size(recording)
    try:
        with open(recording.file.local(), "rb") as file:
            file.seek(recording.member[0] if recording.member else 0)
            while chunk := file.read(min(left, 1 << 20)):
                hasher.update(chunk)
                left -= len(chunk)
    except OSError:  # Decoding it will tell.
        return recording.stream
    return hasher.digest()


def _without_held_copies(files: list[Planned]) -> list[Planned]:
    held: dict[object, list[Recording]] = defaultdict(list)
    for file in files:
        held[file.content] += [r for r in file.recordings if r.valid and not r.problem]

    def marked(one: Recording, others: list[Recording]) -> Recording:
        leaks = not (one.valid or one.problem) and any(overlap(one, other) for other in others)
        return replace(one, problem=OVERLAPPING) if leaks else one

    return [
        replace(f, recordings=[marked(r, held[f.content]) for r in f.recordings]) for f in files
    ]


def _with_split(files: list[Planned], settings: AudioData) -> list[Planned]:
    # Only these can give rows, so only these may stand in when the input is too small to split.
    shortest = (
        FRAME_SAMPLES if settings.is_waveform else settings.window_samples
    ) / settings.sample_rate
    # A copy goes where its original does, which is taken to be the one with the shortest name.
    originals: dict[object, list[Recording]] = {}
    for file in sorted(files, key=lambda f: (len(name := f.recordings[0].file.name), name)):
        if own := [r for r in file.recordings if file.seconds_of(r) >= shortest]:
            originals.setdefault(file.content, own)
    usable = [recording for own in originals.values() for recording in own]
    held = choose_held_out(usable, settings.split_by, settings.valid_fraction)
    streams = {recording.stream for recording in itertools.compress(usable, held)}
    return [
        replace(file, recordings=[replace(r, valid=True) for r in file.recordings])
        if originals.get(file.content, file.recordings)[0].stream in streams
        else file
        for file in files
    ]
