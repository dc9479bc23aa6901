"""The streaming pass over a FASTA file: it checks every letter, and builds the index.

pyfaidx's own indexer refuses or misreads files that people have, and trusts a stale `.fai`.
"""

import codecs
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import xxhash

from orchestra import InputError, InputFile
from orchestra.workloads.genome.tokens import LETTERS

MAX_HEADER_BYTES = 1 << 20
CONTIG = np.dtype(
    [(name, "i8") for name in ("length", "offset", "width", "stride", "digest", "sample")]
)
"""The columns of a `.fai` (`width` bases in `stride` bytes a line), a hash of the letters, and one
that a long contig shares with a release of it in which a few bases differ."""

_KEEP_LETTERS = bytes(byte if byte in LETTERS else 0 for byte in range(256))
_SAMPLED_FROM, _SAMPLED_BASES = 1 << 13, 48
_UPPER_CASE = 0xDF  # Masking is far quicker than bytes.upper.
_HEADER = re.compile(rb">[ \t]*(\S*)[^\r\n]*")
_LINE_END = re.compile(rb"[\r\n]+")
_COMMENT = re.compile(rb"(?<![^\r\n ]);[^\r\n]*")
_PLAIN_START = re.compile(rb"(\xef\xbb\xbf)?[\s;>][^\0]*")
_OTHER_FORMATS = {
    rb"C'A\x1a": "the 2bit format, not FASTA. Convert it with `twoBitToFa`",
    rb"@(HD|SQ)\t|BAM\x01|CRAM": "alignments, not FASTA. Give the reference genome instead",
    rb"@": "FASTQ reads, not FASTA. Give an assembly, or convert them with `seqtk seq -a`",
    rb"LOCUS |ID   ": "GenBank or EMBL records, not FASTA. Download the FASTA form",
    rb"##fileformat=VCF": "variants (VCF), not FASTA. Give the reference genome instead",
    rb"##gff": "annotations (GFF), not FASTA. Give the genome's sequence instead",
    rb"version https://git-lfs": "a Git LFS pointer, not FASTA. Fetch it with `git lfs pull`",
}


@dataclass(frozen=True)
class Index:
    """Some or all of a file's contigs."""

    file: InputFile
    names: list[str]
    contigs: np.ndarray
    in_place: bool
    """Whether offsets are into the file itself; if not, into its letters laid end to end."""
    bases: int
    """In the whole file."""


def scan(file: InputFile, write: Callable[[bytes], object] | None = None) -> Index:
    """Read the whole file. `write` is given its letters, with nothing between them."""
    return joined(file, [scan_span(file, file, 0, write)])


def scan_span(
    file: InputFile, span: InputFile, start: int, write: Callable[[bytes], object] | None = None
) -> Index:
    """Read the contigs of `span`, which begins at the byte `start` of `file`, for `joined`."""
    names: list[str] = []
    table = array("q")
    # pyfaidx goes by the name, and browsers unpack files without renaming them.
    in_place = write is None and is_verbatim(file)
    in_place &= not file.uri.lower().endswith((".gz", ".bgz", ".bz2", ".zip"))
    contig = _Contig()
    for name, offset, lines, letters in _sequence(file, _chunks(file, span, start), start):
        if name is not None:
            if names:
                table.extend(contig.entry())
            names.append(name)
            contig = _Contig()
        in_place = in_place and contig.follows_layout(offset, lines, len(letters))
        contig.length += len(letters)
        if contig.length > _SAMPLED_FROM:
            contig.take_sample(letters)
        contig.digest.update((np.frombuffer(letters, np.uint8) & _UPPER_CASE).data)
        if write:
            write(letters)
    if names:
        table.extend(contig.entry())
    contigs = np.frombuffer(table, CONTIG)
    return Index(file, names, contigs, in_place, int(contigs["length"].sum()))


def joined(file: InputFile, spans: Sequence[Index]) -> Index:
    given = (name for span in spans for name in span.names)
    names = [name or f"unnamed{number}" for number, name in enumerate(given, 1)]
    contigs = np.concatenate([span.contigs for span in spans])
    in_place = all(span.in_place for span in spans)
    lengths = contigs["length"]
    if not lengths.any():
        problem = "has names but no sequence" if names else "is empty"
        raise InputError(f"{file} {problem}. Give a FASTA file of DNA or RNA.")
    if not in_place:
        contigs["offset"] = lengths.cumsum() - lengths
        contigs["width"] = contigs["stride"] = lengths
    return Index(file, names, contigs, in_place, int(lengths.sum()))


def glance(file: InputFile) -> None:
    """Refuse what the start of the file shows to be wrong."""
    if not file.size:
        scan(file)
    for _ in islice(_sequence(file, islice(_chunks(file, file, 0), 1), 0), 100):
        pass


def is_verbatim(file: InputFile) -> bool:
    """Whether it is stored as the text that is read: not compressed, nor UTF-16."""
    with suppress(OSError), file.open() as stream:
        return bool(_PLAIN_START.fullmatch(stream.read(8)))
    return False  # Reading it will say why.


