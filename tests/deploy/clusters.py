"""A real Ray head that takes jobs, with Ray's own autoscaler if it is given node types."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

from tests.ray_nodes import RayHome

_RAY = ["-m", "ray.scripts.scripts"]


def python_without_orchestra(directory):
    """It has our packages, but skips the .pth file by which an editable install is found."""
    venv.create(directory, symlinks=True)
    (packages,) = Path(directory).glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return Path(directory, "bin", "python")


class Head(RayHome):
    """`node_types` maps a name to a node's resources and the most nodes of that type."""

    def __init__(
        self, cpus=0, node_types=None, idle_s=300, python=sys.executable, cwd=None, env=None
    ):
        super().__init__()
        self._ray = [python, *_RAY]
        path = os.pathsep.join([os.path.dirname(python), os.environ["PATH"]])
        self.variables |= {"PATH": path, "PYTHONPATH": "", **(env or {})}
        options = [f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=200000000"]
        if node_types:
            options.append(f"--autoscaling-config={self._autoscale(node_types, idle_s)}")
        self.start_head(self._ray, options, cwd)

    def job(self, verb, *words, cwd=None):
        return subprocess.run(
            [*self._ray, "job", verb, f"--address={self.dashboard}", *words],
            cwd=cwd or self.home,
            env=os.environ | self.variables,
            capture_output=True,
            text=True,
            timeout=600,
        )

    def uploads(self):
        return list(self.home.glob("ray/session_2*/runtime_resources/working_dir_files/*/"))

    def _autoscale(self, node_types, idle_s):
        """Ray's fake provider starts each node as processes on this machine."""
        from ray.autoscaler._private.fake_multi_node import node_provider as fake

        self.variables |= {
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
        (path := self.home / "autoscaling.yaml").write_text(json.dumps(config))
        return path
