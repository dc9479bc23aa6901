"""Jobs on real hosts: how they end, what they may do, and that none is left behind."""

import ctypes
import operator
import os
import signal
import subprocess
import time

import psutil
import pytest

from orchestra.cluster.base import Placement, StartError
from orchestra.cluster.connect import open_cluster
from orchestra.cluster.job import CRASHED, HUNG, KILLED
from orchestra.runs.settings import configure
from orchestra.storage import Location
from tests.support import is_gone, wait_until
from tests.workloads import Toy


@pytest.fixture(scope="module")
def cluster(ray_address, tmp_path_factory):
    workload = configure(Toy, {"cluster.address": ray_address})
    log = Location.of(tmp_path_factory.mktemp("hosts") / "ray.log")
    with open_cluster(workload.config.cluster, log, workload) as opened:
        yield opened


@pytest.fixture
def job(cluster):
    process = cluster.process(cluster.nodes()[0].id, "", operator.call)
    assert not process.ask(120, os.getpid).error
    yield process
    process.end()


def workers_of(cluster):
    placement = Placement(2, frozenset({cluster.nodes()[0].id}), "cpu", 1, 1)
    wait_until(lambda: cluster.reserve(placement, 1))
    return cluster.processes(placement, operator.call), [
        host.hello.result().pid for host in cluster._workers
    ]


def test_an_error_a_crash_a_kill_and_a_hang_are_answers(job):
    first = job.ask(60, os.getpid).value
    assert job.ask(60, int, "x").error.startswith("ValueError: invalid literal")
    assert job.ask(60, os.getpid).value == first
    crash = job.ask(60, signal.raise_signal, signal.SIGSEGV)
    assert (crash.kinds, "Segmentation fault" in crash.error) == ((CRASHED,), True)
    assert job.ask(60, signal.raise_signal, signal.SIGKILL).kinds == (KILLED,)
    second = job.ask(60, os.getpid).value
    assert job.ask(0.2, time.sleep, 600).kinds == (HUNG,)
    wait_until(lambda: is_gone(second), 30)
    assert job.ask(60, abs, -1).value == 1


def _parallel_work():
    import threading

    import torch

    torch.set_num_threads(2)
    before = psutil.Process().num_threads()
    total = float((torch.ones(600, 600) @ torch.ones(600, 600)).exp2().clamp(max=1).sum())
    more_threads = psutil.Process().num_threads() > before
    loaded = []
    loader = torch.utils.data.DataLoader(range(6), batch_size=3, num_workers=2)
    (thread := threading.Thread(target=lambda: loaded.extend(b.tolist() for b in loader))).start()
    thread.join()
    return total, more_threads, loaded


def test_openmp_threads_and_a_data_loader_work_in_a_job(job):
    assert job.ask(120, _parallel_work).value == (360_000, True, [[0, 1, 2], [3, 4, 5]])


def test_a_job_begins_with_torch_and_one_thread_and_without_ray(job):
    job.end()
    script = "sorted({'torch._dynamo', 'ray'} & set(__import__('sys').modules))"
    assert job.ask(60, eval, script).value == ["torch._dynamo"]
    assert psutil.Process(job.ask(60, os.getppid).value).num_threads() == 1


def test_a_job_can_use_rays_objects_and_actors(cluster, job):
    import ray

    actor = ray.remote(num_cpus=0)(type("Echo", (), {"say": lambda _, text: text})).remote()
    assert (
        job.ask(120, lambda a, r: ray.get(a.say.remote(ray.get(r))), actor, ray.put("hi")).value
        == "hi"
    )


def test_what_a_job_started_dies_with_it(job):
    child = job.ask(60, lambda: subprocess.Popen(["sleep", "600"]).pid).value
    os.kill(job.ask(60, os.getpid).value, signal.SIGKILL)
    wait_until(lambda: is_gone(child), 30)


def test_jobs_outlive_the_fork_server_and_another_is_started(job):
    pid, server = (job.ask(60, function).value for function in (os.getpid, os.getppid))
    child = job.ask(60, lambda: subprocess.Popen(["sleep", "600"]).pid).value
    os.kill(server, signal.SIGKILL)
    assert job.ask(60, os.getpid).value == pid
    assert job.ask(20, signal.raise_signal, signal.SIGKILL).kinds == (KILLED,)
    wait_until(lambda: is_gone(child), 30)
    assert job.ask(120, os.getppid).value not in (None, server)


def test_a_stuck_job_dies_with_its_host_and_only_that_host_is_replaced(cluster):
    (kept, doomed), hosts = workers_of(cluster)
    pids = [job.ask(120, os.getpid).value for job in (kept, doomed)]
    holding_the_interpreter = doomed.call(lambda: ctypes.PyDLL(None).sleep(600))
    os.kill(hosts[1], signal.SIGKILL)
    assert holding_the_interpreter.result(60).kinds == (KILLED,)
    wait_until(lambda: is_gone(pids[1]), 30)
    assert (doomed.is_lost, kept.ask(60, os.getpid).value) == (True, pids[0])
    kept.end()
    assert [old == new for old, new in zip(hosts, workers_of(cluster)[1], strict=True)] == [
        True,
        False,
    ]


def test_a_frozen_host_is_replaced(cluster):
    (job, _), hosts = workers_of(cluster)
    pid = job.ask(120, os.getpid).value
    os.kill(hosts[0], signal.SIGSTOP)
    job.end()
    assert workers_of(cluster)[1][0] != hosts[0]
    wait_until(lambda: is_gone(pid), 30)


def test_the_mailbox_is_replaced_too(cluster):
    import ray

    (job, _), _ = workers_of(cluster)
    waiting = job.call(time.sleep, 600)
    ray.kill(cluster._hosts.mailbox)
    assert waiting.result(60).kinds == (KILLED,)
    assert "ray::Mailbox is gone" in waiting.result().error
    assert [one.ask(120, abs, -1).value for one in workers_of(cluster)[0]] == [1, 1]


def test_hosts_that_cannot_start_are_not_tried_for_ever(cluster, monkeypatch):
    cluster.release()
    monkeypatch.setattr("orchestra.cluster.train._MOST_BREAKS", 1)
    monkeypatch.setattr(cluster._hosts, "server", int)  # It raises at a node's id.
    with pytest.raises(StartError, match="invalid literal"):
        workers_of(cluster)
