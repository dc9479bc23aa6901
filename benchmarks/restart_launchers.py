"""One small DDP job under four launchers, for `benchmarks.restart`.

`python -m benchmarks.restart_launchers orchestra|ray-train|torchrun|torchft DIRECTORY`
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import orchestra

WORKERS, BATCH, STEP_S, CHECKPOINT_EVERY, STEPS = 2, 32, 0.02, 50, 100_000


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))


def squared_error(model, x, step, directory):
    """Also notes that this process has begun the step."""
    with Path(directory, "steps").open("a") as notes:
        notes.write(f"{step} {os.getpid()} {time.time()}\n")
    time.sleep(STEP_S)
    return (model(x) - x) ** 2


class Job(orchestra.Workload):
    def source(self):
        return orchestra.ArraySource({"x": np.random.default_rng(0).normal(size=(4096, 64))})

    def model(self, dataset):
        return make_model()

    def step(self, model, batch):
        error = squared_error(model, batch["x"], batch.step, self.config.run.storage)
        return {"loss": orchestra.Mean(error.sum(), error.numel())}


def usual_loop(directory, checkpoint, save):
    model = torch.nn.parallel.DistributedDataParallel(make_model())
    optimizer, done = torch.optim.AdamW(model.parameters()), 0
    if checkpoint:
        done, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(done + 1, STEPS):
        optimizer.zero_grad()
        squared_error(model, torch.randn(BATCH // WORKERS, 64), step, directory).mean().backward()
        optimizer.step()
        if step % CHECKPOINT_EVERY == 0:
            save((step, model.state_dict(), optimizer.state_dict()))


def under_orchestra(directory):
    settings = {"run.storage": directory, "run.name": "run", "data.valid_fraction": 0}
    settings |= {"train.steps": STEPS, "checkpoint.every": CHECKPOINT_EVERY}
    orchestra.pretrain(Job(), {**settings, "cluster.workers": WORKERS})


def under_ray_train(directory):
    import ray.train.torch

    def save(state):
        with tempfile.TemporaryDirectory() as folder:
            torch.save(state, Path(folder, "state.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({}, checkpoint=checkpoint if dist.get_rank() == 0 else None)

    def work():
        latest = ray.train.get_checkpoint()
        usual_loop(directory, latest and Path(latest.path, "state.pt"), save)

    ray.train.torch.TorchTrainer(
        work,
        scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
        run_config=ray.train.RunConfig(
            storage_path=directory, failure_config=ray.train.FailureConfig(max_failures=-1)
        ),
    ).fit()


def under_torchrun(directory):
    if "RANK" not in os.environ:
        options = [f"--nproc-per-node={WORKERS}", "--max-restarts=99", "--master-addr=127.0.0.1"]
        launch = [sys.executable, "-m", "torch.distributed.run", *options, "-m", __spec__.name]
        os.execv(sys.executable, [*launch, *sys.argv[1:]])
    # With the launcher's own store the group hangs after a restart, on the last group's keys.
    meeting = f"file://{directory}/group-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    dist.init_process_group("gloo", meeting, rank=int(os.environ["RANK"]), world_size=WORKERS)
    path = Path(directory, "state.pt")

    def save(state):
        if dist.get_rank() == 0:
            torch.save(state, path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)

    usual_loop(directory, path.exists() and path, save)


def under_torchft(directory):
    """Each worker is a replica group, and is started again as soon as it dies."""
    from opentelemetry.sdk import _logs

    _logs.LoggingHandler = None  # torchft imports this for its telemetry, and it has gone.
    import torchft
    from torchft.coordination import LighthouseServer

    if "REPLICA" not in os.environ:
        lighthouse = LighthouseServer(
            "127.0.0.1:0", min_replicas=1, join_timeout_ms=100, heartbeat_timeout_ms=500
        )
        address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"

        def keep_running(replica):
            variables = {"REPLICA": str(replica), "TORCHFT_LIGHTHOUSE": address}
            while True:
                subprocess.run(sys.orig_argv, env=os.environ | variables)

        threading.Thread(target=keep_running, args=[1]).start()
        keep_running(0)
    model, store = (
        make_model(),
        dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False),
    )
    inner = torch.optim.AdamW(model.parameters())
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=5)),
        lambda state: (model.load_state_dict(state[0]), inner.load_state_dict(state[1])),
        lambda: (model.state_dict(), inner.state_dict()),
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        replica_id=os.environ["REPLICA"],
    )
    optimizer = torchft.Optimizer(manager, inner)
    while True:
        optimizer.zero_grad()
        rows = torch.randn(BATCH // WORKERS, 64)
        squared_error(model, rows, manager.current_step(), directory).mean().backward()
        # With torchft's own DDP wrapper, the survivor dies with its peer.
        for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
            work.wait()
        optimizer.step()


LAUNCHERS = {
    "orchestra": under_orchestra,
    "ray-train": under_ray_train,
    "torchrun": under_torchrun,
    "torchft": under_torchft,
}

if __name__ == "__main__":
    LAUNCHERS[sys.argv[1]](sys.argv[2])
