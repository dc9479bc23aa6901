import io

import pyarrow.parquet
import pytest

import orchestra
from tests.results.small_runs import HERE, embedded, train
from tests.support import tree_bytes


def test_the_run_the_input_and_the_output_may_be_in_a_bucket(bucket, tmp_path):
    run = train("bert", tmp_path)
    for name, content in tree_bytes(tmp_path).items():
        (bucket / name).write_bytes(content)
    path, cells = run.path.replace(str(tmp_path), bucket.uri), (bucket / "cells.h5ad").uri
    settings = HERE | {"cluster.scratch_dir": tmp_path / "scratch"}
    orchestra.embed(path, cells, (bucket / "out.parquet").uri, settings)
    written = pyarrow.parquet.read_table(io.BytesIO((bucket / "out.parquet").read_bytes()))
    assert written.to_pylist() == embedded(run, run.input, tmp_path / "out.parquet")
    assert orchestra.evaluate(path, settings)["loss"] == pytest.approx(run.summary["valid"]["loss"])
    assert not [one for one in (bucket / "runs/blocks").children() if "temporary" in one.name]
    with pytest.raises(orchestra.InputError, match="would be overwritten"):
        orchestra.embed(path, cells, f"{bucket}/runs/..//cells.h5ad", settings)
