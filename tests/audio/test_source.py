import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from orchestra import InputError, held_out
from orchestra.workloads.audio import plan
from tests.audio.sounds import PROMPTS, distinct, encoded, save, speech
from tests.support import shared_file


@pytest.mark.parametrize("folder", ["asterisk_ru", "fsdd", "librispeech", "mixed"])
def test_real_folders_prepare_and_every_second_is_accounted_for(prepare, folder):
    root = shared_file(f"data/audio/{folder}")
    files = [file for file in root.rglob("*.*") if file.suffix not in (".csv", ".TXT")]
    decoded = sum(len(samples) / rate for samples, rate in map(soundfile.read, files))
    blocks = prepare(root)
    totals = blocks.dataset.totals
    assert blocks.names() == {str(file.relative_to(root)) for file in files}
    assert not blocks.dataset.skipped
    assert totals["seconds_decoded"] == pytest.approx(decoded, abs=1e-6)
    assert totals["seconds_kept"] + totals["seconds_skipped"] == pytest.approx(decoded, abs=1e-6)
    ends = {row["name"]: row["end"] for row in blocks.rows()}
    assert totals["seconds_kept"] == pytest.approx(sum(ends.values()), abs=1e-6)
    assert 0 < totals["seconds_skipped"] < 0.010 * len(files)
    assert not blocks.names("train") & blocks.names("valid")


def test_a_long_recording_becomes_rows_that_follow_each_other(prepare, tmp_path):
    rows = list(prepare(save(tmp_path / "a.wav", speech(3.03))).rows())
    assert [row["length"] for row in rows] == [100, 100, 100, 1]
    assert [row["start"] for row in rows] == [0, 1, 2, 3]
    assert [row["end"] for row in rows] == pytest.approx([1.015, 2.015, 3.015, 3.025])


def test_odd_names_are_read_and_stray_files_are_not(prepare, tmp_path):
    names = {"a b/LOUD.WAV", "пение/鳥.Flac", "[take 1]*.ogg", "50% -- done.MP3"}
    for name in names:
        save(tmp_path / name)
    save(tmp_path / os.fsdecode(b"caf\xe9.wav"))
    for stray in ("notes.txt", "labels.csv", "cover.jpg", "._LOUD.wav", ".cache/x.wav", "wav.scp"):
        save(tmp_path / stray, b"stray")
    blocks = prepare(tmp_path)
    assert blocks.names() == {*names, "caf\\udce9.wav"}
    assert not blocks.dataset.skipped
    assert prepare(tmp_path / "*/*.Flac").names() == {"пение/鳥.Flac"}


