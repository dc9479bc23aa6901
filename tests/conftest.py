import atexit
import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import settings

from tests.ray_nodes import LocalCluster, keep_ray_local

# Killed processes and compilers leave files behind. The name is short, as Ray's sockets go here.
_SCRATCH = os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(prefix="o-", dir="/tmp")
keep_ray_local()
# So that a suite that is told to end still takes its clusters down.
signal.signal(signal.SIGTERM, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
_sessions = []


def pytest_sessionfinish(session):
    _sessions.append(session)


@atexit.register
def _clear_scratch():
    """After the exit handlers of all that the tests import."""
    if _sessions and _sessions[-1].testsfailed:
        print(f"The tests' files are kept in {_SCRATCH}")
    else:
        shutil.rmtree(_SCRATCH, ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def _storage_outside_home(tmp_path_factory):
    os.environ["ORCHESTRA_STORAGE"] = str(tmp_path_factory.mktemp("storage"))


@pytest.fixture(scope="session")
def ray_address():
    """One cluster, of one node with room for four workers, that tests share."""
    with LocalCluster(cpus=4) as cluster:
        yield cluster.address
