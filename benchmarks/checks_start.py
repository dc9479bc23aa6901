"""What the node checks add to a healthy start on CPU, and whether nodes are checked at once.

Run as `python -m benchmarks.checks_start [--nodes N] [--rounds R]`. A start lasts from the command
to the first step of `demo`, on new storage. Its peer is the same command with the checks cut out.
With one node the command starts its own Ray; several are local processes that share the cores.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import orchestra
from tests.checks.nodes import Nodes
from tests.ray_nodes import keep_ray_local
from tests.support import ROOT, journal, run_cli
from tests.workloads import Toy

WAIT_S = 5.0
CHECKED = "from orchestra.cli import main; raise SystemExit(main())"
UNCHECKED = f"from benchmarks.checks_start import cut_checks; cut_checks(); {CHECKED}"


def cut_checks():
    from unittest.mock import Mock

    from orchestra.driver.examination import Examination
    from orchestra.driver.visit import Visit

    def pass_all(self, packed):
        self.visits = [Visit(node, Mock()) for node in self.nodes]

    Examination.run = pass_all


def start_s(script, address):
    with tempfile.TemporaryDirectory() as storage:
        settings = f"cluster.address={address} run.storage={storage} run.name=start"
        command = [
            sys.executable,
            "-Xfaulthandler",
            "-c",
            script,
            "pretrain",
            "demo",
            *settings.split(),
        ]
        started = time.time()
        command += ["train.steps=1", "eval.max_rows=4"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
        assert result.returncode == 0, f"status {result.returncode}\n{result.stderr}"
        assert bool(journal(f"{storage}/start", event="node_checked")) == (script == CHECKED)
        return journal(f"{storage}/start", "metrics", split="train")[0]["time"] - started


class Waiting(Toy):
    def checks(self):
        def wait(device):
            began = time.time()
            time.sleep(WAIT_S)
            return f"{began} {time.time()}"

        return [orchestra.Check("wait", wait)]


def overlap(address):
    with tempfile.TemporaryDirectory() as storage:
        nodes = orchestra.doctor(Waiting, {"cluster.address": address, "run.storage": storage})
    checks = [check for node in nodes["nodes"] for check in node["checks"]]
    spans = [list(map(float, c["detail"].split())) for c in checks if c["name"] == "wait"]
    took = max(end for _, end in spans) - min(began for began, _ in spans)
    print(f"a check of {WAIT_S:.0f} s on each of {len(spans)} nodes: {took:.1f} s in all")


def refusal():
    with tempfile.TemporaryDirectory() as storage:
        started = time.time()
        result = run_cli("pretrain", settings={"cluster.device": "cuda", "run.storage": storage})
    assert (result.returncode, "no node has a GPU" in result.stderr) == (3, True), result.stderr
    print(
        f"cluster.device=cuda with no GPU: status 3 in {time.time() - started:.1f} s (target: 15)"
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    keep_ray_local()
    with ExitStack() as stack:
        address = "local"
        if options.nodes > 1:
            cluster = stack.enter_context(Nodes())
            for _ in range(options.nodes):
                cluster.add()
            overlap(address := cluster.address)
        else:
            refusal()
        pairs = []
        for _ in range(options.rounds):
            pairs.append((start_s(CHECKED, address), start_s(UNCHECKED, address)))
            print(
                "to the first step: {:.1f} s checked, {:.1f} s not".format(*pairs[-1]), flush=True
            )
    added = statistics.median(checked - unchecked for checked, unchecked in pairs)
    print(f"the checks add {added:.1f} s on {options.nodes} node(s) (target: at most 5)")


if __name__ == "__main__":
    main()
