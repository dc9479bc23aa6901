"""Training time to the held-out loss of `markov_5`: `genome-llama` beside the Hugging Face Trainer.

python -m benchmarks.to_loss chr20.fa

Both train the same sizes on the same rows, at a constant rate after 30 steps of warm-up, and each
at three rates. The Trainer has stock Llama and AdamW. Evaluations and the start are not timed.
"""

import logging
import math
import sys
import tempfile
import time

import numpy as np
import torch

import orchestra
from orchestra.blocks.loader import Reader, held_out_batches
from orchestra.blocks.manifest import Manifest
from orchestra.runs.settings import configure
from orchestra.storage import Location
from orchestra.workloads.genome import Genome
from orchestra.workloads.genome.layers import is_base
from tests.support import journal

RATES = {"Orchestra": (1e-2, 3e-3, 2e-2), "Trainer": (3e-3, 1e-3, 1e-2)}
ON_CPUS = {"model.width": 64, "model.layers": 2, "data.length": 256, "train.batch_size": 16}
ON_A_GPU = {"model.width": 256, "model.layers": 4, "data.length": 1024, "train.batch_size": 32}
COMMON = {
    "train.steps": 2000,
    "train.compile": False,
    "optim.warmup": 30,
    "optim.schedule": "constant",
    "eval.every": 50,
    "eval.max_rows": 512,
    "cluster.address": "none",
}


class UntilMarkov(Genome):
    def after_evaluation(self, step, metrics):
        return metrics["loss"] <= metrics["baselines"]["markov_5"]


def ours(settings, rate):
    """Seconds and steps, and the loss to reach."""
    run = orchestra.pretrain(
        "genome-llama", settings | {"workload": f"{__name__}:UntilMarkov", "optim.lr": rate}
    )
    valid, records = run.summary["valid"], journal(run.path, "metrics", split="train")
    steps = np.diff([0, *(record["step"] for record in records)])
    taken = sum(steps * settings["train.batch_size"] / [one["rows_per_s"] for one in records])
    target = valid["baselines"]["markov_5"]
    return taken if valid["loss"] <= target else math.inf, valid["step"], target


def trainer(settings, rate, target):
    import transformers

    prepared, workload = (
        orchestra.prepare("genome-llama", settings),
        configure("genome-llama", settings),
    )
    workload.dataset, manifest = prepared.dataset, Manifest.read(Location(prepared.path))

    def rows(split, limit):
        count = prepared.dataset.rows[split]
        batches = held_out_batches(Reader(manifest, split), count, limit, 0, 1, 4096)
        tokens = torch.cat(
            [torch.tensor(one.columns["tokens"]) for some in batches for one in some]
        ).long()
        return [
            {"input_ids": row, "labels": row.masked_fill(~is_base(row), -100)} for row in tokens
        ]

    config, optim, on_gpu = (
        workload.export_config(),
        workload.config.optim,
        torch.cuda.is_available(),
    )
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config, use_cache=False))
    arguments = transformers.TrainingArguments(
        output_dir=settings["run.storage"],
        per_device_train_batch_size=settings["train.batch_size"],
        per_device_eval_batch_size=settings["train.batch_size"],
        max_steps=settings["train.steps"],
        learning_rate=rate,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=settings["optim.warmup"],
        weight_decay=optim.weight_decay,
        adam_beta2=optim.betas[1],
        bf16=on_gpu and torch.cuda.is_bf16_supported(False),
        dataloader_pin_memory=on_gpu,
        eval_strategy="steps",
        eval_steps=settings["eval.every"],
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )

    class Clock(transformers.TrainerCallback):
        taken, has_reached = 0.0, False

        def on_train_begin(self, *_, **__):
            self.since = time.perf_counter()

        def on_evaluate(self, arguments, state, control, metrics, **_):
            self.taken += time.perf_counter() - self.since - metrics["eval_runtime"]
            self.has_reached = metrics["eval_loss"] <= target
            control.should_training_stop |= self.has_reached
            self.since = time.perf_counter()

    data = {
        "train_dataset": rows("train", 200_000),
        "eval_dataset": rows("valid", settings["eval.max_rows"]),
    }
    training = transformers.Trainer(model, arguments, callbacks=[clock := Clock()], **data)
    training.remove_callback(transformers.PrinterCallback)
    steps = training.train().global_step
    return clock.taken if clock.has_reached else math.inf, steps


def compare(genome, changes):
    """Each side's least seconds, and the loss. A rate gets no more steps than the best so far."""
    least, target = {}, None
    with tempfile.TemporaryDirectory() as storage:
        for side, rates in RATES.items():
            settings = COMMON | changes | {"data.path": genome, "run.storage": storage}
            for rate in rates:
                if side == "Orchestra":
                    taken, steps, target = ours(settings, rate)
                else:
                    taken, steps = trainer(settings, rate, target)
                print(f"{side} at {rate:g}: {taken:.1f} s, {steps:,} steps", flush=True)
                least[side], settings["train.steps"] = min(taken, least.get(side, math.inf)), steps
    return *least.values(), target


def main():
    logging.getLogger("orchestra").addHandler(logging.NullHandler())
    own, theirs, target = compare(sys.argv[1], ON_A_GPU if torch.cuda.is_available() else ON_CPUS)
    print(f"To a loss of {target:.4f}, in {own / theirs:.2f} of the Trainer's time.")


if __name__ == "__main__":
    main()
