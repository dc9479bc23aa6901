"""Three real Ray nodes, of which one is broken in one way after another."""

import json
import os
import sys
from contextlib import contextmanager

import pytest

import orchestra
from orchestra.cluster.base import Placement
from orchestra.cluster.connect import open_cluster
from orchestra.nodes.pool import NodePool
from orchestra.runs.journal import Journal
from orchestra.runs.settings import configure
from orchestra.runs.stopping import StopRequest
from orchestra.storage import Location
from tests.checks.workloads import Fussy, NeedsLicence, NeedsPackage
from tests.ray_nodes import LocalCluster, Nodes
from tests.support import ROOT, journal, require, run_cli, wait_until
from tests.workloads import Toy

pytestmark = pytest.mark.slow
# One path, which leads to another directory on a node that was started elsewhere.
OWN_DIRECTORY = "/proc/self/cwd/runs"


class ThreeNodes(Nodes):
    def start(self, root):
        self.good, self.odd = root / "good", root / "odd"
        # Not in `good` itself: Ray puts the driver's directory on every node's path.
        (self.good / "lib").mkdir(parents=True)
        (self.odd / "lib").mkdir(parents=True)
        (self.good / "lib/wavelets.py").write_text("__version__ = '1.0'")
        (self.odd / "lib/wavelets.py").write_text("raise ImportError('libwave.so.3 is missing')")
        self.sound = {self.add(self.good), self.add(self.good)}
        self.broken = self.add(self.odd, ODD="1")

    @contextmanager
    def odd_file(self, name, text):
        (self.odd / "lib" / name).write_text(text)
        try:
            yield
        finally:
            (self.odd / "lib" / name).unlink()


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    require(sys.platform == "linux", "needs /proc")
    with ThreeNodes() as cluster:
        cluster.start(tmp_path_factory.mktemp("nodes"))
        yield cluster


@pytest.fixture
def settings(nodes, monkeypatch):
    monkeypatch.chdir(nodes.good)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("RAY_CHDIR_TO_TRIAL_DIR", "0")
    return {"cluster.address": nodes.address, "run.storage": str(nodes.good / "runs")}


def failures(checked):
    found = {n["node"]: [c for c in n["checks"] if c["status"] == "fail"] for n in checked}
    return {node: checks for node, checks in found.items() if checks}


@pytest.mark.parametrize(
    ("workload", "more", "name", "words"),
    [
        (NeedsPackage, {}, "packages", "libwave.so.3 is missing"),
        (NeedsLicence, {"cluster.stall_timeout_s": 50}, "licence", "it hung"),
        (Toy, {"run.storage": OWN_DIRECTORY}, "storage", "is not shared"),
    ],
    ids=["package", "hang", "storage"],
)
def test_doctor_names_the_node_and_a_run_finishes_without_it(
    nodes, settings, workload, more, name, words
):
    settings |= {**more, "train.steps": 3, "run.name": name}
    result = orchestra.doctor(workload, settings)
    ((node, (failure,)),) = failures(result["nodes"]).items()
    assert (result["ok"], len(result["nodes"]), node) == (False, 3, nodes.broken)
    assert (failure["name"], words in failure["detail"]) == (name, True)
    assert failure["remedy"]
    assert json.dumps(result).count("the sum is right over 2 devices") == 2

    run = orchestra.pretrain(workload, settings)
    assert (run.summary["status"], run.summary["restarts"]) == ("finished", 0)
    assert {event["node"] for event in journal(run.path, event="worker_started")} == nodes.sound
    assert [event["node"] for event in journal(run.path, event="node_excluded")] == [nodes.broken]
    assert not (nodes.odd / "runs").exists()
    assert not list(nodes.good.glob("runs/.check-*"))


