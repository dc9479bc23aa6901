"""Properties of the parser that finds the audio in WAV, Ogg and MP3 files."""

import io
from functools import cache
from itertools import accumulate, pairwise

from hypothesis import given
from hypothesis import strategies as st

from orchestra.workloads.audio.containers import Part, PartFile, find_parts
from tests.audio.sounds import encoded, speech

MARKS = [b"RIFF\0\0\0\0WAVE", b"data", b"OggS\0\2", b"OggS\0\0", b"ID3\3\0\0", b"TAG"]
MARKS += [b"\xff\xfb\x90\0", b"Xing\0\0\0\x0f", bytes(4), bytes(21), bytes(3000), b"\xff" * 4]
jumbles = st.lists(st.sampled_from(MARKS) | st.binary(max_size=8), max_size=24).map(b"".join)
padding = st.binary(max_size=40)


@cache
def stream(kind, number):
    return encoded(speech(1.5, skip=number), kind)


def parts_of(content, before=b"", after=b""):
    """As a member of an archive; the offsets are from its own start."""
    start = len(before)
    parts = find_parts(io.BytesIO(before + content + after), start, start + len(content))
    return [(part.start - start, part.stop - start) for part in parts]


@given(jumbles, padding, jumbles)
def test_parts_lie_in_order_inside_any_content(content, before, after):
    edges = [edge for part in parts_of(content, before, after) for edge in part]
    assert edges
    assert [0, *edges, len(content)] == sorted([0, *edges, len(content)])


@given(st.sampled_from(["OGG", "MP3"]), st.lists(st.integers(0, 2), min_size=1), padding, jumbles)
def test_joined_streams_are_cut_at_the_joins(kind, numbers, before, after):
    streams = [stream(kind, number) for number in numbers]
    joins = accumulate(map(len, streams), initial=0)
    assert parts_of(b"".join(streams), before, after) == list(pairwise(joins))


@given(st.lists(st.binary(max_size=9), max_size=4), st.integers(0, 2000), st.integers(0, 4000))
def test_only_a_wav_that_understates_its_size_is_corrected(chunks, stated, size):
    head = b"RIFF\0\0\0\0WAVE"
    for chunk in chunks:
        head += b"junk" + len(chunk).to_bytes(4, "little") + chunk + bytes(len(chunk) % 2)
    content = head + b"data" + stated.to_bytes(4, "little") + b"\x80" * size
    (part,) = find_parts(io.BytesIO(content), 0, len(content))
    understated = size > stated + 512 or stated == 0 < size
    assert part.wrong_size_at == (len(head) + 4 if understated else None)


@given(padding, st.binary(), padding, st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50))))
def test_a_part_reads_as_a_file_of_its_bytes_alone(before, content, after, reads):
    part = Part(len(before), len(before) + len(content))
    ours, plain = PartFile(io.BytesIO(before + content + after), part), io.BytesIO(content)
    for at, count in reads:
        found = []
        for file in (ours, plain):
            file.seek(at)
            found.append((file.readinto(buffer := bytearray(count)), buffer, file.tell()))
        assert found[0] == found[1]
    assert ours.seek(0, io.SEEK_END) == len(content)
