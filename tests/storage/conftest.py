import secrets
import shutil

import pytest

from orchestra.storage import Location, cache
from tests.s3 import S3Server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s3")
    with S3Server(directory) as server:
        server.wait()
        yield server
    shutil.rmtree(directory)


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    """An empty prefix, and a cache of the test's own."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(cache, "_settings", (str(tmp_path / "scratch"), 1.0))
    (Location("s3://bucket") / "made").write_bytes(b"")
    return Location(f"s3://bucket/{secrets.token_hex(4)}")
