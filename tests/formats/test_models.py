"""A built-in model's weight names, settings, columns and metadata are stored formats too."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch

import orchestra
from tests.formats.frozen import HERE, thaw
from tests.support import journal

FIRST_MODELS = {
    "hyenadna": 2.644322,
    "caduceus-ps": 2.707556,
    "caduceus-ph": 2.740805,
    "apc": 0.789417,
    "vq-apc": 0.842934,
    "bert": 3.723246,
    "performer": 1.473701,
    "pepper": 1.135885,
}
LOSSES = FIRST_MODELS | {
    "llama": 2.526582,
    "encoder": 2.500277,
    "wav2vec2": 2.326070,
    "bert-v2": 3.777994,
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_frozen_run_means_what_it_meant_and_goes_on(name, tmp_path):
    stored = thaw(name, tmp_path)
    assert orchestra.evaluate(stored.run, HERE)["loss"] == pytest.approx(LOSSES[name], rel=1e-4)

    orchestra.embed(stored.export, stored.input, tmp_path / "now.parquet", HERE)
    then, now = map(pyarrow.parquet.read_table, (stored.embeddings, tmp_path / "now.parquet"))
    assert then.schema.metadata[b"orchestra.format_version"] == b"1"
    assert then.schema.metadata.items() <= now.schema.metadata.items()
    others = [column for column in then.column_names if column != "embedding"]
    assert now.select(others).to_pylist() == then.select(others).to_pylist()
    vectors = (table["embedding"].drop_null().to_pylist() for table in (now, then))
    np.testing.assert_allclose(*vectors, atol=1e-4)

    own, exported = (orchestra.load(path).state_dict() for path in (stored.run, stored.export))
    torch.testing.assert_close(exported, own, rtol=0, atol=0)

    longer = {"run.storage": stored.run.parent, "train.steps": 5}
    assert orchestra.pretrain(stored.run / "config.yaml", longer).summary["step"] == 5
    assert [event["step"] for event in journal(stored.run, event="resumed")] == [4]


def test_a_frozen_mixture_and_its_shorter_run_mean_what_they_meant(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version-2") / "mixture.zip", tmp_path)
    run = tmp_path / "runs/mixed"
    losses = {name: one["loss"] for name, one in orchestra.evaluate(run, HERE)["mix"].items()}
    assert losses == pytest.approx({"a": 2.232938, "b": 2.227202}, rel=1e-4)
    assert orchestra.evaluate(run / "length-5", HERE)["loss"] == pytest.approx(2.496443, rel=1e-4)
    longer = orchestra.pretrain(run / "config.yaml", {"run.storage": run.parent, "train.steps": 20})
    assert longer.summary["valid"]["loss"] == pytest.approx(1.772934, rel=1e-4)
