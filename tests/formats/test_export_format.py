"""An export of each format must open in every later release. Never regenerate it."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import orchestra
from tests.formats.frozen import HERE, thaw_tuned


@pytest.mark.parametrize("version", [1, 2])
def test_an_export_gives_the_logits_that_its_run_gave(version):
    frozen = Path(__file__).with_name(f"version-{version}") / "export"
    logits = orchestra.load(frozen)(torch.tensor([[9, 7, 10, 10, 7, 8, 7]]))[0, -1, 7:11]
    assert logits.tolist() == pytest.approx([0.42411, 0.488235, 0.450485, 0.376118], abs=1e-5)
    workload = orchestra.load_workload(frozen)
    assert workload.config.data.length == 14
    assert workload.dataset.metadata["vocabulary"][7:] == list("ACGTN")


@pytest.mark.parametrize("part", ["run", "export"])
def test_a_frozen_fine_tuning_predicts_as_it_did(part, tmp_path):
    tuned = thaw_tuned(tmp_path)
    orchestra.predict(tuned / part, tuned / "table.csv", tmp_path / "now.parquet", HERE)
    then, now = map(pd.read_parquet, (tuned / "predictions.parquet", tmp_path / "now.parquet"))
    pd.testing.assert_frame_equal(now[list(then)], then, atol=1e-5)
    if part == "run":
        assert "Tested on" in Path(orchestra.report(tuned / part)).read_text()
