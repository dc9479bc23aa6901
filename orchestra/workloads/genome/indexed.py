"""Indexed reads with pyfaidx, from the file itself or from a plain copy of its letters."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
from pyfaidx import Faidx, IndexRecord

from orchestra import InputError, InputFile, Source
from orchestra.workloads.genome.fasta import CONTIG, Index, is_verbatim, scan

# A small file is unpacked again by the task that reads it, so that a corpus of many small genomes
# never needs scratch space for all of them.
SPILL_BASES = 1 << 25
_SCAN_BYTES = 1 << 23
_INDEX_KEY = "FASTA index, version 2"


def index_files(source: Source, files: Sequence[InputFile]) -> list[Index]:
    """Each file's index. Small files share a task."""
    groups: dict[int, list[InputFile]] = {}
    for file, end in zip(files, accumulate(file.size for file in files), strict=True):
        groups.setdefault(end // _SCAN_BYTES, []).append(file)
    scanned = source.workspace.map(partial(_index_group, source), groups.values())
    return [index for group in scanned for index in group]


def _index_group(source: Source, files: list[InputFile]) -> list[Index]:
    return [_index_file(source, file) for file in files]


def _index_file(source: Source, file: InputFile) -> Index:
    """Remembered, so that a corpus that grows is not scanned again."""

    def compute() -> bytes:
        index = _scan_file(source, file)
        return json.dumps([index.names, index.in_place]).encode() + b"\n" + index.contigs.tobytes()

    head, table = source.workspace.remember(file, _INDEX_KEY, compute).split(b"\n", 1)
    (names, in_place), contigs = json.loads(head), np.frombuffer(table, CONTIG).copy()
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