def test_a_node_that_spoils_the_all_reduce_is_found(nodes, settings):
    # Only in the checks' own processes: Ray's may outlive this test.
    wrong_interface = (
        "import os, sys\n"
        "if 'orchestra.cluster.fork_server' in sys.orig_argv:\n"
        "    update = os.environ.update\n"
        "    os.environ.update = lambda given: update(given, GLOO_SOCKET_IFNAME='ib7')"
    )
    with nodes.odd_file("sitecustomize.py", wrong_interface):
        ((node, (failure,)),) = failures(orchestra.doctor(Toy, settings)["nodes"]).items()
    assert (node, failure["name"], "ib7" in failure["detail"]) == (nodes.broken, "all-reduce", True)


def test_with_no_usable_node_the_status_is_3_and_no_input_is_read(nodes, settings):
    settings["workload"] = "tests.checks.workloads:Unusable"
    with nodes.odd_file(
        "orchestra.py", "raise ModuleNotFoundError(\"No module named 'orchestra'\")"
    ):
        result = run_cli("pretrain", settings=settings, cwd=nodes.good)
    assert result.returncode == 3, result.stderr
    assert "Install a_package_that_nobody_has" in result.stderr
    assert f"({nodes.broken[:8]}): start:" in result.stderr
    assert "Install the driver's version of Orchestra" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_model_step_and_a_node_that_joins(nodes, settings, tmp_path):
    prepared = orchestra.prepare(Fussy, settings | {"cluster.address": "none"})
    workload = configure(Fussy, settings)
    with (
        open_cluster(workload.config.cluster, Location.of(tmp_path / "ray.log")) as cluster,
        NodePool(cluster, workload, Journal(Location.of(tmp_path)).event) as pool,
    ):
        pool.admit()
        assert not journal(tmp_path, event="node_excluded")
        workload.dataset = prepared.dataset
        pool.rehearse(Location(prepared.path))
        placement = pool.place(stop := StopRequest(workload.config.run))
        assert placement.nodes == cluster.task_nodes == nodes.sound
        assert "undefined symbol" in journal(tmp_path, event="node_excluded")[0]["reason"]

        late = nodes.add(nodes.good)
        assert not pool.can_grow(placement)
        wait_until(lambda: pool.can_grow(placement))
        assert pool.place(stop).nodes == {*nodes.sound, late}
    (event,) = journal(tmp_path, event="node_checked", node=late)
    assert {"all-reduce", "model step"} < {check["name"] for check in event["checks"]}


@pytest.fixture(scope="module")
def gpu_node():
    """Ray takes the GPUs on trust."""
    with LocalCluster(3, gpus=3, env={"CUDA_VISIBLE_DEVICES": "4,6,7"}) as cluster:
        yield {"cluster.address": cluster.address}


def test_each_job_sees_a_gpu_of_its_own_and_none_a_bad_one(gpu_node, tmp_path):
    bad = "4"  # Ray gives out the first that is free.
    settings = configure(Toy, gpu_node).config.cluster
    with open_cluster(settings, Location.of(tmp_path / "ray.log")) as cluster:
        node = cluster.nodes()[0].id
        placement = Placement(2, frozenset({node}), "cuda", 1, 1, frozenset({(node, bad)}))
        wait_until(lambda: cluster.reserve(placement, 1))
        jobs = cluster.processes(placement, os.getenv)
        seen = {job.ask(120, "CUDA_VISIBLE_DEVICES").value for job in jobs}
    assert seen == {"4", "6", "7"} - {bad}


def test_under_a_cpu_build_auto_warns_and_cuda_refuses_each_gpu(gpu_node):
    import torch

    if torch.version.cuda:
        pytest.skip("needs a CPU build of torch")
    (checked,) = orchestra.doctor(Toy, gpu_node)["nodes"]
    (warning,) = [check for check in checked["checks"] if check["name"] == "kernels"]
    assert (checked["ok"], "GPUs stay idle" in warning["detail"]) == (True, True)
    found = failures(orchestra.doctor(Toy, gpu_node | {"cluster.device": "cuda"})["nodes"])
    assert [check["detail"].partition(":")[0] for check in found[checked["node"]]] == [
        "GPU 4",
        "GPU 6",
        "GPU 7",
    ]
