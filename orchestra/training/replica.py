"""One rank's copy of the model, and its share of the data."""

import gc
from collections.abc import Generator
from contextlib import closing

import torch

from orchestra.blocks.loader import Reader, held_out_batches, training_batches, training_order
from orchestra.blocks.manifest import Manifest
from orchestra.blocks.order import share as share_of
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.evaluation import measure
from orchestra.training.feed import Share, prefetch
from orchestra.training.flops import peak_rows_per_s
from orchestra.training.forward import build_model, make_forward
from orchestra.training.link import Link
from orchestra.training.messages import Built, Measured, Notice, Plan, Stage
from orchestra.training.meter import Meter, tokens_in_a_row
from orchestra.training.optimizer import build_optimizer
from orchestra.training.recorder import Recorder
from orchestra.training.saver import Saver
from orchestra.training.state import TrainingState
from orchestra.training.step import Stepper
from orchestra.training.tuning import configure_torch, tune_process
from orchestra.training.weights import initialize


class Replica:
    def __init__(self, plan: Plan, link: Link, workers: int, device: torch.device) -> None:
        self._plan, self._link, self._workers, self.device = plan, link, workers, device
        config, manifest = plan.workload.config, Manifest.read(plan.blocks)
        self.held_out_rows = manifest.dataset.rows["valid"]
        self._order = training_order(manifest, config.run.seed, config.train.batch_size)
        self._train = Reader(manifest, "train", link.tick)
        self._valid = Reader(manifest, "valid", link.tick)

        configure_torch(plan)
        tune_process(plan, device)
        peak = peak_rows_per_s(plan, self._train, workers, device)
        if device.type == "cuda":  # Without Ray, this process has had other work.
            gc.collect()
            torch.cuda.reset_peak_memory_stats(device)
        self.state = state = _starting_state(plan, link, device)
        forward = make_forward(plan.workload, device, plan.precision, plan.compile)
        self._stepper = Stepper(state, forward, plan, link, workers, device)
        self.saver = link.rescuable = Saver(state, plan, link)
        link.step = state.step

        length = config.data.length or tokens_in_a_row(manifest.dataset)
        meter = Meter(state.step, config.train.batch_size, length, peak)
        self.recorder = Recorder(state, plan, link, meter, self._order.steps_per_epoch)
        link.send(Built(sum(p.numel() for p in state.model.parameters() if p.requires_grad)))

    def shares(self, steps: range) -> Generator[Share]:
        slots = share_of(self._order.batch_size, self._link.rank, self._workers)
        chunks = training_batches(self._train, self._order, steps, slots[: self._plan.sampled_rows])
        return prefetch(chunks, self.device, to_device=True)

    def learn_from(self, share: Share) -> None:
        self._link.rows = share.ids
        self._stepper.run(share, self._order.epoch(self.state.step + 1), self.recorder.record)
        self._link.rows = None

    def evaluate(self) -> Measured:
        plan, link, state, device = self._plan, self._link, self.state, self.device

        def before_batch(share: Share) -> None:
            link.rows = share.ids
            link.proceed(Stage.EVALUATE)

        link.proceed(Stage.EVALUATE)
        limit, size = plan.workload.config.eval.max_rows, plan.eval_micro_batch_size
        chunks = held_out_batches(
            self._valid, self.held_out_rows, limit, link.rank, self._workers, size
        )
        forward = make_forward(plan.workload, device, plan.precision)
        with closing(prefetch(chunks, device)) as shares:
            measured = measure(
                plan.workload, state.model, forward, shares, state.step, device, before_batch
            )
        link.rows = None
        state.buffers.restore()
        self.recorder.note_memory()
        return measured


def _starting_state(plan: Plan, link: Link, device: torch.device) -> TrainingState:
    model = build_model(plan.workload, device).train()
    if plan.initial_weights:
        notice = initialize(model, plan.workload, Checkpoint(plan.initial_weights))
        if notice and link.rank == 0:
            link.send(Notice(notice))
    state = TrainingState(model, build_optimizer(plan.workload, model), device)
    if plan.checkpoint:
        state.restore(Checkpoint(plan.checkpoint))
    return state
