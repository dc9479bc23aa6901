"""Files to stored log-mel features on one core, beside kaldi-native-fbank and Lhotse.

    python -m benchmarks.audio_features [--input FOLDER] [--hours 2] [--repeats 3]

The recordings of FOLDER are copied until they last that long. Each contender runs in a process of
its own, on one thread, and is charged CPU time, the kernel's included, but not for its imports.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
import soxr

import orchestra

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


CONTENDERS = {
    "Orchestra": with_orchestra,
    "soundfile and kaldi-native-fbank loop": with_kaldi_loop,
    "Lhotse": with_lhotse,
}
TARGETS = {"soundfile and kaldi-native-fbank loop": 2.0, "Lhotse": 1.0}


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def cpu_seconds_and_frames(name, warm_up, corpus):
    logging.disable(logging.WARNING)
    for folder in (warm_up, corpus):
        with tempfile.TemporaryDirectory(dir=corpus.parent) as out:
            started = time.process_time()
            frames = CONTENDERS[name](folder, Path(out))
            seconds = time.process_time() - started
    return seconds, frames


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
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--input", type=Path, help="default: the shipped speech, as 16 kHz FLAC")
    parser.add_argument("--hours", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TQDM_DISABLE="1")
    speeds = {name: [] for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as scratch:
        source = arguments.input or shipped_as_flac(Path(scratch, "shipped"))
        files = [Path(f.uri) for f in orchestra.find_files(source, (".wav", ".flac", ".ogg"))]
        warm_up, corpus = Path(scratch, "warm-up"), Path(scratch, "corpus")
        copy_until(files, 30, warm_up)
        seconds = copy_until(files, arguments.hours * 3600, corpus)
        count = len(list(corpus.iterdir()))
        for _, name in itertools.product(range(arguments.repeats), CONTENDERS):
            cpu, frames = in_new_process(cpu_seconds_and_frames, name, warm_up, corpus)
            if abs(frames - seconds * 100) > 3 * count:
                raise SystemExit(f"{name} stored {frames:,} frames for {seconds:,.0f} seconds")
            speeds[name].append(seconds / cpu)
    print(f"{seconds / 3600:.1f} hours in {count:,} files; seconds of audio per CPU second")
    ours = statistics.median(speeds["Orchestra"])
    for name, runs in speeds.items():
        median = statistics.median(runs)
        line = f"{name:38} {median:6,.0f} ({min(runs):,.0f} to {max(runs):,.0f})"
        if target := TARGETS.get(name):
            verdict = "met" if ours / median >= target else "missed"
            line += f"  Orchestra is {ours / median:.2f}×; target {target:g}× {verdict}"
        print(line)


if __name__ == "__main__":
    main()
