"""Input, blocks, checkpoints and journals in a bucket."""

import gzip
import json
import logging
from pathlib import Path

import numpy as np
import pytest
import soundfile

import orchestra
from orchestra.blocks.manifest import Manifest
from orchestra.runs.claim import claim
from orchestra.runs.journal import Journal, read_metrics
from orchestra.runs.summary import current_status
from orchestra.storage import Location, buckets
from orchestra.training.checkpoint import Checkpoint
from tests.s3 import KEYS
from tests.support import ROOT, final_weights, wait_until
from tests.workloads import Toy, ToySource

WEIGHTS = "model.safetensors"


@pytest.fixture
def settings(bucket, tmp_path):
    return {
        "run.storage": str(bucket),
        "run.name": "run",
        "cluster.address": "none",
        "cluster.scratch_dir": str(tmp_path / "scratch"),
    }


def test_a_run_resumes_past_a_damaged_and_an_unfinished_checkpoint(
    bucket, settings, tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    settings |= {
        "checkpoint.every": 5,
        "checkpoint.keep": 2,
        "optim.decay_steps": 30,
        "log.every": 1,
    }
    orchestra.pretrain(Toy(), {**settings, "train.steps": 20})
    run = bucket / "run"
    (run / "checkpoints/step-20" / WEIGHTS).write_bytes(b"damaged")
    (run / "checkpoints/step-22" / WEIGHTS).write_bytes(b"its writer died")
    (run / "checkpoints/mine" / WEIGHTS).write_bytes(b"a user's own")
    assert [checkpoint.step for checkpoint in Checkpoint.all_of(run)] == [15, 20]

    resumed = orchestra.pretrain(Toy(), {**settings, "train.steps": 30})
    calm = orchestra.pretrain(Toy(), {**settings, "train.steps": 30, "run.storage": str(tmp_path)})
    assert Checkpoint.at(run, 30).read(WEIGHTS) == final_weights(calm.path)
    assert [fault["kind"] for fault in resumed.summary["faults"]] == ["damaged_checkpoint"]
    assert not (run / "checkpoints/step-22").exists()
    assert (run / "checkpoints/mine").exists()
    records = read_metrics(run)
    assert [r["step"] for r in records if r["split"] == "train"] == list(range(1, 31))
    assert current_status(run)["status"] == "finished"
    assert str(orchestra.load(resumed.path)) == str(orchestra.load(calm.path))
    written = b"".join(Location(one.uri).read_bytes() for one in bucket.objects())
    assert not any(key.encode() in written + caplog.text.encode() for key in KEYS.values())


def test_a_cache_that_is_too_small_changes_nothing_and_draws_a_warning(settings, tmp_path, caplog):
    settings |= {"train.steps": 3}
    roomy = orchestra.pretrain(Toy(), {**settings, "run.storage": str(tmp_path)})
    tight = orchestra.pretrain(Toy(), {**settings, "cluster.cache_gb": 1e-6})
    assert Checkpoint.at(Location(tight.path), 3).read(WEIGHTS) == final_weights(roomy.path)
    assert caplog.text.count("fetched again and again") == 1


class Unnamed(ToySource):
    def identity(self):
        return None


class ToyUnnamed(Toy):
    def source(self):
        return Unnamed(600, 3)


@pytest.mark.parametrize("workload", [Toy, ToyUnnamed])
def test_a_damaged_block_is_made_again(settings, workload):
    settings["data.valid_fraction"] = 0  # Or the search for copies would cache the sound block.
    manifest = Manifest.read(Location(orchestra.prepare(workload(), settings).path))
    block = manifest.directory / manifest.blocks["train"][1].file
    good = block.read_bytes()
    block.write_bytes(good[:-1] + b"x")
    run = orchestra.pretrain(workload(), {**settings, "train.steps": 5})
    assert [fault["kind"] for fault in run.summary["faults"]] == ["damaged_block"]
    assert block.read_bytes() == good


def genomes(directory):
    letters = np.random.default_rng(0).choice(list(b"ACGT"), (2, 40_000)).astype("uint8")
    (directory / "a.fa").write_bytes(b">one\n" + letters[0].tobytes() + b"\n")
    (directory / "b.fa.gz").write_bytes(gzip.compress(b">two\n" + letters[1].tobytes()))
    return "demo", "*.fa*"


def recordings(directory):
    (directory / "sound").mkdir()
    for name, noise in zip("abc", np.random.default_rng(0).normal(0, 0.1, (3, 9000)), strict=True):
        soundfile.write(directory / "sound" / f"{name}.flac", noise, 8000)
    (directory / "wav.scp").write_text("".join(f"{n} sound/../sound/{n}.flac\n" for n in "abc"))
    (directory / "utt2spk").write_text("a x\nb y\nc z\n")
    return "demo-audio", "wav.scp"


def cells(directory):
    (sample,) = (ROOT / "orchestra/samples/expression").glob("*.h5ad")
    (directory / "cells.h5ad").write_bytes(sample.read_bytes())
    return "demo-expression", ""


@pytest.mark.parametrize("write", [genomes, recordings, cells])
def test_input_in_a_bucket_gives_the_same_blocks(bucket, settings, tmp_path, write):
    (directory := tmp_path / "input").mkdir()
    recipe, path = write(directory)
    for file in filter(Path.is_file, directory.rglob("*")):
        (bucket / str(file.relative_to(tmp_path))).write_bytes(file.read_bytes())
    there, here = (
        orchestra.prepare(
            recipe, {**settings, "run.storage": root, "data.path": f"{root}/input/{path}"}
        )
        for root in (str(bucket), str(tmp_path))
    )
    assert there.fingerprint == here.fingerprint
    assert Manifest.read(Location(there.path)).blocks == Manifest.read(Location(here.path)).blocks
    assert [path.name for path in tmp_path.glob("scratch/*/*")] in ([], [".lock"])


def test_a_second_driver_is_refused(bucket, settings):
    with claim(bucket / "run"), pytest.raises(orchestra.ConfigError, match="Another driver"):
        orchestra.pretrain(Toy(), settings)


def test_the_journal_outlasts_an_outage_and_catches_up_unasked(bucket, monkeypatch, caplog):
    monkeypatch.setattr(buckets, "RETRY_DELAYS_S", ())
    monkeypatch.setattr("orchestra.runs.lines._RETRY_S", 0.1)
    journal = Journal(bucket)
    with monkeypatch.context() as outage:
        outage.setenv("AWS_SECRET_ACCESS_KEY", "expired")
        journal.event("first")
        wait_until(lambda: "Cannot write" in caplog.text)
        journal.event("second")
    wait_until((bucket / "events.jsonl").exists)
    lines = (bucket / "events.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["first", "second"]
