import os
import secrets
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from orchestra.storage import Location, buckets, cache
from tests.ray_nodes import free_ports
from tests.s3 import S3Server
from tests.storage.proxy import Proxy, serving


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s3")
    with S3Server(directory) as server:
        server.wait()
        with mock.patch.dict(os.environ, server.environment):
            for number in range(8):  # One of a new server's first writes stalls for 15 s.
                Location(f"s3://bucket/warm-{number}").write_bytes(b"warm")
        yield server
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def gcs_emulator():
    (port,) = free_ports(1)
    code = (
        "import sys; from gcp_storage_emulator.server import create_server; "
        f"create_server('127.0.0.1', {port}, True, 'bucket').start(); print(flush=True); "
        "sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as server:
        assert server.stdout.readline()
        yield f"http://127.0.0.1:{port}"
        server.kill()


@pytest.fixture
def google_bucket(gcs_emulator, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_emulator)
    return Location(f"gs://bucket/{secrets.token_hex(4)}")


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    """An empty prefix, and a cache of the test's own."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(cache, "_settings", (str(tmp_path / "scratch"), 1.0))
    return Location(f"s3://bucket/{secrets.token_hex(4)}")


@pytest.fixture(params=["disk", "bucket", "google_bucket"])
def root(request, tmp_path):
    return (
        Location.of(tmp_path) if request.param == "disk" else request.getfixturevalue(request.param)
    )


@pytest.fixture(params=["s3", "gs"])
def proxy(request, monkeypatch):
    """A proxy before the server, with an empty prefix as its `root`. Retries hardly wait."""
    fixture, variable = {
        "s3": ("bucket", "AWS_ENDPOINT_URL"),
        "gs": ("google_bucket", "STORAGE_EMULATOR_HOST"),
    }[request.param]
    prefix = request.getfixturevalue(fixture)
    made = Proxy(os.environ[variable])
    made.root = prefix
    monkeypatch.setattr(buckets, "RETRY_DELAYS_S", [0.01] * 500)
    with serving(made.answer) as address:
        monkeypatch.setenv(variable, address)
        yield made
