import json
import logging
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestra
from benchmarks.stock import stock_twin
from orchestra import Batch
from orchestra.workloads.audio import Audio, AudioObjective
from orchestra.workloads.audio.wav2vec2 import objective
from orchestra.workloads.audio.waveform import as_int16, frames_in
from tests.audio import sounds
from tests.ddp import train_on_processes
from tests.modern.helpers import built, gradients, waveforms
from tests.results.small_runs import HERE, MODELS

SMALL = {"model.width": 32, "model.layers": 2, "model.heads": 2, "model.conv_width": 24}
SMALL |= {"model.codes": 12, "objective.negatives": 20}
FORMS = [{}, {"model.norm_first": True, "model.activation_checkpointing": True}]


def loss_of(workload, model, batch):
    total, count = workload.step(model, batch)["loss"].arrays.values()
    total.backward()
    return total.detach(), count


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("training", [True, False])
def test_the_loss_and_its_gradient_are_the_stock_classes(form, training, monkeypatch):
    workload, model = built("wav2vec2", SMALL | form)
    twin = stock_twin(workload, model).train(training)
    twin.set_gumbel_temperature(workload._temperature(1))
    total, count = loss_of(workload, model.train(training), waveforms(24_123, training=training))

    # The same draws again, in the stock class's terms.
    batch, frames, settings = waveforms(24_123), frames_in(24_123), workload.config.objective
    masked = objective.choose_masks(batch, torch.ones(1, frames, dtype=torch.bool), settings)
    negatives = torch.zeros(1, frames, 20, dtype=torch.long)
    negatives[masked] = masked[0].nonzero()[:, 0][objective.choose_negatives(batch, masked, 20)[0]]
    uniform = torch.full((frames, 2, 12), 0.5)
    uniform[masked[0]] = batch.uniform((int(count), 2, 12))[0]
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda it: -uniform.log().view_as(it))
    samples = objective.normalised(batch, True)
    theirs = twin(samples, mask_time_indices=masked, sampled_negative_indices=negatives).loss
    theirs.backward()

    assert count == masked.sum()
    assert float(total) == pytest.approx(float(theirs.detach()), rel=2e-5)
    ours, theirs = gradients(model), gradients(twin)
    largest = max(float(one.abs().max()) for one in theirs.values() if one is not None)
    torch.testing.assert_close(ours, theirs, atol=2e-5 * largest, rtol=0)
    with torch.no_grad():
        states = model.eval()(samples), twin.eval().wav2vec2(samples).last_hidden_state
    torch.testing.assert_close(*states, atol=2e-5, rtol=0)


def test_the_base_model_has_the_published_size():
    with torch.device("meta"):
        _, model = built("wav2vec2", {})
    assert sum(one.numel() for one in model.parameters()) == 95_044_608


@pytest.mark.parametrize("form", FORMS)
def test_the_gradient_is_the_same_on_any_split_of_a_batch(form):
    lengths, found = (16_000, 400, 9_999, 3_300, 12_160), []
    for parts in [range(5)], [[3, 0], [1], [4, 2]]:
        workload, model = built("wav2vec2", SMALL | form)
        batches = [waveforms(*(lengths[at] for at in part), ids=part) for part in parts]
        sums = sum(torch.stack(loss_of(workload, model, batch)) for batch in batches)
        found.append((sums, torch.cat([one.grad.flatten() for one in model.parameters()])))
    torch.testing.assert_close(found[0][0], found[1][0])
    assert (found[0][1] - found[1][1]).norm() < 2e-5 * found[0][1].norm()


def test_three_workers_have_the_losses_of_one(small_run, tmp_path):
    settings = MODELS["wav2vec2"][1] | {"data.path": small_run("wav2vec2").input}
    settings |= {"train.steps": 3, "train.batch_size": 5, "data.valid_fraction": 0.3}
    one, three = (train_on_processes("wav2vec2", settings, count, tmp_path) for count in (1, 3))
    losses = [
        [record["loss"] for record in trial.records] + [trial.valid()] for trial in (one, three)
    ]
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)


