"""`ray job submit` against a head that has Orchestra's dependencies, but not Orchestra."""

import json
import os
import subprocess
import zipfile
from urllib.request import Request, urlopen

import pytest

from orchestra import ConfigError, InputError
from orchestra.runs.settings import configure
from tests.deploy.clusters import Head, python_without_orchestra
from tests.support import ROOT, journal, wait_until

pytestmark = pytest.mark.slow
UPLOAD = "/tmp/ray/session_1/runtime_resources/working_dir_files/_ray_pkg_0a"
SLOW_SAVE = """
import pathlib, sys, time

sys.path.insert(0, sys.argv[1])
from orchestra.cluster.connect import open_cluster
from orchestra.config.schema import ClusterSettings, RunSettings
from orchestra.runs.stopping import StopRequest
from orchestra.storage import Location

here = pathlib.Path(sys.argv[2])
with StopRequest(RunSettings()) as stop, stop.deferred():
    with open_cluster(ClusterSettings(), Location.of(here / "ray.log")):
        (here / "training").touch()
        while not stop.reason:
            time.sleep(0.05)
        time.sleep(4)
        (here / "saved").touch()
"""
PROJECT = {
    "layers.py": """
import torch
from widths import HIDDEN

def network():
    return torch.nn.Sequential(torch.nn.Linear(4, HIDDEN), torch.nn.Linear(HIDDEN, 4))
""",
    "mine.py": """
import numpy as np
import orchestra

class Mine(orchestra.Workload):
    packages = ("widths",)

    def source(self):
        return orchestra.ArraySource({"x": np.loadtxt(self.config.data.path, np.float32)})

    def model(self, dataset):
        import layers

        return layers.network()

    def step(self, model, batch):
        error = (model(batch["x"]) - batch["x"]).square()
        return {"loss": orchestra.Mean(error.sum(), error.numel())}
""",
    "recipe.yaml": "workload: mine:Mine\ndata: {path: rows.txt}\ntrain: {steps: 5}",
    "rows.txt": "".join(f"{row} 1 2 3\n" for row in range(200)),
}


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    python = python_without_orchestra(directory := tmp_path_factory.mktemp("environment"))
    found = subprocess.run(
        [python, "-Ic", "import orchestra.cli"], capture_output=True, cwd=directory
    )
    assert b"No module named 'orchestra" in found.stderr
    with Head(cpus=2, python=python, cwd=ROOT) as cluster:
        yield cluster


def entrypoint(storage, *words):
    return ["--", "python", "jobs/pretrain.py", f"run.storage={storage}", "run.name=job", *words]


def test_a_job_is_stopped_and_then_finished_from_an_uploaded_checkout(head, tmp_path):
    words = entrypoint(tmp_path, "train.steps=200", "eval.max_rows=32")
    summary = tmp_path / "job" / "summary.json"
    assert head.job("submit", "--no-wait", "--submission-id=bare", *words).returncode == 0
    wait_until(lambda: journal(tmp_path / "job", "metrics"))
    # As `ray job stop` does, which may take longer to start than the run has left.
    token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    urlopen(Request(f"{head.dashboard}/api/jobs/bare/stop", b"", token)).close()
    wait_until(lambda: "was stopped" in head.job("status", "bare").stdout)
    stopped = json.loads(summary.read_text())
    assert stopped["status"] == "stopped"
    assert 0 < stopped["step"] < 200

    done = head.job("submit", "--working-dir", ".", *words, cwd=ROOT)
    assert done.returncode == 0, done.stdout
    finished = json.loads(summary.read_text())
    assert (finished["status"], finished["workers"], finished["steps_lost"]) == ("finished", 2, 0)
    (upload,) = [path for path in head.uploads() if (path / "jobs").exists()]
    sent = [path for path in upload.rglob("*") if "__pycache__" not in path.parts]
    assert sum(path.stat().st_size for path in sent if path.is_file()) < 10e6


def test_a_stopped_job_has_more_than_three_seconds_to_save(head, tmp_path):
    (script := tmp_path / "slow_save.py").write_text(SLOW_SAVE)
    words = ["--no-wait", "--submission-id=slow", "--", "python", script, ROOT, tmp_path]
    assert head.job("submit", *words).returncode == 0
    wait_until((tmp_path / "training").exists)
    assert head.job("stop", "slow").returncode == 0
    assert (tmp_path / "saved").exists()


def test_a_failed_run_fails_the_job(head, tmp_path):
    done = head.job("submit", *entrypoint(tmp_path, "data.path=/no/such.fa"))
    assert done.returncode != 0
    assert "/no/such.fa does not exist" in done.stdout


def test_a_project_brings_its_modules_requirements_and_input(head, tmp_path):
    (project := tmp_path / "project").mkdir()
    for name, text in PROJECT.items():
        (project / name).write_text(text)
    _write_wheel(project / "widths-1.0-py3-none-any.whl")
    wheel = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/widths-1.0-py3-none-any.whl"
    environment = {
        "py_modules": [str(ROOT / "orchestra")],
        "pip": {"packages": [wheel], "pip_install_options": ["--no-index"]},
    }
    words = ["--working-dir=.", f"--runtime-env-json={json.dumps(environment)}", "--"]
    words += ["python", "-m", "orchestra", "pretrain", "recipe.yaml"]

    refused = head.job("submit", *words, "run.storage=runs", cwd=project)
    assert (refused.returncode, "Ray deletes after the job" in refused.stdout) == (1, True), refused
    done = head.job("submit", *words, f"run.storage={tmp_path / 'runs'}", cwd=project)
    assert done.returncode == 0, done.stdout
    (run,) = tmp_path.glob("runs/recipe-*")
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["status"], summary["workers"], summary["restarts"]) == ("finished", 2, 0)
    assert "widths 1.0" in json.dumps(journal(run, event="node_checked"))


def _write_wheel(path):
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("widths.py", "HIDDEN = 8")
        about = "widths-1.0.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: widths\nVersion: 1.0\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")


@pytest.mark.parametrize("storage", [UPLOAD, f"{UPLOAD}/runs"])
def test_storage_in_the_uploaded_directory_is_refused(storage):
    with pytest.raises(ConfigError, match=r"Set run\.storage to an absolute path"):
        configure("demo", {"run.storage": storage})


def test_input_that_was_not_uploaded_is_explained_unless_the_run_has_begun(tmp_path, monkeypatch):
    (upload := tmp_path / os.path.relpath(UPLOAD, "/")).mkdir(parents=True)
    (upload / "here.fa").touch()
    monkeypatch.chdir(upload)
    settings = {"run.storage": str(tmp_path), "run.name": "job"}
    configure("demo", settings | {"data.path": ["here.fa", "**/*.fa"]})
    with pytest.raises(InputError, match=r"^data/big\.fa is not in .*\.gitignore"):
        configure("demo", settings | {"data.path": ["here.fa", "data/big.fa"]})
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "orchestra.json").touch()
    configure("demo", settings | {"data.path": "data/big.fa"})
