"""A real Ray head that takes jobs, with Ray's own autoscaler if it is given node types."""

import json
import os
import secrets
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tests.ray_nodes import kill_marked
from tests.support import wait_until

_MARK = "ORCHESTRA_TEST_HEAD"
_RAY = ["-m", "ray.scripts.scripts"]


def python_without_orchestra(directory):
    """It has our packages, but skips the .pth file by which an editable install is found."""
    venv.create(directory, symlinks=True)
    (packages,) = Path(directory).glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return Path(directory, "bin", "python")


class Head:
    """`node_types` maps a name to a node's resources and the most nodes of that type."""

    def __init__(
        self, cpus=0, node_types=None, idle_s=300, python=sys.executable, cwd=None, env=None
    ):
        self._home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        # With this file in its home, Ray does not ask cloud metadata addresses where it is.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        self._mark, self._python = secrets.token_hex(8), python
        port, dashboard_port, agent_port = free_ports(3)
        self.address, self._dashboard = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard_port}"
        self._environment = {
            **os.environ,
            "HOME": str(self._home),
            "RAY_TMPDIR": str(self._home),
            "PATH": f"{os.path.dirname(python)}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": "",
            "PYTHONUNBUFFERED": "1",
            "SPT_NOENV": "1",
            _MARK: self._mark,
            **(env or {}),
        }
        options = [f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=200000000"]
        options += [f"--port={port}", f"--dashboard-port={dashboard_port}"]
        options += [f"--dashboard-agent-listen-port={agent_port}"]
        options += ["--min-worker-port=0", "--max-worker-port=0"]
        if node_types:
            options.append(f"--autoscaling-config={self._autoscale(node_types, idle_s)}")
        log = self._home / "start.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [python, *_RAY, "start", "--head", "--block", *options],
                stdout=output,
                stderr=output,
                env=self._environment,
                cwd=cwd or self._home,
            )
        wait_until(lambda: "--block" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def job(self, verb, *words, cwd=None):
        return subprocess.run(
            [self._python, *_RAY, "job", verb, f"--address={self._dashboard}", *words],
            cwd=cwd or self._home,
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=600,
        )

    def uploads(self):
        return list(self._home.glob("ray/session_2*/runtime_resources/working_dir_files/*/"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_marked(_MARK, self._mark)
        self.process.wait()
        shutil.rmtree(self._home, ignore_errors=True)

    def _autoscale(self, node_types, idle_s):
        """Ray's fake provider starts each node as processes on this machine."""
        from ray.autoscaler._private.fake_multi_node import node_provider as fake

        self._environment |= {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": fake.FAKE_HEAD_NODE_ID,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        types = {
            name: {
                "resources": {**resources, "object_store_memory": 200_000_000},
                "node_config": {},
                "max_workers": most,
            }
            for name, (resources, most) in {fake.FAKE_HEAD_NODE_TYPE: ({}, 0), **node_types}.items()
        }
        config = {
            "cluster_name": "test",
            "provider": {
                # As "fake_multinode" it would need a file of defaults that Ray's wheel lacks.
                "type": "external",
                "module": f"{fake.__name__}.FakeMultiNodeProvider",
                "gcs_address": self.address,
                "launch_multiple": True,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "head_node_type": fake.FAKE_HEAD_NODE_TYPE,
            "available_node_types": types,
            "max_workers": 8,
            "cluster_synced_files": [],
            "file_mounts": {},
            **{f"{who}setup_commands": [] for who in ("", "head_", "worker_")},
            "idle_timeout_minutes": idle_s / 60,
        }
        (path := self._home / "autoscaling.yaml").write_text(json.dumps(config))
        return path


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports
