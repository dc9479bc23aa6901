"""Sounds to test with, and prepared blocks read back with plain pyarrow."""

import io
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import soundfile

from tests.support import ROOT

PROMPTS = ROOT / "orchestra/samples/audio/prompts"
_SHIFTS = count(1)


@cache
def speech(seconds=3.0, skip=0):
    """Real speech as 16-bit values. It was recorded at 8 kHz, and serves at any rate."""
    files = sorted(PROMPTS.iterdir())[skip : skip + 8]
    samples = np.concatenate([soundfile.read(file, dtype="int16")[0] for file in files])
    return samples[2000 : 2000 + round(seconds * 16000)].astype(np.float32) / 32768


def distinct(seconds=0.2):
    """Speech that is no copy of any other."""
    return np.roll(speech(seconds), next(_SHIFTS))


def encoded(samples, kind, rate=16000, **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, format=kind, **options)
    return buffer.getvalue()


def save(path, samples=None, rate=16000, **options):
    """Write a recording in the format that its extension names; or bytes, as they are."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = speech(0.2) if samples is None else samples
    if not isinstance(samples, bytes):
        samples = encoded(samples, path.suffix[1:].upper(), rate, **options)
    path.write_bytes(samples)
    return path


@dataclass
class Blocks:
    path: Path
    fingerprint: str
    dataset: object

    def rows(self, split="*"):
        for file in sorted(self.path.glob(f"{split}/*.arrow")):
            batch = pa.ipc.open_file(file).get_batch(0)
            shape = (len(batch), *self.dataset.shapes["features"])
            features = batch["features"].flatten().to_numpy().reshape(shape)
            for row, frames in zip(
                batch.drop_columns("features").to_pylist(), features, strict=True
            ):
                yield {**row, "features": frames}

    def names(self, split="*"):
        return {row["name"] for row in self.rows(split)}

    def features(self, name=None):
        rows = [row for row in self.rows() if name in (None, row["name"])]
        return np.concatenate([row["features"][: row["length"]] for row in rows])

    def content(self):
        return {f.relative_to(self.path): f.read_bytes() for f in self.path.glob("*/*.arrow")}
