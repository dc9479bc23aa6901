"""Indexed reads with pyfaidx, from the file itself or from a plain copy of its letters."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
from pyfaidx import Faidx, IndexRecord

from orchestra import InputError, InputFile, Source
from orchestra.workloads.genome import spans
from orchestra.workloads.genome.fasta import CONTIG, Index, is_verbatim, joined, scan, scan_span

# A small file is unpacked again by the task that reads it, so that a corpus of many small genomes
# never needs scratch space for all of them.
SPILL_BASES = 1 << 25
_SCAN_BYTES = 1 << 23
_INDEX_KEY = "FASTA index, version 2"
_Part = tuple[InputFile, int | None]
"""A file, and where its span is looked for. None stands for all of it."""


def index_files(source: Source, files: Sequence[InputFile]) -> list[Index]:
    """Each file's index. Small files share a task, and tasks share a large plain one."""
    starts = list(map(_span_starts, files))
    parts = [(file, start) for file, own in zip(files, starts, strict=True) for start in own]
    groups: dict[int, list[_Part]] = {}
    for part, end in zip(parts, accumulate(file.size for file, _ in parts), strict=True):
        groups.setdefault(end // _SCAN_BYTES, []).append(part)
    scanned = chain(*source.workspace.map(partial(_index_group, source), groups.values()))
    return [
        joined(file, [next(scanned) for _ in own]) for file, own in zip(files, starts, strict=True)
    ]


def _span_starts(file: InputFile) -> Sequence[int | None]:
    is_shared = file.size > spans.SPAN_BYTES and is_verbatim(file)
    return range(0, file.size, spans.SPAN_BYTES) if is_shared else [None]


def _index_group(source: Source, parts: list[_Part]) -> list[Index]:
    return [_index_part(source, *part) for part in parts]


def _index_part(source: Source, file: InputFile, start: int | None) -> Index:
    """Remembered, so that a corpus that grows is not scanned again."""

    def compute() -> bytes:
        if start is None:
            index = _scan_file(source, file)
        else:
            index = scan_span(file, span := spans.span_from(file, start), span.start)
        return json.dumps([index.names, index.in_place]).encode() + b"\n" + index.contigs.tobytes()

    key = _INDEX_KEY if start is None else f"{_INDEX_KEY}, {spans.SPAN_BYTES} bytes from {start}"
    head, table = source.workspace.remember(file, key, compute).split(b"\n", 1)
    (names, in_place), contigs = json.loads(head), np.frombuffer(table, CONTIG)
    return Index(file, names, contigs, in_place, int(contigs["length"].sum()))


def _scan_file(source: Source, file: InputFile) -> Index:
    if is_verbatim(file) or file.size < SPILL_BASES // 3:
        return scan(file)
    # It will need a spill in any case, and one pass can make both.
    spill = _spill(source, file)
    names, contigs = json.loads((spill / "names").read_text()), np.load(spill / "contigs.npy")
    return Index(file, names, contigs, False, int(contigs["length"].sum()))


@contextmanager
def open_contigs(source: Source, index: Index) -> Iterator[Callable[[int, int, int], str]]:
    """A reader of (contig number, start, end), on a handle that nobody else has."""
    with ExitStack() as stack:
        try:
            handle = stack.enter_context(_Handle(_plain_path(source, index, stack), index))
        except OSError as error:
            raise InputError(
                f"Cannot read {index.file}: {error}. "
                "Every node must see the file, and have room in its temporary directory."
            ) from None

        def read(contig: int, start: int, end: int) -> str:
            try:
                letters: str = handle.from_file(contig, start + 1, end)
            except UnicodeDecodeError:
                raise changed(index.file) from None
            if len(letters) != end - start:
                raise changed(index.file)
            return letters

        yield read


def _plain_path(source: Source, index: Index, stack: ExitStack) -> str:
    if index.in_place:
        return index.file.local()
    if index.bases >= SPILL_BASES:
        return str(_spill(source, index.file) / "letters")
    copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="orchestra-"))  # noqa: SIM115
    scan(index.file, copy.write)
    copy.flush()
    return copy.name


def changed(file: InputFile) -> InputError:
    return InputError(f"{file} changed while it was being read. Run again once it is complete.")


class _Handle(Faidx):  # type: ignore[misc]
    """pyfaidx with our index, so that no `.fai` is read or written."""

    def __init__(self, path: str, index: Index) -> None:
        self._contigs = index.contigs
        super().__init__(path, indexname="", build_index=False)

    def read_fai(self) -> None:
        for number, (length, offset, width, stride, *_) in enumerate(self._contigs.tolist()):
            end = offset + length + (length - 1) // max(width, 1) * (stride - width)
            self.index[number] = IndexRecord(length, offset, width, stride, end, None)


def _spill(source: Source, file: InputFile) -> Path:
    def write(directory: Path) -> None:
        with (directory / "letters").open("wb") as letters:
            index = scan(file, letters.write)
        (directory / "names").write_text(json.dumps(index.names))
        np.save(directory / "contigs.npy", index.contigs)

    return source.workspace.spill(f"{file} ({file.stamp()})", write)
