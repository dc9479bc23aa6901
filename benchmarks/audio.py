"""Files to stored log-mel features on one core, beside kaldi-native-fbank and Lhotse.

The corpus is copies of the shipped speech, as 16 kHz FLAC. Each contender runs on one thread and is
charged CPU time, the kernel's included, but not for its imports. It needs 3 GB of disk.
"""

import itertools
import logging
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import soxr

import orchestra
from benchmarks.harness import Row, above, alternate, at_least, at_most, in_fresh_process, peak_mb

SHIPPED = Path(orchestra.__file__).parent / "samples/audio/prompts"
RATE = 16000


def with_orchestra(corpus, out):
    settings = {"data.path": corpus, "run.storage": out, "cluster.address": "none"}
    return orchestra.prepare("apc", settings).dataset.totals["frames"]


def normalised(features):
    return (features - features.mean(axis=0)) / (features.std(axis=0, ddof=1) + 1e-10)


def with_kaldi_loop(corpus, out):
    import kaldi_native_fbank as knf

    options = knf.FbankOptions()
    options.frame_opts.dither = 0
    options.frame_opts.window_type = "hamming"
    options.mel_opts.num_bins = 80
    frames = 0
    for file in sorted(corpus.iterdir()):
        samples, rate = soundfile.read(file, dtype="float32")
        if samples.ndim > 1:
            samples = samples.mean(axis=1)
        if rate != RATE:
            samples = soxr.resample(samples, rate, RATE)
        bank = knf.OnlineFbank(options)
        bank.accept_waveform(RATE, samples.tolist())  # Faster than giving it the array.
        bank.input_finished()
        features = np.stack([bank.get_frame(i) for i in range(bank.num_frames_ready)])
        np.save(out / f"{file.stem}.npy", normalised(features))
        frames += len(features)
    return frames


def with_lhotse(corpus, out):
    """With plain numpy files for storage, in place of its default, which compresses."""
    import lhotse

    class NormalisedFbank(lhotse.Fbank):
        def extract(self, samples, sampling_rate):
            return normalised(super().extract(samples, sampling_rate))

    recordings = lhotse.RecordingSet.from_dir(corpus, "*.*")
    if any(recording.sampling_rate != RATE for recording in recordings):
        recordings = recordings.resample(RATE)
    cuts = lhotse.CutSet.from_manifests(recordings=recordings).compute_and_store_features(
        NormalisedFbank(lhotse.FbankConfig(window_type="hamming", high_freq=0)),
        out,
        storage_type=lhotse.NumpyFilesWriter,
        progress_bar=False,
    )
    cuts.to_file(out / "cuts.jsonl")
    return sum(cut.num_frames for cut in cuts)


PEERS = {
    "A soundfile and kaldi-native-fbank loop": (with_kaldi_loop, at_least(2)),
    "Lhotse": (with_lhotse, above(1)),
}


def speed_of(contender, corpus, seconds):
    with tempfile.TemporaryDirectory(dir=corpus.parent) as out:
        started = time.process_time()
        frames = contender(corpus, Path(out))
        cpu_s = time.process_time() - started
    if abs(frames - seconds * 100) > 3 * len(list(corpus.iterdir())):
        raise RuntimeError(f"{contender.__name__} stored {frames:,} frames for {seconds:,.0f} s")
    return seconds / cpu_s


def copy_until(files, seconds, corpus):
    """Fill `corpus`, and return how long it really lasts."""
    corpus.mkdir()
    lengths, total = [soundfile.info(file).duration for file in files], 0.0
    for index, (file, length) in enumerate(itertools.cycle(zip(files, lengths, strict=True))):
        shutil.copyfile(file, corpus / f"{index:06d}{file.suffix}")
        if (total := total + length) >= seconds:
            break
    return total


def shipped_as_flac(folder):
    """The shipped speech in LibriSpeech's form: 16 kHz FLAC."""
    folder.mkdir()
    for file in sorted(SHIPPED.iterdir()):
        samples, rate = soundfile.read(file)
        soundfile.write(folder / f"{file.stem}.flac", soxr.resample(samples, rate, RATE), RATE)
    return sorted(folder.iterdir())


def speed(scratch, quick):
    files = shipped_as_flac(scratch / "shipped")
    contenders = {"ours": with_orchestra, **{name: run for name, (run, _) in PEERS.items()}}
    # The first pass only warms up.
    for seconds, rounds in ((30, 1), (60, 1) if quick else (1800, 3)):
        corpus = scratch / f"corpus-{seconds}"
        seconds = copy_until(files, seconds, corpus)
        runs = {name: partial(speed_of, run, corpus, seconds) for name, run in contenders.items()}
        speeds = alternate(runs, rounds)
    what = "Audio files to stored features, one core"
    for name, (_, target) in PEERS.items():
        yield Row(what, "s a CPU second", speeds["ours"], name, speeds[name], target)


def peak_of_preparing(minutes):
    logging.disable(logging.WARNING)
    clips = [soundfile.read(file, dtype="int16") for file in sorted(SHIPPED.iterdir())[:20]]
    rate = clips[0][1]
    minute = np.concatenate([samples for samples, _ in clips])[: 60 * rate]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "recording.wav")
        with soundfile.SoundFile(file, "w", rate, 1) as sound:
            for _ in range(minutes):
                sound.write(minute)
        with_orchestra(file, Path(scratch, "out"))
    return peak_mb()


def rows(quick):
    with tempfile.TemporaryDirectory() as scratch:
        yield from speed(Path(scratch), quick)
    short, long = ([in_fresh_process(peak_of_preparing, n)] for n in (10, 20 if quick else 600))
    what = "Memory in preparing a recording of ten hours"
    yield Row(what, "MB", long, "One of ten minutes", short, at_most(1.1))
