from pathlib import Path

import pytest

import orchestra
from tests.audio.sounds import Blocks


@pytest.fixture
def prepare(tmp_path_factory):
    """Prepare `path` in this process, with `data.*` settings as keywords."""
    storage = tmp_path_factory.mktemp("storage")

    def run(path, address="none", storage=storage, **data):
        settings = {f"data.{key}": value for key, value in {"length": 100, **data}.items()}
        where = {"data.path": path, "run.storage": storage, "cluster.address": address}
        prepared = orchestra.prepare("apc", {**settings, **where})
        return Blocks(Path(str(prepared.path)), prepared.fingerprint, prepared.dataset)

    return run
