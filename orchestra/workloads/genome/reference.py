"""The genome that variants refer to: its contigs under a VCF's names, and their letters."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from orchestra import InputError, InputFile, StorageError, find_files
from orchestra.workloads.genome.fasta import Index, is_verbatim, scan
from orchestra.workloads.genome.indexed import open_contigs
from orchestra.workloads.genome.settings import GenomeData
from orchestra.workloads.genome.source import GenomeSource

_COMPLEMENT = str.maketrans("ACGT", "TGCA")


class Reference:
    def __init__(self, index: Index, read: Callable[[int, int, int], str]) -> None:
        self.file, self.names, self._read = index.file, index.names, read
        self.lengths: list[int] = index.contigs["length"].tolist()
        self._digests = index.contigs["digest"]
        self._alike: dict[str, list[int]] = {}
        for contig, name in enumerate(index.names):
            self._alike.setdefault(_bare(name), []).append(contig)
        self._found: dict[str, int | None] = {}

    def find(self, name: str) -> int | None:
        """The contig of that name; else `chr1` for `1`, `chrM` for `MT`, or the reverse."""
        if name not in self._found:
            alike = self._alike.get(_bare(name), [])
            contigs = [contig for contig in alike if self.names[contig] == name] or alike
            if len(set(self._digests[contigs])) > 1:
                raise InputError(
                    f"{self.file} has {len(contigs)} different contigs that could be {name!r}. "
                    "Rename or remove all but one."
                )
            self._found[name] = contigs[0] if contigs else None
        return self._found[name]

    def letters(self, contig: int, start: int, end: int) -> str:
        """In upper case, with T for U."""
        return as_dna(self._read(contig, start, end)) if start < end else ""

    def identity(self) -> object:
        """It changes with any name or letter."""
        return self.names, self._digests


def reverse_complement(letters: str) -> str:
    """A model reads all other codes alike, so they stay."""
    return letters.translate(_COMPLEMENT)[::-1]


def as_dna(letters: str) -> str:
    return letters.upper().replace("U", "T")


@contextmanager
def open_reference(file: InputFile) -> Iterator[Reference]:
    with ExitStack() as stack:
        index = scan(file) if is_verbatim(file) else None
        if index and index.in_place:
            readable = index
        else:
            index, copy = _unpacked(file, stack)
            readable = replace(index, file=copy, in_place=True)
        read = stack.enter_context(open_contigs(GenomeSource(GenomeData()), readable))
        yield Reference(index, read)


def _unpacked(file: InputFile, stack: ExitStack) -> tuple[Index, InputFile]:
    """An index into a temporary file of the letters alone, and that file."""
    try:
        path = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='orchestra-'))}/letters"
        with open(path, "wb") as copy:
            index = scan(file, copy.write)
    except OSError as error:
        raise StorageError(
            f"Cannot unpack {file} into {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a directory with a byte free for each base."
        ) from None
    return index, find_files(path)[0]


def _bare(name: str) -> str:
    bare = name.lower().removeprefix("chr")
    return "mt" if bare == "m" else bare
