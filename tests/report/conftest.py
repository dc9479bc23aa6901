import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import orchestra
from tests.report import victim
from tests.report.browser import Browser
from tests.report.readers import SECRETS
from tests.support import ROOT, wait_until


@pytest.fixture(scope="session", autouse=True)
def _trackers_offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("tracker-home")
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        **{f"WANDB_{kind}_DIR": str(home) for kind in ("CACHE", "CONFIG", "DATA")},
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        for name, value in {**offline, **SECRETS}.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def browser():
    opened = Browser()
    yield opened
    opened.close()


@pytest.fixture(scope="session")
def resumed_run(tmp_path_factory, _trackers_offline):
    """With every tracker: killed six steps after a checkpoint, and then finished."""
    directory, trackers = tmp_path_factory.mktemp("faults"), ["tensorboard", "wandb", "mlflow"]
    victim.write_genome(directory / "genome.fa")
    killed = subprocess.run(
        [sys.executable, "-m", "tests.report.victim", directory, *trackers],
        cwd=ROOT,
        env={**os.environ, "KILL_DRIVER": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    wait_until(lambda: all(_has_ended(int(pid)) for pid in killed.stdout.split()))
    settings = {**victim.settings(directory), "log.trackers": trackers}
    run = orchestra.pretrain(victim.Victim, settings)
    assert run.summary["steps_lost"] == victim.KILLED - victim.SAVED
    return Path(run.path)


def _has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
