import pytest

import orchestra


@pytest.fixture
def in_process(tmp_path):
    return {"cluster.address": "none", "run.storage": tmp_path / "runs"}


@pytest.fixture
def train(in_process):
    def run(workload, settings=None):
        return orchestra.pretrain(workload, {**in_process, "train.steps": 4, **(settings or {})})

    return run


@pytest.fixture
def prepare(in_process):
    return lambda workload, settings=None: orchestra.prepare(
        workload, {**in_process, **(settings or {})}
    )