@pytest.fixture
def with_faults(tmp_path):
    for index in range(3):
        save(tmp_path / f"good{index}.wav")
    flac = encoded(np.tile(speech(4), 5), "FLAC")
    save(tmp_path / "cut.flac", flac[: len(flac) * 19 // 20])
    save(tmp_path / "nothing.wav", b"")
    save(tmp_path / "header.wav", np.empty(0))
    save(tmp_path / "text.mp3", b"Not found")
    save(tmp_path / "phone.m4a", b"\0\0\0\x20ftypM4A " + bytes(100))
    save(tmp_path / "click.wav", speech(1)[:399])
    save(tmp_path / "nan.wav", np.r_[speech(0.5), np.nan, speech(0.5)], subtype="FLOAT")
    return tmp_path


def test_unusable_recordings_are_skipped_counted_and_named(prepare, with_faults, caplog):
    blocks = prepare(with_faults, max_skipped_fraction=0.7)
    expected = {
        "unreadable recordings": ["cut.flac", "phone.m4a", "text.mp3"],
        "empty recordings": ["header.wav", "nothing.wav"],
        "recordings shorter than a frame": ["click.wav"],
        "recordings with NaN or infinite samples": ["nan.wav"],
    }
    assert blocks.dataset.skipped_names == expected
    assert blocks.dataset.skipped == {reason: len(names) for reason, names in expected.items()}
    assert "unreadable recordings (3): cut.flac, phone.m4a, text.mp3" in caplog.text
    assert blocks.names() == {"good0.wav", "good1.wav", "good2.wav"}
    totals = blocks.dataset.totals
    assert totals["seconds_kept"] == pytest.approx(3 * 0.195)
    assert totals["seconds_skipped"] > 16
    assert totals["seconds_skipped"] + 3 * 0.195 == pytest.approx(totals["seconds_decoded"])


@pytest.mark.parametrize(("share", "count"), [(0.25, 3), (0.59, 6)])
def test_too_many_unusable_recordings_fail(prepare, with_faults, share, count):
    """What the headers show fails at once; the rest after decoding."""
    message = rf"{count} of 10 .*text\.mp3.*raise data\.max_skipped_fraction"
    with pytest.raises(InputError, match=message):
        prepare(with_faults, max_skipped_fraction=share)


def test_short_and_silent_recordings_fail_no_corpus_unless_most_are_short(prepare, tmp_path):
    save(tmp_path / "a.wav", speech(0.5))
    save(tmp_path / "silent.wav", speech(0.5) * 0)
    save(tmp_path / "click.wav", speech(0.01))
    blocks = prepare(tmp_path)
    assert blocks.dataset.skipped_names == {"recordings shorter than a frame": ["click.wav"]}
    assert blocks.names() == {"a.wav", "silent.wav"}
    for number in range(2):
        save(tmp_path / f"click{number}.wav", speech(0.01))
    with pytest.raises(InputError, match="3 of 5 recordings cannot be used: recordings shorter"):
        prepare(tmp_path)


def test_a_dangling_link_is_missing_and_the_limit_holds_for_ready_blocks(prepare, tmp_path):
    save(tmp_path / "a.wav")
    (tmp_path / "b.wav").symlink_to(tmp_path / "gone")
    blocks = prepare(tmp_path, max_skipped_fraction=0.5)
    assert blocks.dataset.skipped_names == {"missing recordings": ["b.wav"]}
    with pytest.raises(InputError, match="1 of 2 recordings"):
        prepare(tmp_path)


def test_a_missing_channel_is_a_fault(prepare, tmp_path):
    with pytest.raises(InputError, match=r"without the chosen channel \(1\): a\.wav"):
        prepare(save(tmp_path / "a.wav"), channel=1)


def test_lost_bandwidth_and_mostly_padding_are_reported(prepare, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    file = save(tmp_path / "bat.wav", speech(6), rate=96000)
    prepare(file, length=1500)
    assert "discards all sound above 8,000 Hz in 1 file, recorded at up to 96,000 Hz" in caplog.text
    assert "Rows are 7% full" in caplog.text
    assert "With data.length=100 they would be 98% full" in caplog.text
    caplog.clear()
    prepare(file, length=100, sample_rate=96000)
    assert "Rows are 98% full" in caplog.text
    assert "discards" not in caplog.text
    assert "padding" not in caplog.text


@pytest.fixture
def voices(tmp_path):
    for speaker in range(12):
        for take in range(3):
            save(tmp_path / f"voices/s{speaker}/take{take}-by{speaker % 6}.wav", distinct())
    return tmp_path / "voices"


@pytest.mark.parametrize(
    ("settings", "origin"),
    [
        ({}, lambda name: name.removesuffix(".wav")),
        ({"split_by": "folder"}, lambda name: name.split("/")[0]),
        ({"split_by": "speaker", "speaker_pattern": r"by(\d)"}, lambda name: name[-5]),
    ],
)
def test_what_is_held_out_depends_on_its_origin_alone(prepare, voices, settings, origin):
    blocks = prepare(voices, valid_fraction=0.4, length=6, **settings)
    expected = {name for name in blocks.names() if held_out(origin(name), 0.4)}
    assert blocks.names("valid") == expected
    assert blocks.names("train") == blocks.names() - expected
    assert 0 < len(expected) < 36


def test_blocks_are_the_same_wherever_the_input_lies(prepare, voices, tmp_path):
    first = prepare(voices)
    second = prepare(shutil.move(voices, tmp_path / "moved"), storage=tmp_path / "other")
    assert (second.fingerprint, second.content()) == (first.fingerprint, first.content())


def test_speakers_who_share_a_recording_share_a_split(prepare, tmp_path):
    calls = {"ab": "ab", "cb": "cb", "cd": "cd", "ef": "ef", "g": "g"}
    turns = [(call, at, who) for call in calls for at, who in enumerate(call)]
    for call in calls:
        save(tmp_path / f"{call}.wav", distinct(2))
    (tmp_path / "wav.scp").write_text("".join(f"{call} {call}.wav\n" for call in calls))
    (tmp_path / "segments").write_text("".join(f"{w}-{c} {c} {t} {t + 1}\n" for c, t, w in turns))
    (tmp_path / "utt2spk").write_text("".join(f"{w}-{c} {w}\n" for c, _, w in turns))
    for fraction in (0.01, 0.3, 0.6, 0.99):
        blocks = prepare(tmp_path / "wav.scp", split_by="speaker", valid_fraction=fraction)
        train, valid = ({name[0] for name in blocks.names(split)} for split in ("train", "valid"))
        assert train
        assert valid
        assert not train & valid
        assert {*"abcd"} <= train or {*"abcd"} <= valid


def test_a_tables_speaker_column_splits_real_digits(prepare):
    labels = shared_file("data/audio/fsdd/labels.csv")
    blocks = prepare(labels, split_by="speaker", length=50)
    assert len({name.split("_")[1] for name in blocks.names("valid")}) == 1
    assert blocks.dataset.totals["recordings"] == 5 * len(blocks.names("valid")) == 750


def test_an_unknown_speaker_is_refused(prepare, voices):
    with pytest.raises(InputError, match=r"speaker of s0/take0-by0\.wav is not known"):
        prepare(voices, split_by="speaker")


def test_input_too_small_to_split_gets_a_fallback(prepare, tmp_path, caplog):
    save(tmp_path / "a.wav", speech(3))
    save(tmp_path / "broken.wav", b"")
    assert prepare(tmp_path, max_skipped_fraction=1).dataset.rows == {"train": 3, "valid": 0}
    assert "only one recording" in caplog.text
    save(tmp_path / "b.wav", distinct(3))
    for settings in ({"valid_fraction": 1e-6}, {"valid_fraction": 0.9999}, {"split_by": "folder"}):
        assert prepare(tmp_path, max_skipped_fraction=1, **settings).dataset.rows == {
            "train": 3,
            "valid": 3,
        }
    assert "only one folder" in caplog.text
    assert prepare(tmp_path, max_skipped_fraction=1, valid_fraction=0).dataset.rows["valid"] == 0


def test_a_held_out_folder_inside_the_input_is_not_trained_on(prepare, voices):
    blocks = prepare(voices, valid_path=voices / "s3")
    assert blocks.dataset.rows == {"train": 33, "valid": 3}
    assert not any(name.startswith("s3") for name in blocks.names("train"))
    with pytest.raises(InputError, match="none to train on"):
        prepare(voices / "s3", valid_path=voices)


def test_ray_data_writes_the_same_bytes(prepare, ray_address, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "PIECE_BYTES", 4 << 20)
    monkeypatch.setattr(plan, "_HEADERS_PER_TASK", 50)
    alone = prepare(PROMPTS, normalize="dataset")
    spread = prepare(PROMPTS, ray_address, tmp_path, normalize="dataset")
    assert len(alone.content()) > 4
    assert spread.content() == alone.content()


def test_the_package_imports_nothing_heavy():
    code = "import sys, orchestra.workloads.audio; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "scipy", "soundfile", "soxr", "pyarrow"} & set(loaded)


def test_files_of_one_name_are_told_apart_and_keep_their_side(prepare, tmp_path):
    def held_out(blocks):
        return {row["file"] for row in blocks.rows("valid")}

    for folder in "ab":
        for number in range(8):
            save(tmp_path / f"{folder}/{number}.wav", distinct())
    alone = held_out(prepare(tmp_path / "a", valid_fraction=0.5))
    both = held_out(prepare([tmp_path / "a", tmp_path / "b"], valid_fraction=0.5))
    assert alone
    assert both == {f"{folder}/{name}" for folder in "ab" for name in alone}


def test_channels_that_cancel_are_not_kept_as_silence(prepare, tmp_path, caplog):
    expected = prepare(save(tmp_path / "mono.wav", sound := speech(1))).features()
    found = prepare(save(tmp_path / "a.wav", np.stack([sound, -sound], 1))).features()
    np.testing.assert_array_equal(found, expected)
    assert "out of phase and cancel" in caplog.text


def test_a_tenth_of_the_recordings_is_too_much_to_lose(prepare, voices):
    for number in range(4):
        save(voices / f"broken{number}.wav", b"")
    with pytest.raises(InputError, match="4 of 40 recordings"):
        prepare(voices)


@pytest.mark.parametrize("split_by", ["recording", "folder"])
def test_a_copy_is_on_the_side_of_its_original(prepare, voices, split_by):
    held = prepare(voices, valid_fraction=0.4, split_by=split_by).names("valid")
    shutil.copytree(voices, voices / "copy")
    blocks = prepare(voices, valid_fraction=0.4, split_by=split_by)
    assert blocks.names("valid") == held | {f"copy/{name}" for name in held}


def test_a_copy_of_a_held_out_folder_is_not_trained_on(prepare, voices, tmp_path):
    blocks = prepare(voices, valid_path=shutil.copytree(voices / "s3", tmp_path / "dev"))
    assert blocks.dataset.rows == {"train": 33, "valid": 3}
    assert not any(name.startswith("s3/") for name in blocks.names("train"))
