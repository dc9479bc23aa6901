"""The trial overlay's entrypoint and recipe, on a head whose workers Ray's autoscaler starts."""

import json
import shlex
from pathlib import Path

import pytest

from tests.deploy.clusters import Head
from tests.deploy.manifests import environment, overlay, ray_container
from tests.support import journal, wait_until

pytestmark = pytest.mark.slow


def test_the_retry_resumes_a_run_whose_head_was_evicted(tmp_path):
    trial = overlay("cpu-trial")
    mounts = tuple(mount["mountPath"] for mount in ray_container(trial.head)["volumeMounts"])

    def here(word):
        return f"{tmp_path}{word}" if word.startswith(mounts) else word

    def new_cluster():
        (workers,) = trial.workers
        node = {"CPU": int(ray_container(workers)["resources"]["limits"]["cpu"])}
        return Head(
            cpus=trial.head["rayStartParams"]["num-cpus"],
            node_types={"workers": (node, workers["maxReplicas"])},
            env={name: here(value) for name, value in environment(trial.head).items()},
        )

    for path, text in trial.head_files().items():
        Path(here(path)).parent.mkdir(parents=True)
        Path(here(path)).write_text(text)
    entrypoint = ["--", *map(here, shlex.split(trial.job["entrypoint"]))]
    entrypoint.append("train.batch_size=48")  # So that the run outlasts the head's notice.
    run = Path(here(environment(trial.head)["ORCHESTRA_STORAGE"]), "trial")

    with new_cluster() as head:
        assert head.job("submit", "--no-wait", *entrypoint).returncode == 0
        wait_until(lambda: journal(run, "metrics") or journal(run, event="ended"))
        head.process.terminate()
        wait_until((run / "summary.json").exists)
    stopped = json.loads((run / "summary.json").read_text())
    assert (stopped["status"], stopped["steps_lost"]) == ("stopped", 0), stopped
    assert 0 < stopped["step"] < 200

    with new_cluster() as head:
        done = head.job("submit", *entrypoint)
    assert done.returncode == 0, done.stdout
    assert "Asked the cluster for a worker node. Waiting up to 600 s." in done.stdout
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["status"], summary["step"], summary["steps_lost"]) == ("finished", 200, 0)
    assert [fault["kind"] for fault in summary["faults"]] == ["preempted"]
    groups = journal(run, event="group_started")
    assert [(one["step"], one["workers"]) for one in groups] == [(0, 2), (stopped["step"], 2)]
    checked = {one["node"] for one in journal(run, event="node_checked")}
    assert {one["node"] for one in journal(run, event="worker_started")} == checked
