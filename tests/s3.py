"""A real S3 server: SeaweedFS."""

import os
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support import program, wait_until

KEYS = {"AWS_ACCESS_KEY_ID": "test-key-8d1f03", "AWS_SECRET_ACCESS_KEY": "test-secret-52c7aa90"}


class S3Server:
    """`launch` is what its command is run through, to put it on another host."""

    def __init__(self, directory, host="127.0.0.1", launch=()):
        s3, master, volume, filer = self._ports = _free_ports(4)
        self.environment = {
            **KEYS,
            "AWS_ENDPOINT_URL": f"http://{host}:{s3}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._directory, self._address = directory, (host, s3)
        self._command = [
            *(*launch, program("weed"), "server", f"-dir={directory}", f"-ip={host}"),
            *(f"-ip.bind={host}", "-master.telemetry=false", "-s3", "-s3.port.iceberg=0"),
            *(f"-s3.port={s3}", f"-master.port={master}", f"-volume.port={volume}"),
            *(f"-filer.port={filer}", "-master.volumeSizeLimitMB=64", "-volume.max=100"),
            "-volume.minFreeSpace=0",
        ]

    def start(self):
        self._directory.mkdir(exist_ok=True)
        with (self._directory / "log").open("a") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._directory,
                env={**os.environ, **self.environment, "TMPDIR": str(self._directory)},
                stdout=log,
                stderr=log,
            )

    def wait(self):
        def answers():
            assert self._process.poll() is None, (self._directory / "log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(self._address) == 0

        wait_until(answers)

    def kill(self):
        self._process.kill()
        self._process.wait()
        for path in (path for port in self._ports for path in _sockets(port)):
            path.unlink(missing_ok=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


def _sockets(port):
    """SeaweedFS puts these in /tmp whatever it is told, and cannot replace another user's."""
    patterns = (f"seaweedfs-*-{number}.sock" for number in (port, port + 10000))
    return [path for pattern in patterns for path in Path("/tmp").glob(pattern)]


def _free_ports(count):
    """Each also takes the port 10,000 above it. All lie below those that the kernel hands out."""
    found = []
    for port in range(20100 + os.getpid() % 2000, 22700):
        with ExitStack() as stack, suppress(OSError):
            for needed in (port, port + 10000):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", needed))
            found += [] if _sockets(port) else [port]
        if len(found) == count:
            return found
    raise AssertionError("no free ports")
