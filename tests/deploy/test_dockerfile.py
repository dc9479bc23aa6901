"""The image's first steps, with the real pip and an index that lags behind as PyTorch's does."""

import json
import os
import re
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
PINS = dict(re.findall(r"(?m)^([\w-]+)==(.*)", (ROOT / "constraints.txt").read_text().lower()))


def steps(stage):
    return re.findall(r"(?m)^RUN (pip .*)", DOCKERFILE.split(f" AS {stage}\n")[1].split("FROM")[0])


def add_wheel(index, name, version, more=""):
    (index / name).mkdir()
    with zipfile.ZipFile(
        index / name / (file := f"{name}-{version}-py3-none-any.whl"), "w"
    ) as wheel:
        about = f"{name}-{version}.dist-info"
        head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        wheel.writestr(f"{about}/METADATA", head + more)
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    (index / name / "index.html").write_text(f'<!DOCTYPE html><a href="{file}">{file}</a>')


@pytest.mark.parametrize("stage", ["cpu", "cuda"])
def test_the_pinned_torch_is_found_on_an_index_with_older_dependencies(stage, tmp_path):
    add_wheel(tmp_path, "torch", f"{PINS['torch']}+local", "Requires-Dist: filelock\n")
    add_wheel(tmp_path, "filelock", "3.0")
    step = re.sub(r"https://download.pytorch.org/whl/\$?\w+", tmp_path.as_uri(), steps(stage)[0])
    assert "https://" not in step
    command = (
        f"{sys.executable} -m {step} --isolated --quiet --dry-run --ignore-installed --report -"
    )
    environment = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull}
    command += " --disable-pip-version-check"
    done = subprocess.run(command, shell=True, cwd=ROOT, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    (torch,) = [one for one in json.loads(done.stdout)["install"] if one["requested"]]
    assert torch["metadata"]["version"] == f"{PINS['torch']}+local"


def test_what_torch_needs_of_the_pinned_packages_comes_from_pypi_first():
    (first,) = steps("base")
    assert first.startswith("pip install --constraint constraints.txt ")
    wanted = [Requirement(line) for line in metadata.requires("torch") if "extra ==" not in line]
    needed = {canonicalize_name(one.name) for one in wanted} & {*map(canonicalize_name, PINS)}
    assert {"filelock"} <= needed <= {*first.split()}