def test_masks_hide_about_half_and_negatives_are_other_masked_frames():
    counts = torch.tensor([700] * 60 + [9, 10, 11])
    batch, real = Batch({}, torch.arange(len(counts))), torch.arange(700) < counts[:, None]
    masked = objective.choose_masks(batch, real, AudioObjective())
    assert float(masked[:60].float().mean()) == pytest.approx(0.49, abs=0.015)
    assert masked[60:].sum(1).tolist() == [0, 10, 11]
    for row, size in zip(
        objective.choose_negatives(batch, masked, 100), masked.sum(1), strict=True
    ):
        assert (row[:size] < size).all()
        assert (row[:size] != torch.arange(size)[:, None]).all()


@given(st.lists(st.integers(-32768, 32767), min_size=1), st.floats(1e-6, 1e4))
def test_sixteen_bits_are_kept_exactly_and_any_level_to_fifteen(values, gain):
    pcm = np.array(values, np.float32) / 32768
    assert (as_int16(pcm)[0].tolist(), as_int16(pcm)[1]) == (values, 2.0**-15)
    stored, scale = as_int16(scaled := pcm * np.float32(gain))
    assert np.abs(stored * scale - scaled).max() <= np.abs(scaled).max() * 2.0**-14


def test_rows_hold_every_sample_but_a_tail_too_short_for_a_frame(tmp_path):
    lengths = {"a": 8_399, "b": 8_400, "c": 399}
    for number, (name, length) in enumerate(lengths.items()):
        sounds.save(tmp_path / f"in/{name}.wav", sounds.speech(skip=number)[:length])
    settings = {"data.path": tmp_path / "in", "data.length": 4000, "data.valid_fraction": 0}
    made = orchestra.prepare("wav2vec2", HERE | settings | {"run.storage": tmp_path})
    assert (made.dataset.dtypes["waveform"], made.dataset.skipped_names.popitem()[1]) == (
        "int16",
        ["c.wav"],
    )
    (file,) = Path(made.path).glob("train/*.arrow")
    rows = sorted(pa.ipc.open_file(file).read_all().to_pylist(), key=lambda row: row["start"])
    for number, (name, kept) in enumerate({"a.wav": 8000, "b.wav": 8400}.items()):
        own = [
            np.array(r["waveform"][: r["length"]]) * r["scale"] for r in rows if r["name"] == name
        ]
        assert np.array_equal(np.concatenate(own), sounds.speech(skip=number)[:kept])
    totals = made.dataset.totals
    assert totals["seconds_kept"] + totals["seconds_skipped"] == pytest.approx(
        totals["seconds_decoded"]
    )


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"data.length": 300}, "counts samples"),
        ({"data.length": 1500}, "has 4 frames"),
        ({"data.features": "mel"}, "reads data.features=waveform"),
        ({"model.heads": 5}, "multiple"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, complaint):
    with pytest.raises(orchestra.ConfigError, match=complaint):
        orchestra.pretrain("wav2vec2", HERE | {"data.path": "sample:audio/prompts"} | settings)


class Collapsing(Audio):
    def step(self, model, batch):
        if batch.step == 3:
            model.quantizer.weight_proj.bias.data[:: self.config.model.codes] = 1e3
        return super().step(model, batch)


def test_a_collapsed_codebook_is_told_and_is_never_best(small_run, tmp_path, caplog):
    given = Path(small_run("wav2vec2").path, "config.yaml")
    settings = {"workload": f"{__name__}:Collapsing", "run.storage": tmp_path, "checkpoint.keep": 1}
    with caplog.at_level(logging.WARNING):
        run = orchestra.pretrain(given, settings)
    valid = run.summary["valid"]
    assert (valid["codebook"]["perplexity"], valid["codebook"]["negatives_left_out"]) == (2, 1)
    assert valid["loss"] == pytest.approx(0.1 * 14 / 16)
    assert valid["baselines"]["chance"] == pytest.approx(math.log(6))
    assert "collapsed at step 4" in caplog.text
    assert "The codebook has collapsed" in Path(run.path, "report.html").read_text()
    export = orchestra.export(run, tmp_path / "best", checkpoint="best")
    assert export.step == 2
    assert "architectures" in json.loads((tmp_path / "best/config.json").read_text())
