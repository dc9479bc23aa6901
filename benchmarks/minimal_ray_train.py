"""The least that Ray Train needs for one step on two workers. It notes the time in a file."""

import sys
import time
from pathlib import Path

import ray.train.torch
import torch


def work(config):
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 8)).square().mean().backward()
    optimizer.step()
    if ray.train.get_context().get_world_rank() == 0:
        Path(config["file"]).write_text(str(time.time()))


if __name__ == "__main__":
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    ray.train.torch.TorchTrainer(
        work,
        train_loop_config={"file": sys.argv[1]},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
    ).fit()
