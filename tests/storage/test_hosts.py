"""Hosts that share nothing but a network and a bucket, and everything that can go wrong there."""

import json
import os
import time
from contextlib import ExitStack

import numpy as np
import pytest

import orchestra
from tests.s3 import KEYS, S3Server
from tests.storage.hosts import Network, RayHosts, python_on
from tests.storage.traced import batches, notes
from tests.support import ROOT, wait_until

STEPS = 200
SETTINGS = {
    "workload": "tests.storage.traced:Traced",
    "run.name": "run",
    "data.length": 32,
    "model.width": 16,
    "model.layers": 1,
    "train.steps": STEPS,
    "train.batch_size": 6,
    "eval.every": 0,
    "eval.max_rows": 12,
    "log.every": 1,
    "checkpoint.every": 10,
}
UPLOAD = """
import sys, pathlib
from orchestra.storage import Location
Location("s3://bucket/genome.fa").write_bytes(pathlib.Path(sys.argv[1]).read_bytes())
print(0)
"""
DOWNLOAD = """
import json
from orchestra.storage import Location
texts = (Location(one.uri) for one in Location("s3://bucket/runs/run").objects())
print(json.dumps({t.name: t.read_bytes().decode(errors="replace") for t in texts}))
"""


@pytest.mark.slow
def test_a_run_survives_a_kill_a_cut_an_outage_and_a_new_cluster(tmp_path):
    genome, trace, calm, log = (tmp_path / name for name in ("g.fa", "trace", "calm", "job.log"))
    letters = np.random.default_rng(0).choice(list(b"ACGT"), 200_000).astype("uint8")
    genome.write_bytes(b">one\n" + letters.tobytes() + b"\n")
    trace.mkdir(), calm.mkdir(), (trace / "slow").touch()
    given = {
        **SETTINGS,
        "run.storage": "s3://bucket/runs",
        "data.path": "s3://bucket/genome.fa",
        "objective.trace": trace,
        "cluster.workers": 3,
        "cluster.min_workers": 1,
    }
    entrypoint = [str(ROOT / "jobs/pretrain.py"), "demo", *(f"{k}={v}" for k, v in given.items())]
    token = {"RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"]}

    def trains(host, rows, steps=4):
        """Wait until the host has made some new steps with that share of the batch."""
        before = len(list(notes(trace, host.name)))

        def made_steps():
            assert job.poll() is None, log.read_text()
            time.sleep(0.2)
            return sum(len(r) == rows for _, r in list(notes(trace, host.name))[before:]) >= steps

        wait_until(made_steps, 900)  # Ray takes minutes to give up a silent node.

    with Network() as network, ExitStack() as stack:
        store = network.add()
        s3 = stack.enter_context(S3Server(tmp_path / "s3", store.address, store.enter[:3]))
        cluster = RayHosts(network, 3, s3.environment, tmp_path)
        head, killed, cut = cluster.hosts
        python_on(network.switch, s3.environment, UPLOAD, genome)
        assert cluster.submit(["--version"], tmp_path / "refused", RAY_AUTH_TOKEN="wrong").wait()
        job = cluster.submit(entrypoint, log, **token)
        trains(killed, 2)
        killed.kill()
        trains(cut, 3)
        network.cut_off(cut)
        trains(head, 6)
        # Not killed: after a restart SeaweedFS may spin on every core.
        network.cut_off(store)
        time.sleep(20)
        network.reconnect(store)
        trains(head, 6, steps=12)  # Past a checkpoint.
        cluster.kill()
        job.kill()

        (trace / "slow").unlink()
        cluster = RayHosts(network, 2, s3.environment, tmp_path)
        assert cluster.submit(entrypoint, log, **token).wait(600) == 0, log.read_text()
        stored = python_on(network.switch, s3.environment, DOWNLOAD)

    summary = json.loads(stored["summary.json"])
    assert (summary["status"], summary["step"], summary["workers"]) == ("finished", STEPS, 2)
    kinds = [fault["kind"] for fault in summary["faults"]]
    assert (len(kinds), kinds[-1]) == (3, "driver_died"), summary["faults"]
    events = list(map(json.loads, stored["events.jsonl"].splitlines()))
    assert [e["steps_lost"] for e in events if e["event"] == "resumed"][:2] == [0, 0]
    records = map(json.loads, stored["metrics.jsonl"].splitlines())
    assert [r["step"] for r in records if r["split"] == "train"] == list(range(1, STEPS + 1))
    written = "".join([*stored.values(), log.read_text()])
    assert not any(secret in written for secret in (*KEYS.values(), *token.values()))

    alone = {"cluster.address": "none", "data.path": str(genome), "objective.trace": str(calm)}
    orchestra.pretrain("demo", {**SETTINGS, **alone, "run.storage": str(calm)})
    assert len(batches(calm)) == STEPS
    assert batches(trace) == batches(calm)
