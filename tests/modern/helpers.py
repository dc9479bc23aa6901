"""Models beside their stock classes, and inputs for them."""

import numpy as np
import torch

from orchestra import Batch, Dataset
from orchestra.runs.settings import configure
from orchestra.workloads.audio.waveform import as_int16
from tests.audio import sounds

WAV2VEC2 = "hf://facebook/wav2vec2-base-960h"


def built(recipe, settings, seed=0):
    """With every weight moved, so that no gain is 1 and no bias 0."""
    workload = configure(recipe, {"data.path": "unread", **settings})
    workload.dataset = Dataset({}, rows={"train": 1})
    torch.manual_seed(seed)
    model = workload.model(workload.dataset)
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.05
    return workload, model


def gradients(model):
    names = {
        "parametrizations.weight.original0": "weight_g",
        "parametrizations.weight.original1": "weight_v",
    }
    found = {name: one.grad for name, one in model.named_parameters()}
    for theirs, ours in names.items():
        found = {name.replace(theirs, ours): grad for name, grad in found.items()}
    return found


def waveforms(*lengths, ids=None, training=True):
    """Speech, with noise where the padding is."""
    rows = np.random.default_rng(0).integers(-9999, 9999, (len(lengths), max(lengths)), np.int16)
    ids = range(len(lengths)) if ids is None else ids
    for row, number, length in zip(rows, ids, lengths, strict=True):
        row[:length] = as_int16(sounds.speech(skip=number)[:length])[0]
    columns = {"waveform": torch.tensor(rows), "length": torch.tensor(lengths)}
    columns["scale"] = torch.full((len(lengths),), 2.0**-15)
    return Batch(columns, torch.tensor(list(ids)), step=1, training=training)


def tones(folder, count=40):
    """Recordings that spell words of a and b in two pitches. Gives each one's words by its name."""
    random, texts = np.random.default_rng(0), {}
    for number in range(count):
        words = ["".join(random.choice(list("ab"), random.integers(1, 3))) for _ in range(3)]
        texts[f"u{number}"] = text = " ".join(words)
        pitches = [{"a": 400, "b": 1600, " ": 3600}[letter] for letter in text]
        parts = [
            np.append(np.sin(np.arange(960) * hz * np.pi / 8000), np.zeros(640)) for hz in pitches
        ]
        samples = np.concatenate(parts) / 2
        sounds.save(folder / f"u{number}.wav", samples + random.normal(0, 0.01, len(samples)))
    return texts
