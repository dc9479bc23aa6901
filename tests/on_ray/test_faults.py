"""Real signals to real workers. Every run must end with the weights of an undisturbed one."""

import ctypes
import itertools
import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint
from tests.on_ray.drivers import (
    STEPS,
    Driver,
    Paced,
    flip_a_byte,
    kill,
    logged_steps,
    undisturbed_weights,
)
from tests.ray_nodes import RAY, Nodes, kill_marked
from tests.support import final_weights, require, run_cli, wait_until
from tests.workloads import traced_rows


@pytest.mark.parametrize(
    ("workers", "victims"), [(2, [1, 0, 1]), pytest.param(4, [0, 2, 3], marks=pytest.mark.slow)]
)
def test_killed_workers_cost_no_step(ray_address, tmp_path, workers, victims):
    settings = {"cluster.address": ray_address, "cluster.workers": workers, "checkpoint.every": 0}
    with Driver(tmp_path, settings) as driver:
        for group, rank in enumerate(victims, 1):
            kill(driver.training(group)[rank])
        summary = driver.finish()
    assert (summary["restarts"], summary["steps_lost"]) == (3, 0)
    faults = summary["faults"]
    assert [(f["kind"], f["rank"]) for f in faults] == [("worker_died", r) for r in victims]
    assert all(fault["cost_s"] > 0 for fault in faults)
    assert logged_steps(driver.run) == list(range(1, STEPS + 1))
    assert final_weights(driver.run) == undisturbed_weights(tmp_path, workers)


@pytest.mark.slow
def test_every_other_fault_leaves_the_same_weights(ray_address, tmp_path):
    shaping = {"model.ballast": 10_000_000}
    settings = {"cluster.address": ray_address, "cluster.workers": 2, "cluster.stall_timeout_s": 4}
    settings |= {"checkpoint.every": 20, "eval.every": 60, **shaping}
    with Driver(tmp_path, settings) as driver:
        checkpoints = driver.run / "checkpoints"
        kill(driver.training(1)[1], number=signal.SIGSTOP)

        workers = driver.training(2, steps=1)
        driver.wait(lambda: list(checkpoints.glob(".partial-*/model.safetensors")))
        kill(workers[0])

        workers = driver.training(3, steps=1)
        driver.wait((tmp_path / "evaluating").exists)
        kill(workers[1])

        workers = driver.training(4)
        live = json.loads(run_cli("status", driver.run, "--json").stdout)
        assert (live["status"], live["restarts"], live["steps_lost"]) == ("running", 3, 0)
        kill(*workers, number=signal.SIGSTOP)
        reached = int((driver.run / ".step").read_text())
        kill(*workers)

        workers = driver.training(5)
        fallback = driver.events("resumed")[-1]
        assert fallback["step"] + fallback["steps_lost"] == reached
        last = driver.events("fault")[-1]
        assert (last["ranks"], last["step"]) == ([0, 1], reached + 1)
        driver.kill_driver()
        assert not psutil.wait_procs(_existing(workers), timeout=60)[1]
        newest = Checkpoint.all_of(Location.of(driver.run))[-1]
        os.truncate(newest.directory.local() / "model.safetensors", 1000)
        flip_a_byte(next(tmp_path.glob("blocks/*/train/*.arrow")))
        driver.start()
        summary = driver.finish()
    assert [(fault["kind"], fault.get("rank")) for fault in summary["faults"]][:3] == [
        ("hang", 1),
        ("worker_died", 0),
        ("worker_died", 1),
    ]
    later = ["worker_died", "driver_died", "damaged_checkpoint", "damaged_block"]
    assert [fault["kind"] for fault in summary["faults"]][3:] == later
    assert logged_steps(driver.run) == list(range(1, STEPS + 1))
    assert logged_steps(driver.run, "valid") == list(range(60, STEPS + 1, 60))
    assert not list(checkpoints.glob(".partial-*"))
    assert final_weights(driver.run) == undisturbed_weights(tmp_path, 2, shaping)


def _existing(workers):
    pids = {worker["pid"] for worker in workers}
    return [process for process in psutil.process_iter() if process.pid in pids]


class Unpicklable(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} {why}")


class Buggy(Paced):
    """Rank 1 hangs once at step 4, and always raises at step 7."""

    def step(self, model, batch):
        import torch.distributed as dist

        hung = Path(self.config.run.storage, "hung")
        if dist.is_initialized() and dist.get_rank() == 1:
            if batch.step == 4 and not hung.exists():
                hung.touch()
                time.sleep(3600)
            if batch.step == 7:
                raise Unpicklable("a plain", "bug")
        return super().step(model, batch)


