"""`ray job submit` against a head that was started in the checkout."""

import json
import os
import subprocess

import pytest

from tests.ray_nodes import RAY, LocalCluster
from tests.support import ROOT, journal, wait_until


@pytest.fixture(scope="module")
def ray_job():
    with LocalCluster(cpus=2, dashboard=True, cwd=ROOT, env={"PYTHONPATH": ""}) as cluster:
        path = f"{os.path.dirname(RAY)}{os.pathsep}{os.environ['PATH']}"

        def run(verb, *words):
            command = [RAY, "job", verb, f"--address={cluster.dashboard}", *words]
            environment = {**os.environ, "PATH": path}
            return subprocess.run(
                command, cwd=ROOT, env=environment, capture_output=True, text=True
            )

        yield run


def entrypoint(storage, *words):
    python = os.path.join(os.path.dirname(RAY), "python")
    return ["--", python, "jobs/pretrain.py", f"run.storage={storage}", "run.name=job", *words]


def test_a_job_is_stopped_and_then_finished_from_an_uploaded_checkout(ray_job, tmp_path):
    words = entrypoint(tmp_path, "train.steps=200", "eval.max_rows=32")
    summary = tmp_path / "job" / "summary.json"
    assert ray_job("submit", "--no-wait", "--submission-id=bare", *words).returncode == 0
    wait_until(lambda: journal(tmp_path / "job", "metrics"))
    assert ray_job("stop", "bare").returncode == 0
    stopped = json.loads(summary.read_text())
    assert stopped["status"] == "stopped"
    assert 0 < stopped["step"] < 200

    done = ray_job("submit", "--working-dir", ".", *words)
    assert done.returncode == 0, done.stdout
    finished = json.loads(summary.read_text())
    assert (finished["status"], finished["workers"], finished["steps_lost"]) == ("finished", 2, 0)


def test_a_failed_run_fails_the_job(ray_job, tmp_path):
    done = ray_job("submit", *entrypoint(tmp_path, "data.path=/no/such.fa"))
    assert done.returncode != 0
    assert "/no/such.fa does not exist" in done.stdout
