import os
import secrets

import pytest
from hypothesis import settings

from tests.ray_nodes import LocalCluster

# Before Ray or torch is imported. Tests' clusters stay on loopback, and tell nobody of themselves.
os.environ.pop("RAY_ADDRESS", None)
os.environ.update(
    RAY_AUTH_TOKEN=secrets.token_hex(16),
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    OMP_NUM_THREADS="1",
)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _storage_outside_home(tmp_path_factory):
    os.environ["ORCHESTRA_STORAGE"] = str(tmp_path_factory.mktemp("storage"))


@pytest.fixture(scope="session")
def ray_address():
    """One cluster, of one node with room for four workers, that tests share."""
    with LocalCluster(cpus=4) as cluster:
        yield cluster.address