def test_a_hang_is_named_and_a_bug_stops_the_run_after_one_retry(ray_address, tmp_path):
    (trace := tmp_path / "trace").mkdir()
    settings = {"cluster.address": ray_address, "cluster.workers": 2, "cluster.stall_timeout_s": 3}
    settings |= {"objective.trace": trace, "data.valid_fraction": 0}
    with Driver(tmp_path, settings, Buggy) as driver:
        error = driver.finish(status=1)["error"]
    hang, *bugs = driver.events("fault")
    assert (hang["kind"], hang["rank"], hang["step"]) == ("hang", 1, 4)
    assert "time.sleep(3600)" in hang["stack"]
    assert [(bug["kind"], bug["rank"], bug["step"]) for bug in bugs] == [("error", 1, 7)] * 2
    assert "Rank 1 failed at step 7" in error
    assert 'raise Unpicklable("a plain", "bug")' in error
    assert "orchestra/training" not in error
    assert ", ".join(map(str, bugs[0]["rows"])) in error
    assert len({*bugs[0]["rows"], *traced_rows(trace)[7]}) == 32
    summary = json.loads((driver.run / "summary.json").read_text())
    assert (summary["status"], summary["step"], summary["steps_lost"]) == ("failed", 6, 0)


@pytest.mark.slow
def test_the_group_shrinks_and_grows_with_the_cluster(tmp_path):
    (trace := tmp_path / "trace").mkdir()
    with Nodes() as cluster:
        cluster.add()
        nodes = [cluster.add(DOOMED=str(tmp_path)), cluster.add()]
        settings = {"cluster.address": cluster.address, "objective.trace": trace}
        settings |= {"cluster.workers": 3, "cluster.min_workers": 2, "train.steps": 3000}
        with Driver(tmp_path, settings) as driver:
            driver.training(1)
            kill_marked("DOOMED", str(tmp_path))
            driver.training(2)
            newcomer = cluster.add()
            assert newcomer in {worker["node"] for worker in driver.training(3)}
            drain = [RAY, "drain-node", f"--address={cluster.address}", f"--node-id={nodes[1]}"]
            drain += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot"]
            subprocess.run([*drain, "--deadline-remaining-seconds=600"], check=True)
            assert nodes[1] not in {worker["node"] for worker in driver.training(4)}
            driver.process.terminate()
            summary = driver.finish(status=4)
    assert [event["workers"] for event in driver.events("group_started")] == [3, 2, 3, 2]
    assert [(fault["kind"], fault["node"]) for fault in summary["faults"]] == [
        ("worker_died", nodes[0]),
        ("preempted", nodes[1]),
    ]
    assert (summary["status"], summary["steps_lost"]) == ("stopped", 0)
    (calm_trace := tmp_path / "calm-trace").mkdir()
    steps = summary["step"]
    undisturbed_weights(tmp_path, 1, {"objective.trace": calm_trace, "train.steps": steps})
    # Step 0 is the node checks' trial.
    seen = {
        step: sorted(set(rows)) for step, rows in traced_rows(trace).items() if 0 < step <= steps
    }
    assert seen == traced_rows(calm_trace)


class Greedy(Paced):
    def step(self, model, batch):
        if batch.step == 5 and len(batch.ids) > 16:
            hoard = b"x" * (8 << 30)
            time.sleep(60)
            del hoard
        return super().step(model, batch)


@pytest.mark.slow
def test_rays_memory_monitor_halves_the_micro_batch(tmp_path):
    memory = psutil.virtual_memory()
    require(memory.available > 12 << 30, "needs 12 GB of free memory")
    threshold = (memory.total - memory.available + (4 << 30)) / memory.total
    settings = {"cluster.workers": 1, "train.steps": 20, "checkpoint.every": 2}
    with Driver(
        tmp_path,
        settings,
        Greedy,
        {"RAY_memory_usage_threshold": str(threshold), "RAY_memory_monitor_refresh_ms": "250"},
    ) as driver:
        summary = driver.finish()
    assert [fault["kind"] for fault in summary["faults"]] == ["out_of_memory"]
    assert [event["micro_batch_size"] for event in driver.events("group_started")] == [32, 16]


@contextmanager
def memory_cgroup(limit):
    """One inside this process's own. Gives a function by which a process enters it."""
    paths = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().split())
    root, file = ("/memory", "memory.limit_in_bytes") if "memory" in paths else ("", "memory.max")
    group = Path(f"/sys/fs/cgroup{root}{paths[root[1:]]}/orchestra-{os.getpid()}")
    with suppress(OSError):
        group.mkdir()
    try:
        require((group / file).exists(), "needs a memory cgroup of its own")
        (group / file).write_text(str(limit))
        yield lambda: (group / "cgroup.procs").write_text("0")
    finally:
        if group.exists():
            wait_until(lambda: not (group / "cgroup.procs").read_text())
            group.rmdir()


