import io
import tempfile
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr

from orchestra import Rows, StorageError, find_files
from orchestra.workloads.audio import AudioData, AudioSource, decode, spool
from orchestra.workloads.audio.recordings import Recording
from tests.audio.sounds import encoded, save, speech
from tests.support import shared_file


def decoded(path):
    chunks = decode.decode(Recording(find_files(path)[0], "name"), None)
    return np.concatenate([samples for _, samples in chunks])


def read_whole(content):
    return soundfile.read(io.BytesIO(content), dtype="float32")[0]


def variable_rate_mp3(samples):
    return encoded(samples, "MP3", bitrate_mode="VARIABLE", compression_level=0.3)


@pytest.mark.parametrize("name", ["Sing-me-a-song.mp3", "Laugh-male3.mp3", None])
def test_an_mp3_read_in_pieces_equals_one_read_whole(monkeypatch, tmp_path, name):
    file = shared_file(f"data/audio/mixed/{name}") if name else save(tmp_path / "a.mp3", speech())
    at_once = decoded(file)
    monkeypatch.setattr(decode, "READ_SAMPLES", 4096)
    np.testing.assert_array_equal(decoded(file), at_once)
    # soundfile.read first seeks to the start, which moves the decoder's last bit.
    np.testing.assert_allclose(at_once, read_whole(file.read_bytes()), rtol=0, atol=1e-6)


def test_the_same_sound_in_any_sample_format_gives_the_same_features(prepare, tmp_path):
    mono = speech(1)
    for rate in (16000, 44100):
        folder = tmp_path / str(rate)
        for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"):
            save(folder / f"{subtype}.wav", mono, rate, subtype=subtype)
        save(folder / "a.flac", mono, rate, subtype="PCM_24")
        for channels in (2, 3, 6):
            save(folder / f"{channels}.wav", np.stack([mono] * channels, axis=1), rate)
        blocks = prepare(folder)
        assert len(blocks.names()) == 9
        for name in blocks.names():
            np.testing.assert_array_equal(blocks.features(name), blocks.features("PCM_16.wav"))


def test_channels_are_averaged_unless_one_is_chosen(prepare, tmp_path):
    left, right = speech(1), speech(1, skip=2)
    both = save(tmp_path / "both.wav", np.stack([left, right], axis=1))
    mean = save(tmp_path / "mean.wav", (left + right) / 2, subtype="FLOAT")
    np.testing.assert_array_equal(prepare(both).features(), prepare(mean).features())
    np.testing.assert_array_equal(
        prepare(both, channel=1).features(), prepare(save(tmp_path / "r.wav", right)).features()
    )


@pytest.mark.parametrize("rate", [8000, 11025, 48000])
def test_resampling_in_pieces_equals_resampling_whole(monkeypatch, rate):
    monkeypatch.setattr(decode, "READ_SAMPLES", 1000)
    chunks = [(rate, chunk) for chunk in np.array_split(speech(1), 7)]
    ours = np.concatenate(list(decode.resample(chunks, 16000)))
    np.testing.assert_array_equal(ours, soxr.resample(speech(1), rate, 16000))


@pytest.mark.parametrize(
    ("kind", "between"), [("OGG", b""), ("MP3", b""), ("MP3", b"TAG" + bytes(125))]
)
def test_files_joined_end_to_end_are_read_to_the_end(prepare, tmp_path, kind, between):
    first, second = encoded(speech(1), kind), encoded(speech(2, skip=1), kind, rate=32000)
    file = save(tmp_path / f"a.{kind}", first + between + second)
    expected = np.concatenate([read_whole(first), read_whole(second)])
    np.testing.assert_allclose(decoded(file), expected, rtol=0, atol=1e-6)
    assert len(prepare(file).features()) == 198


def test_an_mp3_whose_byte_count_is_a_frame_short_is_one_stream(tmp_path):
    content = bytearray(variable_rate_mp3(speech(1)))
    field = content.index(b"Xing") + 12
    content[field : field + 4] = content.rindex(b"\xff\xf3").to_bytes(4)
    ours = decoded(save(tmp_path / "a.mp3", bytes(content)))
    np.testing.assert_allclose(ours, read_whole(content), rtol=0, atol=1e-6)


@pytest.mark.parametrize("cut", [0, 100])
def test_a_variable_rate_mp3_with_no_xing_frame_is_read_to_the_end(tmp_path, cut):
    # The first frame is large, so the length guessed from it is far too small.
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 4000)
    content = variable_rate_mp3(np.concatenate([noise, speech(6) / 500, noise]))
    bare = content[content.index(b"\xff\xf3", 200) : len(content) - cut]
    whole = read_whole(content)
    assert len(read_whole(bare)) < 0.9 * len(whole)
    delay = 1105  # The encoder's, which only the Xing frame records.
    ours = decoded(save(tmp_path / "a.mp3", bare))[delay:]
    assert len(ours) >= len(whole) - 576 * bool(cut)
    np.testing.assert_allclose(ours[: len(whole)], whole[: len(ours)], rtol=0, atol=1e-6)


