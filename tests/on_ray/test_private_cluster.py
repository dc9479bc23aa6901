"""The Ray that Orchestra starts for itself."""

import ipaddress
import json
import os
import secrets
import signal
import stat
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.on_ray.drivers import STEPS, Driver, logged_steps, undisturbed_weights
from tests.ray_nodes import RAY, marked_processes
from tests.support import final_weights, run_cli, tree_bytes, wait_until


@pytest.mark.slow
def test_it_is_private_and_leaves_nothing_however_the_driver_ends(ray_address, tmp_path):
    mark = secrets.token_hex(8)
    (home := tmp_path / "home").mkdir()
    # Ray's own default, which Orchestra must override.
    environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_AUTH_TOKEN": ""}
    environment |= {"MARK": mark, "SPT_NOENV": "1", "HOME": str(home)}
    with Driver(tmp_path, {"cluster.workers": 3}, env=environment) as driver:
        driver.training(1)
        processes = marked_processes("MARK", mark)
        listening = {
            connection.laddr.ip
            for process in processes
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        assert listening
        assert all(_is_loopback(address) for address in listening)
        raylet = next(process for process in processes if process.name() == "raylet").environ()
        assert raylet["RAY_USAGE_STATS_ENABLED"] == "0"
        assert Path(raylet["HOME"], "ray_bootstrap_config.yaml").exists()
        assert stat.S_IMODE(Path(raylet["HOME"]).stat().st_mode) == 0o700
        assert list(Path(raylet["HOME"]).glob("*/session_*/sockets"))

        os.killpg(driver.process.pid, signal.SIGINT)  # As a terminal sends Ctrl-C.
        stopped = driver.finish(status=4)
        assert (stopped["status"], stopped["step"]) == ("stopped", logged_steps(driver.run)[-1])
        assert not marked_processes("MARK", mark)
        assert not Path(raylet["HOME"]).exists()

        (tmp_path / "slow").touch()
        driver.start()
        driver.training(2)
        driver.kill_driver()
        wait_until(lambda: not marked_processes("MARK", mark), 20)
    assert "pid=" not in driver.errors
    assert "pid=" in (driver.run / "ray.log").read_text()
    assert not (home / ".ray").exists()
    subprocess.run([RAY, "health-check", f"--address={ray_address}"], check=True)

    with Driver(tmp_path, {"cluster.workers": 3, "cluster.address": ray_address}) as driver:
        driver.finish()
    assert final_weights(driver.run) == undisturbed_weights(tmp_path, 3)


def _is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_one_cpu_prepares_the_same_bytes_as_several_and_only_once(ray_address, tmp_path):
    def prepare(storage, *words, **options):
        done = run_cli("prepare", "demo", "--json", f"run.storage={storage}", *words, **options)
        assert done.returncode == 0, done.stderr
        return Path(json.loads(done.stdout)["path"])

    one_core = {min(os.sched_getaffinity(0))}
    alone = prepare(tmp_path / "one", preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    shared = prepare(tmp_path / "many", f"cluster.address={ray_address}")
    assert alone.name == shared.name
    assert tree_bytes(alone) == tree_bytes(shared)

    def times():
        files = (path for path in (tmp_path / "one").rglob("*") if path.is_file())
        return {path: path.stat().st_mtime_ns for path in files}

    before = times()
    assert prepare(tmp_path / "one") == alone
    assert times() == before


def test_more_workers_than_the_cluster_can_hold_are_refused_at_once(ray_address, tmp_path):
    settings = {"cluster.address": ray_address, "cluster.workers": 9, "run.storage": tmp_path}
    done = run_cli("pretrain", settings=settings)
    assert done.returncode == 2
    assert "needs 9 workers, but the cluster can hold 4" in done.stderr
    assert not (tmp_path / "blocks").exists()


@pytest.mark.slow
def test_when_it_dies_another_is_started(tmp_path):
    mark = secrets.token_hex(8)
    settings = {"cluster.workers": 2, "checkpoint.every": 5}
    with Driver(tmp_path, settings, env={"MARK": mark, "SPT_NOENV": "1"}) as driver:
        for attempt, name in enumerate(["raylet", "gcs_server"], 1):
            driver.training(attempt, steps=7)
            next(one for one in marked_processes("MARK", mark) if one.name() == name).kill()
        driver.training(3)
        summary = driver.finish()
    assert [fault["kind"] for fault in summary["faults"]] == ["ray_died"] * 2
    assert driver.errors.count("The private Ray died. Starting another.") == 2
    assert logged_steps(driver.run) == list(range(1, STEPS + 1))
    assert final_weights(driver.run) == undisturbed_weights(tmp_path, 2)
    assert not marked_processes("MARK", mark)