@pytest.mark.slow
def test_a_kill_by_the_kernel_halves_the_micro_batch_and_no_other_kill_does(tmp_path):
    settings = {"cluster.workers": 1, "train.steps": 100, "checkpoint.every": 2}
    with (
        memory_cgroup(3 << 30) as enter,
        Driver(tmp_path, settings, Greedy, preexec_fn=enter) as driver,
    ):
        kill(*driver.training(2, steps=30))
        summary = driver.finish()
    assert [fault["kind"] for fault in summary["faults"]] == ["out_of_memory", "worker_died"]
    assert [event["micro_batch_size"] for event in driver.events("group_started")] == [32, 16, 16]


class Stubborn(Paced):
    """At step 4 the last rank holds the interpreter, and no rescuer can copy its state. At step 7
    the same rank dies, and every copy blocks. Each happens once."""

    def step(self, model, batch):
        import torch.distributed as dist

        from orchestra.training import saver
        from orchestra.training.state import TrainingState

        done = Path(self.config.run.storage, f"done-{batch.step}")
        if batch.step in (4, 7) and not done.exists():
            saver._COPY_S = 0.5
            TrainingState.snapshot = _lost_device if batch.step == 4 else lambda _: time.sleep(3600)
            dist.barrier()
            if dist.get_rank() == dist.get_world_size() - 1:
                done.touch()
                time.sleep(0.5)
                ctypes.PyDLL(None).sleep(3600) if batch.step == 4 else os.abort()
        return super().step(model, batch)


def _lost_device(state):
    raise RuntimeError("CUDA error: unspecified launch failure")


@pytest.mark.slow
def test_rescues_that_fail_or_block_go_back_to_the_checkpoint(tmp_path):
    settings = {"cluster.workers": 6, "cluster.stall_timeout_s": 3, "train.steps": 8}
    settings |= {"checkpoint.every": 5, "train.batch_size": 12}
    with Driver(tmp_path, settings, Stubborn) as driver:
        frozen, crashed = driver.finish()["faults"]
    assert [frozen[key] for key in ("kind", "rank", "step", "steps_lost")] == ["hang", 5, 4, 3]
    assert "could not save: CUDA error" in frozen["lost_because"]
    assert "test_faults.py" in driver.events("fault")[0]["stack"]
    assert [crashed[key] for key in ("ranks", "step", "steps_lost")] == [[5], 7, 1]
    assert "(Aborted" in crashed["detail"]
    assert crashed["lost_because"].startswith("rank 0 could not save: the copy")


class TornWhileSaving(Paced):
    """Every rank's eighth update fails half done, while a slow disk still takes step 5."""

    def optimizer(self, groups):
        write, optimizer = Checkpoint.write, torch.optim.SGD(groups, lr=0.1)
        Checkpoint.write = lambda *given: time.sleep(3) or write(*given)
        updates = itertools.count(1)
        optimizer.register_step_post_hook(lambda *_: 1 / (8 - next(updates)))
        return optimizer


@pytest.mark.slow
def test_a_save_under_way_is_finished_when_no_rank_has_a_whole_state(ray_address, tmp_path):
    settings = {"cluster.address": ray_address, "cluster.workers": 2}
    settings |= {"train.steps": 10, "checkpoint.every": 5}
    with Driver(tmp_path, settings, TornWhileSaving) as driver:
        (fault,) = driver.finish()["faults"]
    assert [fault[key] for key in ("kind", "step", "steps_lost")] == ["error", 8, 2]
    assert [event["step"] for event in driver.events("group_started")] == [0, 5]


class SlowToLoad(Paced):
    """In a rank, loading it sets a signal's handler, and then hangs, as an import may."""

    def __setstate__(self, state):
        vars(self).update(state)
        if "RANK" in os.environ:
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            Path(self.config.run.storage, "loading").touch()
            time.sleep(3600)


@pytest.mark.slow
def test_a_rank_that_hangs_in_an_import_can_be_stopped(ray_address, tmp_path):
    settings = {"cluster.address": ray_address, "cluster.workers": 1}
    with Driver(tmp_path, settings, SlowToLoad) as driver:
        driver.wait((tmp_path / "loading").exists)
        driver.process.terminate()
        assert driver.finish(status=4)["faults"] == []
