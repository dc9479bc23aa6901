"""Hosts on one machine: each has its own network, processes, name and disk.

They are joined by a bridge in a namespace of its own, and have no route to anything else.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.ray_nodes import RAY
from tests.support import ROOT, program, require, wait_until

_UNSHARE = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
# What keeps other tests' clusters on loopback, and the test's own storage.
_UNSET = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME", "ORCHESTRA_STORAGE")


class Host:
    def __init__(self, name, address, disk):
        self.name, self.address, self.disk = name, address, disk
        self._started = []
        self._keeper = subprocess.Popen(
            [program("unshare"), *_UNSHARE, "sleep", "infinity"], stderr=subprocess.DEVNULL
        )
        keeper = psutil.Process(self._keeper.pid)
        (first,) = wait_until(lambda: [c for c in keeper.children() if c.name() == "sleep"])
        self.pid = first.pid
        self.enter = [
            program("nsenter"),
            f"--target={self.pid}",
            "--net",
            "--mount",
            "--uts",
            "--pid",
        ]
        self.shell(
            f"hostname {name}; ip link set lo up; mount --bind {disk}/hosts /etc/hosts; "
            f"mount -t tmpfs tmpfs {disk}; mount -t tmpfs tmpfs /dev/shm; "
            # With this file in its home, Ray does not ask cloud metadata addresses where it is.
            f"echo '{{}}' > {disk}/ray_bootstrap_config.yaml"
        )

    def shell(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)

    def start(self, command, environment, log):
        given = {name: value for name, value in os.environ.items() if name not in _UNSET}
        given |= {"HOME": str(self.disk), "TMPDIR": str(self.disk), "PYTHONPATH": str(ROOT)}
        with log.open("a") as output:
            process = subprocess.Popen(
                [*self.enter, *command],
                env={**given, "PYTHONUNBUFFERED": "1", **environment},
                stdout=output,
                stderr=output,
            )
        self._started.append(process)
        return process

    def kill(self):
        """With its first process, all die at once."""
        if self._keeper.poll() is None:
            os.kill(self.pid, 9)
        for process in (*self._started, self._keeper):
            process.wait()


class Network:
    def __enter__(self):
        usable = subprocess.run([program("unshare"), *_UNSHARE, "true"], capture_output=True)
        require(usable.returncode == 0 and program("ip"), "needs root, to make namespaces")
        self._disk = Path(tempfile.mkdtemp(prefix="disk-", dir="/tmp"))
        names = "".join(f"10.77.0.{number} host{number}\n" for number in range(1, 10))
        (self._disk / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        self.switch = Host("host1", "10.77.0.1", self._disk)
        self._hosts = [self.switch]
        self.switch.shell(
            "ip link add bridge0 type bridge; ip addr add 10.77.0.1/24 dev bridge0; "
            "ip link set bridge0 up"
        )
        return self

    def add(self):
        number = len(self._hosts) + 1
        host = Host(f"host{number}", f"10.77.0.{number}", self._disk)
        self._hosts.append(host)
        # From outside the switch's processes, where the new host's can be named.
        link = f"ip link add {host.name} type veth peer name eth0 netns {host.pid}".split()
        subprocess.run(["nsenter", f"--target={self.switch.pid}", "--net", *link], check=True)
        self.switch.shell(f"ip link set {host.name} master bridge0 up")
        host.shell(f"ip addr add {host.address}/24 dev eth0; ip link set eth0 up")
        return host

    def cut_off(self, host):
        """Its packets vanish. Nobody is told, and its processes live on."""
        self.switch.shell(f"ip link set {host.name} nomaster")

    def reconnect(self, host):
        self.switch.shell(f"ip link set {host.name} master bridge0")

    def __exit__(self, *_):
        for host in self._hosts:
            host.kill()
        shutil.rmtree(self._disk)


class RayHosts:
    """A Ray cluster of one CPU a host, started as the manual says."""

    def __init__(self, network, count, environment, logs):
        self.hosts = [network.add() for _ in range(count)]
        self._network, self._environment, self._logs = network, environment, logs
        self._head = self.hosts[0].address
        self._start(self.hosts[:1], "--head", "--dashboard-host=0.0.0.0", "--disable-usage-stats")
        self._start(self.hosts[1:], f"--address={self._head}:6379")

    def _start(self, hosts, *options):
        started = {}
        for host in hosts:
            command = [RAY, "start", "--block", "--num-cpus=1", f"--node-ip-address={host.address}"]
            command += ["--object-store-memory=200000000", *options]
            log = self._logs / f"{host.name}.log"
            started[log] = host.start(command, self._environment, log)
        for log, process in started.items():
            wait_until(lambda: "--block" in log.read_text() or process.poll() is not None)  # noqa: B023
            assert process.poll() is None, log.read_text()

    def submit(self, entrypoint, log, **environment):
        """From another host, which is given only the token."""
        command = [RAY, "job", "submit", f"--address=http://{self._head}:8265", "--"]
        return self._network.switch.start([*command, sys.executable, *entrypoint], environment, log)

    def kill(self):
        for host in self.hosts:
            host.kill()


def python_on(host, environment, code, *arguments):
    """What the code prints on that host, as JSON."""
    command = [*host.enter, sys.executable, "-c", code, *map(str, arguments)]
    given = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    return json.loads(subprocess.run(command, env=given, stdout=subprocess.PIPE, check=True).stdout)
