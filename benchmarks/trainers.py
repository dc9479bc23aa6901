"""One model, objective and optimiser under Orchestra's peers, for `benchmarks.loop`.

`python -m benchmarks.trainers PEER FOLDER`. The folder holds `job.json` and `tokens.npy`.
Each trains until it is killed.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import orchestra
from orchestra.runs.settings import configure
from orchestra.training.tuning import keep_freed_memory
from orchestra.workloads.genome.workload import Genome

WORKER_COUNT = "ORCHESTRA_BENCHMARK_WORKERS"
WORKERS = int(os.environ.get(WORKER_COUNT, "2"))
LOG_EVERY = 10
NOTES = "ORCHESTRA_BENCHMARK_NOTES"
"""The variable that names the file in which rank 0 notes the time of each step."""
DDP_OPTIONS = {"gradient_as_bucket_view": True, "static_graph": True, "forward_sync_buffers": False}


class Timed(Genome):
    def step(self, model, batch):
        if dist.get_rank() == 0:
            with open(os.environ[NOTES], "ab", buffering=0) as notes:
                notes.write(b"%f\n" % time.time())
        return super().step(model, batch)


class Task(torch.nn.Module):
    """Tokens to their mean loss."""

    def __init__(self, folder):
        super().__init__()
        keep_freed_memory()  # As Orchestra does.
        recipe, settings = json.loads((folder / "job.json").read_text())
        self.workload = configure(recipe, settings)
        self.config = config = self.workload.config
        self.rows = config.train.batch_size // WORKERS
        self.ids = torch.arange(self.rows)
        torch.manual_seed(0)
        shapes = {"tokens": (config.data.length,)}
        self.model = self.workload.model(orchestra.Dataset(shapes))

    def forward(self, tokens):
        batch = orchestra.Batch({"tokens": tokens}, self.ids)
        sums = self.workload.step(self.model, batch)["loss"].arrays
        return sums["total"] / sums["count"]

    def optimizer(self):
        optim, groups = self.config.optim, self.workload.parameter_groups(self.model)
        return torch.optim.AdamW(
            groups, optim.lr, tuple(optim.betas), weight_decay=optim.weight_decay, fused=True
        )

    def schedule(self, optimizer):
        warmup = self.config.optim.warmup
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / warmup))


class InMemory:
    """This rank's shuffled batches, sliced from one tensor."""

    def __init__(self, folder, rows):
        self._tokens, self._rows = torch.from_numpy(np.load(folder / "tokens.npy")), rows

    def __iter__(self):
        for epoch in itertools.count():
            order = torch.randperm(
                len(self._tokens), generator=torch.Generator().manual_seed(epoch)
            )
            whole = len(order) - len(order) % (WORKERS * self._rows)
            for rows in order[:whole].view(-1, WORKERS, self._rows)[:, dist.get_rank()]:
                yield self._tokens[rows]


def steps(task, ddp, optimizer, batches):
    """Yields each step's number and loss."""
    schedule, parameters = task.schedule(optimizer), list(task.parameters())
    for step, tokens in enumerate(batches, 1):
        optimizer.zero_grad()
        (loss := ddp(tokens)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, task.config.optim.clip, foreach=True)
        optimizer.step()
        schedule.step()
        yield step, loss


def under_torchrun(folder):
    """No checkpoint and no log."""
    if "RANK" not in os.environ:
        options = [f"--nproc-per-node={WORKERS}", "--standalone", "--local-addr=127.0.0.1"]
        launch = [sys.executable, "-m", "torch.distributed.run", *options, "-m", __spec__.name]
        os.execv(sys.executable, [*launch, *sys.argv[1:]])
    dist.init_process_group("gloo")
    bare_loop(folder)


def bare_loop(folder):
    task = Task(folder)
    ddp = torch.nn.parallel.DistributedDataParallel(task, **DDP_OPTIONS)
    for _ in steps(task, ddp, task.optimizer(), InMemory(folder, task.rows)):
        pass


def bare_under_ray_train(folder):
    """torchrun's loop, so that all that differs is Ray's presence."""
    import ray.train.torch

    ray.init(address="local", num_cpus=WORKERS, include_dashboard=False)
    ray.train.torch.TorchTrainer(
        lambda: bare_loop(folder),
        scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
        run_config=ray.train.RunConfig(storage_path=str(folder / "bare-ray-train")),
    ).fit()


def ray_train_worker(folder):
    """It reports only with its checkpoints, which are uploaded in the background."""
    import ray.train.torch

    task, shard = Task(folder), ray.train.get_dataset_shard("train")
    epoch = shard.iter_torch_batches(
        batch_size=task.rows, drop_last=True, local_shuffle_buffer_size=4096, prefetch_batches=4
    )
    batches = (batch["data"] for _ in itertools.count() for batch in epoch)
    ddp = ray.train.torch.prepare_model(task, parallel_strategy_kwargs=dict(DDP_OPTIONS))
    optimizer = task.optimizer()
    for step, loss in steps(task, ddp, optimizer, batches):
        if step % task.config.checkpoint.every == 0:
            checkpoint = None
            if dist.get_rank() == 0:
                checkpoint = ray.train.Checkpoint(path := tempfile.mkdtemp())
                torch.save((task.state_dict(), optimizer.state_dict()), f"{path}/state.pt")
            mode = ray.train.CheckpointUploadMode.ASYNC
            ray.train.report({"loss": loss.item()}, checkpoint, checkpoint_upload_mode=mode)


def under_ray_train(folder):
    import ray.data
    import ray.train.torch

    # Ray Data's tasks would wait for ever if the workers held every CPU.
    ray.init(address="local", num_cpus=2 * WORKERS, include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    parts = np.array_split(np.load(folder / "tokens.npy"), WORKERS)
    ray.train.torch.TorchTrainer(
        lambda: ray_train_worker(folder),
        datasets={"train": ray.data.from_numpy(parts).materialize()},
        scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
        run_config=ray.train.RunConfig(storage_path=str(folder / "ray-train")),
    ).fit()


def under_lightning(folder):
    import lightning
    from lightning.pytorch import callbacks, loggers, strategies

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.task = Task(folder)

        def training_step(self, tokens):
            loss = self.task(tokens)
            if (self.global_step + 1) % LOG_EVERY == 0:
                self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = self.task.optimizer()
            return [optimizer], [{"scheduler": self.task.schedule(optimizer), "interval": "step"}]

    config = (module := Module()).task.config
    lightning.Trainer(
        accelerator="cpu",
        devices=WORKERS,
        strategy=strategies.DDPStrategy(**DDP_OPTIONS),
        max_epochs=-1,
        gradient_clip_val=config.optim.clip,
        logger=loggers.CSVLogger(folder / "lightning"),
        log_every_n_steps=LOG_EVERY,
        callbacks=[callbacks.ModelCheckpoint(every_n_train_steps=config.checkpoint.every)],
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, InMemory(folder, module.task.rows))


PEERS = {
    "torchrun": under_torchrun,
    "ray-train": under_ray_train,
    "lightning": under_lightning,
    "bare-ray-train": bare_under_ray_train,
}

if __name__ == "__main__":
    # By the module's own name, so that Ray's workers import its functions.
    import_module(__spec__.name).PEERS[sys.argv[1]](Path(sys.argv[2]))