class _Contig:
    """A contig that is being read. Its first line sets the layout that the rest must follow."""

    def __init__(self) -> None:
        self.length = self.offset = self.width = self.stride = 0
        self.digest, self._sample = xxhash.xxh3_64(), b""

    def entry(self) -> tuple[int, ...]:
        width, stride = self.width or self.length, self.stride or self.length
        digest = self.digest.intdigest()
        is_sampled = len(self._sample) == _SAMPLED_BASES
        sample = (
            xxhash.xxh3_64_intdigest(self._sample.upper(), self.length) if is_sampled else digest
        )
        return self.length, self.offset, width, stride, digest >> 1, sample >> 1

    def take_sample(self, letters: bytes) -> None:
        """The bases after the last power of two so far. `letters` are the latest."""
        start = (1 << (self.length - 1).bit_length() - 1) - (self.length - len(letters))
        if start >= 0:
            self._sample = letters[start : start + _SAMPLED_BASES]
        else:
            self._sample += letters[: _SAMPLED_BASES - len(self._sample)]

    def follows_layout(self, offset: int, lines: bytes, count: int) -> bool:
        """Whether the next `count` letters lie where an index would look for them."""
        if b" " in lines or b"\t" in lines:
            return False
        if not count:
            return True
        core = lines.strip()
        offset += lines.find(core[:1])
        if not self.length:
            self.offset = offset
        position = offset - self.offset
        if not self.width:
            if position > self.length:
                self.width, self.stride = self.length, position
            elif len(core) > count and (end := _LINE_END.search(core)):
                self.width, self.stride = position + end.start(), position + end.end()
            else:
                return True
        gap = self.stride - self.width
        if gap > 2 or position != self.length + self.length // self.width * gap:
            return False
        ends = b""
        for column in range(self.width, self.stride):
            ends += core[(column - position) % self.stride :: self.stride]
        return len(ends) == len(core) - count and not ends.strip()


def _chunks(file: InputFile, span: InputFile, offset: int) -> Iterator[bytes]:
    """The text, never cut within a header or a comment."""
    held = b""
    for chunk in span.chunks():
        held += chunk
        if not held.endswith((b"\n", b"\r")) and (b">" in held or b";" in held):
            start = min(at for mark in b">;" if (at := held.find(mark)) >= 0)
            if len(held) - start > MAX_HEADER_BYTES:
                raise _long_header(file, offset + start, chr(held[start]))
        else:
            yield held
            offset, held = offset + len(held), b""
    yield held


def _sequence(
    file: InputFile, chunks: Iterable[bytes], offset: int
) -> Iterator[tuple[str | None, int, bytes, bytes]]:
    """Runs of sequence: the contig's name if it starts here, an offset, the lines, the letters."""
    started = False
    for chunk in map(_blank_out_asides, chunks):
        name = None
        start = 0
        while True:
            mark = chunk.find(b">", start)
            lines = chunk[start : len(chunk) if mark < 0 else mark]
            if started:
                letters = lines.translate(_KEEP_LETTERS, b" \t\r\n")
                if 0 in letters:
                    raise _not_nucleotides(file, offset + start, lines)
                yield name, offset + start, lines, letters
            elif lines.strip():
                raise _not_fasta(file, offset + start, lines)
            if mark < 0 or not (header := _HEADER.match(chunk, mark)):
                break
            name, start, started = _decoded(header[1]), header.end(), True
            if start - mark > MAX_HEADER_BYTES:
                raise _long_header(file, offset + mark, ">")
        offset += len(chunk)


def _blank_out_asides(chunk: bytes) -> bytes:
    """Comments, byte-order marks and DOS's Ctrl-Z become spaces, so that offsets stay true."""
    if b"\xef" in chunk:
        chunk = chunk.replace(codecs.BOM_UTF8, b"   ")
    if b";" in chunk:
        chunk = _COMMENT.sub(lambda comment: b" " * len(comment[0]), chunk)
    return chunk[:-1] + b" " if chunk.endswith(b"\x1a") else chunk


def _decoded(text: bytes) -> str:
    """As `InputFile.lines` would, so that a name matches a BED file's."""
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text.decode("cp1252", "replace")


def _line_at(file: InputFile, offset: int) -> int:
    line = 1
    for chunk in file.chunks():
        before = chunk[:offset]
        line += before.count(b"\n") + before.count(b"\r") - before.count(b"\r\n")
        if (offset := offset - len(chunk)) <= 0:
            break
    return line


def _long_header(file: InputFile, offset: int, mark: str) -> InputError:
    return InputError(
        f"{file}, line {_line_at(file, offset)}: the '{mark}' line is longer than "
        f"{MAX_HEADER_BYTES:,} bytes. Start the sequence on a line of its own."
    )


def _not_fasta(file: InputFile, offset: int, lines: bytes) -> InputError:
    content = lines.lstrip()
    for pattern, kind in _OTHER_FORMATS.items():
        if re.match(pattern, content):
            return InputError(f"{file} holds {kind}.")
    if content[257:262] == b"ustar":
        return InputError(f"{file} is a tar archive. Unpack it, and give the directory.")
    line = _line_at(file, offset + len(lines) - len(content))
    return InputError(
        f"{file} is not FASTA: line {line} begins {_decoded(content[:30].splitlines()[0])!r}. "
        "A FASTA file begins with a line such as '>chr1'; add one, or remove what is above it."
    )


def _not_nucleotides(file: InputFile, offset: int, lines: bytes) -> InputError:
    at = len(lines) - len(lines.lstrip(bytes(LETTERS) + b" \t\r\n"))
    character = _decoded(lines[at : at + 4])[0]
    place = f"{file}, line {_line_at(file, offset + at)}"
    nearby = lines[max(0, at - 500) : at + 500].upper()
    amino_acids = sum(map(nearby.count, b"EFILPQ"))
    if amino_acids > max(1, len(nearby) // 10) and character.isalpha():
        return InputError(
            f"{place}: this is protein, not DNA or RNA. Give the nucleotide FASTA (often .fna)."
        )
    return InputError(
        f"{place}: {character!r} is not a base or an IUPAC code. Remove it, or replace it with N."
    )
