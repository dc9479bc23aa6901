"""`make accept-gpu`, as a machine with no GPU and no Ray rehearses it."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, program


@pytest.fixture(scope="module")
def without_ray(tmp_path_factory):
    """An environment with all that this one has, but Ray."""
    venv.create(home := tmp_path_factory.mktemp("environment"), symlinks=True)
    (packages,) = home.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] != "ray":
            (packages / entry.name).symlink_to(entry)
    return home


def test_a_run_that_needs_ray_says_so(without_ray):
    command = [without_ray / "bin/python", "-m", "orchestra", "pretrain", "demo", "run.name=no-ray"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.endswith("set cluster.address=none to run in this process.\n")


@pytest.mark.slow
def test_every_part_passes_on_the_cpu(without_ray, tmp_path):
    command = [program("make"), "accept-gpu", f"VENV={without_ray}", f"WHEELS={tmp_path}"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    table = done.stdout.partition("\nWhat ")[2].partition("\n\n")[0].splitlines()[1:]
    (not_run,) = (line for line in table if "  ok  " not in line)
    assert "Ray is not installed" in not_run
    assert len(table) > 30