@pytest.mark.parametrize("stated", [0, 1000, 10**6, 2**32 - 1])
def test_a_wav_that_misstates_its_size_is_read_to_the_end(tmp_path, stated):
    content = bytearray(encoded(speech(1), "WAV"))
    content[4:8] = min(stated + 36, 2**32 - 1).to_bytes(4, "little")
    content[40:44] = stated.to_bytes(4, "little")
    np.testing.assert_array_equal(decoded(save(tmp_path / "a.wav", bytes(content))), speech(1))


@pytest.mark.parametrize("tag", [b"LIST" + (2000).to_bytes(4, "little"), b"ID3\3\0\0\0\0"])
def test_tags_after_a_wavs_samples_are_not_audio(tmp_path, tag):
    file = save(tmp_path / "a.wav", encoded(speech(1), "WAV") + tag + b"x" * 2000)
    np.testing.assert_array_equal(decoded(file), speech(1))


def test_a_flac_with_no_stated_length_is_read(prepare, tmp_path):
    content = bytearray(encoded(speech(1), "FLAC"))
    content[22:26] = bytes(4)
    assert len(prepare(save(tmp_path / "a.flac", bytes(content))).features()) == 98


def test_content_decides_the_format(tmp_path):
    for name in ("a.raw", "a.mp3", "a"):
        file = save(tmp_path / name, encoded(speech(1), "FLAC"))
        np.testing.assert_array_equal(decoded(file), speech(1))


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3"])
def test_damage_anywhere_is_skipped_or_read_and_never_raises(prepare, tmp_path, kind):
    random, content = np.random.default_rng(0), encoded(speech(0.5), kind)
    save(tmp_path / "good.wav")
    for index in range(40):
        damaged = bytearray(content[: random.integers(1, len(content))] if index % 2 else content)
        for at in random.integers(0, min(len(damaged), 64 if index % 4 < 2 else 10**6), 2):
            damaged[at] = random.integers(256)
        save(tmp_path / f"{index}.{kind}", bytes(damaged))
    blocks = prepare(tmp_path, max_skipped_fraction=1)
    assert len(blocks.names()) + sum(blocks.dataset.skipped.values()) == 41
    assert np.isfinite(blocks.features()).all()


def test_a_recording_that_spills_to_disk_gives_the_same_rows(prepare, tmp_path, monkeypatch):
    file = save(tmp_path / "a.flac", speech(8))
    in_memory = prepare(file)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 100_000)
    assert prepare(file, storage=tmp_path / "other").content() == in_memory.content()


def test_full_scratch_space_is_an_error_and_not_a_skip(prepare, tmp_path, monkeypatch):
    def full(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(spool, "MEMORY_BYTES", 0)
    monkeypatch.setattr(spool.tempfile, "TemporaryFile", full)
    with pytest.raises(StorageError, match=r"cluster\.scratch_dir"):
        prepare(save(tmp_path / "a.wav"))


def test_memory_does_not_grow_with_a_recordings_length(tmp_path, monkeypatch):
    def peak(minutes):
        file = save(tmp_path / "a.wav", np.tile(speech(3), 10 * minutes), rate=8000)
        source = AudioSource(AudioData(path=str(file)))
        (piece,), metadata = source.pieces(), source.metadata({})
        tracemalloc.start()
        read = source.read(piece, metadata)
        frames = sum(item.columns["length"].sum() for item in read if isinstance(item, Rows))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert frames == minutes * 6000 - 2
        return most

    monkeypatch.setattr(spool, "MEMORY_BYTES", 1 << 20)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert peak(20) < 1.1 * peak(5)


@pytest.mark.parametrize(
    ("at", "claim", "reason"),
    [
        (24, 159, "recordings at under 1/100 of data.sample_rate"),
        (24, 10_000_001, "recordings at over 10,000,000 Hz"),
        (22, 1025 + (16000 << 16), "unreadable recordings"),  # Channels, then the rate.
    ],
)
def test_an_absurd_rate_or_channel_count_is_skipped(prepare, tmp_path, at, claim, reason):
    content = bytearray(save(tmp_path / "good.wav").read_bytes())
    content[at : at + 4] = claim.to_bytes(4, "little")
    save(tmp_path / "bad.wav", bytes(content))
    assert prepare(tmp_path, max_skipped_fraction=1).dataset.skipped_names == {reason: ["bad.wav"]}
