import kaldi_native_fbank as knf
import numpy as np
import pytest
import soundfile
import soxr

from orchestra import ConfigError
from orchestra.workloads.audio import AudioData, AudioSource
from orchestra.workloads.audio.features import Filterbank
from tests.audio.sounds import PROMPTS, save, speech
from tests.support import shared_file


def kaldi(samples, sample_rate=16000, window_ms=25, hop_ms=10, bins=80, min_hz=20, max_hz=0):
    options = knf.FbankOptions()
    frame, mel = options.frame_opts, options.mel_opts
    frame.dither, frame.window_type, frame.samp_freq = 0, "hamming", sample_rate
    frame.frame_length_ms, frame.frame_shift_ms = window_ms, hop_ms
    mel.num_bins, mel.low_freq, mel.high_freq = bins, min_hz, max_hz
    bank = knf.OnlineFbank(options)
    bank.accept_waveform(sample_rate, samples.tolist())
    bank.input_finished()
    return np.stack([bank.get_frame(frame) for frame in range(bank.num_frames_ready)])


def assert_matches_kaldi(ours, theirs):
    """Bins far below their frame's peak are mostly rounding error, in both."""
    assert ours.shape == theirs.shape
    error = np.abs(ours - theirs)
    assert error[theirs > theirs.max(axis=1, keepdims=True) - 15].max() < 1e-3
    assert error.max() < 1e-2


@pytest.mark.parametrize("folder", ["librispeech", "shipped"])
def test_stored_features_match_kaldi_on_real_speech(prepare, folder):
    root = PROMPTS if folder == "shipped" else shared_file(f"data/audio/{folder}")
    rows = list(prepare(root, normalize="none").rows())
    names = sorted({row["file"] for row in rows})
    assert len(names) >= 80
    for name in names:
        samples, rate = soundfile.read(root / name, dtype="float32")
        ours = np.concatenate([r["features"][: r["length"]] for r in rows if r["file"] == name])
        samples = samples if rate == 16000 else soxr.resample(samples, rate, 16000)
        assert_matches_kaldi(ours, kaldi(samples))


@pytest.mark.parametrize(
    "settings",
    [
        {"sample_rate": 8000, "bins": 23},
        {"sample_rate": 22050, "bins": 64, "min_hz": 300, "max_hz": 9000},
        {"window_ms": 32, "hop_ms": 32},
        {"sample_rate": 250000, "window_ms": 2, "hop_ms": 0.5, "bins": 40, "min_hz": 15000},
    ],
)
def test_other_settings_match_kaldi(prepare, tmp_path, settings):
    file = save(tmp_path / "a.wav", speech(), settings.get("sample_rate", 16000))
    ours = prepare(file, normalize="none", **settings).features()
    assert_matches_kaldi(ours, kaldi(speech(), **settings))


def test_known_answer(prepare, tmp_path):
    n = np.arange(1600)
    file = save(tmp_path / "a.wav", n**2 % 1009 / 1009 - 0.25, subtype="FLOAT")
    raw, bins = prepare(file, normalize="none").features(), [0, 1, 10, 40, 79]
    assert raw.shape == (8, 80)
    assert raw.mean() == pytest.approx(1.8620, abs=1e-4)
    assert raw[0, bins] == pytest.approx([-6.5738, -5.3651, -3.4858, 2.4939, 5.9060], abs=2e-4)
    assert raw[7, bins] == pytest.approx([-6.4981, -7.7879, -5.5763, 3.0318, 5.7460], abs=2e-4)
    normalised = prepare(file).features()[0, bins]
    assert normalised == pytest.approx([-1.0289, -0.1040, -0.4063, -0.2967, 0.9654], abs=2e-4)


@pytest.mark.parametrize("seed", range(10))
def test_frames_do_not_depend_on_how_the_samples_arrive(seed):
    random = np.random.default_rng(seed)
    samples = speech(4)[: random.integers(400, 64000)]
    cuts = np.sort(random.integers(0, len(samples), random.integers(1, 200)))
    bank = Filterbank(AudioSource(AudioData()).metadata({}))
    whole = np.concatenate(list(bank.stream([samples])))
    assert len(whole) == 1 + (len(samples) - 400) // 160
    assert np.concatenate(list(bank.stream(np.split(samples, cuts)))) == pytest.approx(
        whole, abs=1e-3
    )


@pytest.mark.parametrize(("level", "count"), [(0, 16000), (0.25, 16000), (0, 400)])
def test_digital_silence_gives_zeros(prepare, tmp_path, level, count):
    features = prepare(save(tmp_path / "a.wav", np.full(count, level, np.float32))).features()
    assert np.abs(features).max() < 1e-3


def test_statistics_cover_the_whole_recording_and_no_padding(prepare, tmp_path):
    file = save(tmp_path / "a.wav", speech())
    raw = prepare(file, normalize="none").features().astype(np.float64)
    expected = (raw - raw.mean(axis=0)) / raw.std(axis=0, ddof=1)
    for length in (7, 100, 298, 1500):
        blocks = prepare(file, length=length)
        np.testing.assert_allclose(blocks.features(), expected, atol=1e-5)
        assert not any(row["features"][row["length"] :].any() for row in blocks.rows())


def test_dataset_statistics_come_from_training_recordings_alone(prepare, tmp_path):
    save(tmp_path / "train/a.wav", speech())
    save(tmp_path / "train/b.wav", speech(1, skip=3) / 8)
    paths = {"path": tmp_path / "train", "valid_path": save(tmp_path / "c.wav", speech(2) / 64)}
    raw, blocks = prepare(**paths, normalize="none"), prepare(**paths, normalize="dataset")
    train = np.concatenate([raw.features("a.wav"), raw.features("b.wav")]).astype(np.float64)
    expected = (raw.features("c.wav") - train.mean(axis=0)) / train.std(axis=0, ddof=1)
    np.testing.assert_allclose(blocks.features("c.wav"), expected, atol=1e-5)


def test_another_runs_metadata_decides_the_features(prepare, tmp_path):
    file = save(tmp_path / "a.wav", speech())
    first = prepare(file, sample_rate=8000, bins=40, hop_ms=20, normalize="dataset", length=200)
    source = AudioSource(AudioData(path=str(file), length=200))
    rows = next(iter(source.read(source.pieces()[0], first.dataset.metadata)))
    np.testing.assert_array_equal(rows.columns["features"][0], next(first.rows())["features"])


def test_bins_too_narrow_for_the_window_are_reported(prepare, tmp_path, caplog):
    prepare(save(tmp_path / "a.wav"), bins=128)
    assert "1 of the 128 mel bins are too narrow" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_hz": 9000}, "above half of data.sample_rate"),
        ({"min_hz": 8000}, "not below the top"),
        ({"hop_ms": 30}, "leave out the audio between frames"),
        ({"hop_ms": 0.01}, "Raise data.window_ms and data.hop_ms"),
        ({"window_ms": 20_000}, "320,000 samples, and the limit is 262,144"),
        ({"speaker_pattern": "abc"}, "no group"),
        ({"speaker_pattern": "(abc"}, "unterminated"),
        ({"length": 5}, "nothing to predict"),
    ],
)
def test_settings_that_cannot_work_are_refused(prepare, settings, message):
    with pytest.raises(ConfigError, match=message):
        prepare(PROMPTS, **settings)
