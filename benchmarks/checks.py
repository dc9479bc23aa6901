"""How soon the node checks refuse, and whether nodes are checked at once."""

import os
import tempfile
import time

import orchestra
from benchmarks.harness import Row, at_most, below
from tests.ray_nodes import Nodes
from tests.support import run_cli
from tests.workloads import Toy

WAIT_S, NODES = 5.0, 3


class Waiting(Toy):
    def checks(self):
        def wait(device):
            began = time.time()
            time.sleep(WAIT_S)
            return f"{began} {time.time()}"

        return [orchestra.Check("wait", wait)]


def all_waits_s(nodes):
    with Nodes() as cluster, tempfile.TemporaryDirectory() as storage:
        for _ in range(nodes):
            cluster.add()
        settings = {"cluster.address": cluster.address, "run.storage": storage}
        found = orchestra.doctor(Waiting, settings)["nodes"]
    checks = [check for node in found for check in node["checks"] if check["name"] == "wait"]
    assert len(checks) == nodes
    spans = [list(map(float, check["detail"].split())) for check in checks]
    return max(end for _, end in spans) - min(began for began, _ in spans)


def refusal_s():
    with tempfile.TemporaryDirectory() as storage:
        started = time.time()
        result = run_cli("pretrain", settings={"cluster.device": "cuda", "run.storage": storage})
    assert (result.returncode, "no node has a GPU" in result.stderr) == (3, True), result.stderr
    return time.time() - started


def rows(quick):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    yield Row(
        "`cluster.device=cuda` with no GPU, to status 3", "s", [refusal_s()], target=below(15)
    )
    nodes = 2 if quick else NODES
    what = f"A check of {WAIT_S:g} s on each of {nodes} nodes, in all"
    yield Row(what, "s", [all_waits_s(nodes)], target=at_most(1.5 * WAIT_S))
