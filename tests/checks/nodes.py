"""A real Ray cluster on loopback, whose nodes each have their own directory and environment."""

import os
import secrets
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import psutil

from tests.ray_nodes import marked_processes
from tests.support import ROOT

_MARK = "ORCHESTRA_TEST_CLUSTER"


class Nodes:
    def __enter__(self):
        from ray.cluster_utils import Cluster

        self._cluster, self._mark = Cluster(), secrets.token_hex(8)
        self._home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        # With this file in its home, Ray does not ask cloud metadata addresses where it is.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        return self

    @property
    def address(self):
        return self._cluster.address

    def add(self, directory=ROOT, **variables):
        """A node of one CPU that runs in `directory`, and imports from its `lib`. Gives its id."""
        environment = {
            "HOME": str(self._home),
            "RAY_TMPDIR": str(self._home),
            "PYTHONPATH": f"{directory}/lib:{ROOT}",
            "RAY_CHDIR_TO_TRIAL_DIR": "0",
            "SPT_NOENV": "1",
            _MARK: self._mark,
        }
        with mock.patch.dict(os.environ, environment | variables), chdir(directory):
            return self._cluster.add_node(include_dashboard=False).node_id

    def __exit__(self, *_):
        while processes := marked_processes(_MARK, self._mark):
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
        self._cluster.shutdown()
        shutil.rmtree(self._home, ignore_errors=True)
