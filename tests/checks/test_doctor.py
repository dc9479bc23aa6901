"""The command and the hooks, with no Ray."""

import json
import subprocess
import sys

import pytest

import orchestra
from orchestra.cli import main
from tests.checks.workloads import Unusable
from tests.support import ROOT, journal
from tests.workloads import Toy

HERE = {"cluster.address": "none"}


def test_json_has_the_documented_shape(capsys):
    assert main(["doctor", "demo", "cluster.address=none", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    (node,) = result["nodes"]
    assert (result["ok"], node["ok"], node["node"]) == (True, True, "local")
    assert {tuple(check) for check in node["checks"]} == {("name", "status", "detail", "remedy")}
    details = {check["name"]: check["detail"] for check in node["checks"]}
    assert {"storage", "input", "disk", "open files", "speed"} < set(details)
    assert ("fft" in details["operators"], "pyfaidx" in details["versions"]) == (True, True)


def test_with_no_recipe_every_operator_is_tried(capsys):
    assert main(["doctor", "cluster.address=none"]) == 0
    table = capsys.readouterr().out
    assert "matmul, fft, conv, gru, lstm, attention, scan" in table
    assert "1 of 1 node passed" in table


def test_no_gpu_and_unwritable_storage_are_findings(capsys, tmp_path):
    (tmp_path / "file").touch()
    settings = ["cluster.address=none", "cluster.device=cuda", f"run.storage={tmp_path}/file/runs"]
    assert main(["doctor", *settings, "--json"]) == 3
    (node,) = json.loads(capsys.readouterr().out)["nodes"]
    assert [c["name"] for c in node["checks"] if c["status"] == "fail"] == ["storage", "gpu"]


@pytest.mark.parametrize("verb", [orchestra.pretrain, orchestra.prepare])
def test_a_missing_package_stops_the_job_before_its_source_is_made(verb, tmp_path):
    with pytest.raises(orchestra.NodeCheckError, match="Install a_package_that_nobody_has"):
        verb(Unusable, {**HERE, "run.storage": str(tmp_path)})


def test_a_workloads_own_check_can_refuse_a_run(tmp_path):
    class Strict(Toy):
        def checks(self):
            return [
                orchestra.Check("optional", lambda device: 1 / 0, required=False),
                orchestra.Check("licence", lambda device: device.type == "cuda", "Buy one."),
            ]

    with pytest.raises(orchestra.NodeCheckError, match=r"licence: .*False\. Buy one\."):
        orchestra.pretrain(Strict, {**HERE, "run.storage": str(tmp_path), "run.name": "r"})
    (event,) = journal(tmp_path / "r", event="node_checked")
    assert [check["status"] for check in event["checks"][-3:-1]] == ["warn", "fail"]


@pytest.mark.parametrize(
    ("hook", "value", "message"),
    [("operators", ["ftt"], "names 'ftt'"), ("checks", [print], "list of orchestra.Check")],
)
def test_a_misused_hook_is_explained(hook, value, message):
    with pytest.raises(orchestra.ConfigError, match=message):
        orchestra.doctor(type("Odd", (Toy,), {hook: lambda self: value}), HERE)


def test_with_no_cluster_preparing_imports_neither_torch_nor_ray(tmp_path):
    script = (
        "import sys, orchestra; "
        f"orchestra.prepare('demo', {{**{HERE}, 'run.storage': {str(tmp_path)!r}}}); "
        "assert not {'torch', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
