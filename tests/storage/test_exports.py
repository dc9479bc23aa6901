"""Exports and variant scores, read from a bucket and written to one."""

import pytest
import torch

import orchestra
from orchestra.workloads.genome import score
from tests.support import ROOT


@pytest.mark.parametrize("version", [1, 2])
def test_export_and_score_in_a_bucket(bucket, tmp_path, version):
    frozen = ROOT / f"tests/formats/version-{version}/export"
    export, tokens = orchestra.export(frozen, str(bucket / "export")).path, torch.tensor([[7, 9]])
    assert torch.equal(orchestra.load(export)(tokens), orchestra.load(frozen)(tokens))
    with pytest.raises(orchestra.InputError, match="overwrites nothing"):
        orchestra.export(frozen, export)

    inputs = {"g.fa": b">1\nGATTACA\n", "v.vcf": b"1\t3\t.\tT\tG\n"}
    for name, content in inputs.items():
        (bucket / name).write_bytes(content)
        (tmp_path / name).write_bytes(content)
    remote = [str(bucket / name) for name in inputs]
    assert score(export, *remote, str(bucket / "out.tsv")).scored == 1
    score(frozen, *(tmp_path / name for name in inputs), tmp_path / "out.tsv")
    assert (bucket / "out.tsv").read_bytes() == (tmp_path / "out.tsv").read_bytes()
    with pytest.raises(orchestra.InputError, match="would be overwritten"):
        score(export, *remote, remote[1])
