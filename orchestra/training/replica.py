"""One rank's copy of the model, and its share of the data."""

import gc
from collections.abc import Generator
from contextlib import closing
from functools import partial, reduce
from itertools import accumulate

import torch

from orchestra.blocks.loader import Reader, held_out_batches, order_of, training_batches
from orchestra.blocks.manifest import Manifest
from orchestra.blocks.order import share as share_of
from orchestra.contract.workload import Workload, Wrapper
from orchestra.training.channel import DriverChannel
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.evaluation import measure, measure_source
from orchestra.training.feed import Share, prefetch
from orchestra.training.flops import peak_rows_per_s
from orchestra.training.forward import build_model, make_forward
from orchestra.training.messages import Built, Measured, Notice, Plan, Stage, merged
from orchestra.training.optimizer import build_optimizer
from orchestra.training.recorder import Meter, Recorder, tokens_in_a_row
from orchestra.training.saver import Saver
from orchestra.training.state import TrainingState
from orchestra.training.step import Stepper
from orchestra.training.tuning import configure_torch, tune_process
from orchestra.training.weights import initialize


class Replica:
    def __init__(
        self, plan: Plan, channel: DriverChannel, workers: int, device: torch.device
    ) -> None:
        self._plan, self._channel, self._workers, self.device = plan, channel, workers, device
        config, manifest = plan.workload.config, Manifest.read(plan.blocks)
        self.held_out_rows = manifest.dataset.rows["valid"]
        self._manifest, self._train = manifest, Reader(manifest, "train", channel.tick)
        self._order = order_of(manifest, config, self._train)
        self._valid = Reader(manifest, "valid", channel.tick)

        configure_torch(plan)
        tune_process(plan, device)
        peak = peak_rows_per_s(plan, self._train, workers, device)
        if device.type == "cuda":  # Without Ray, this process has had other work.
            gc.collect()
            torch.cuda.reset_peak_memory_stats(device)
        self.state = state = _starting_state(plan, channel, device)
        forward = make_forward(plan.workload, device, plan.precision, plan.compile)
        self._stepper = Stepper(state, forward, plan, channel, workers, device)
        self.saver = channel.rescuable = Saver(state, plan, channel)
        channel.step = state.step

        length = config.data.length or tokens_in_a_row(manifest.dataset)
        if isinstance(plan.workload, Wrapper):  # Its rows may be mostly padding.
            length = None
        meter = Meter(state.step, config.train.batch_size, length, peak)
        self.recorder = Recorder(state, plan, channel, meter, self._order.steps_per_epoch)
        channel.send(Built(sum(p.numel() for p in state.model.parameters() if p.requires_grad)))

    def shares(self, steps: range) -> Generator[Share]:
        slots = share_of(self._order.batch_size, self._channel.rank, self._workers)
        chunks = training_batches(self._train, self._order, steps, slots[: self._plan.sampled_rows])
        return prefetch(chunks, self.device, to_device=True)

    def learn_from(self, share: Share) -> None:
        self._channel.rows = share.ids
        self._stepper.run(share, self._order.epoch(self.state.step + 1), self.recorder.record)
        self._channel.rows = None

    def evaluate(self) -> Measured:
        workload, manifest = self._plan.workload, self._manifest
        sizes = manifest.source_rows("valid")
        parts = [
            measure_source(workload, manifest, index, partial(self._measure, end - size, size))
            for index, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True))
            if size
        ]
        measured = reduce(merged, parts or [self._measure(0, self.held_out_rows, workload)])
        self._channel.rows = None
        self.state.buffers.restore()
        self.recorder.note_memory()
        return measured

    def _measure(self, first: int, rows: int, workload: Workload) -> Measured:
        plan, channel, state, device = self._plan, self._channel, self.state, self.device

        def before_batch(share: Share) -> None:
            channel.rows = share.ids
            channel.proceed(Stage.EVALUATE)

        channel.proceed(Stage.EVALUATE)
        limit, size = plan.workload.config.eval.max_rows, plan.eval_micro_batch_size
        chunks = held_out_batches(
            self._valid, rows, limit, channel.rank, self._workers, size, first
        )
        forward = make_forward(plan.workload, device, plan.precision)
        with closing(prefetch(chunks, device)) as shares:
            return measure(workload, state.model, forward, shares, state.step, device, before_batch)


def _starting_state(plan: Plan, channel: DriverChannel, device: torch.device) -> TrainingState:
    model = build_model(plan.workload, device).train()
    if isinstance(plan.workload, Wrapper) and not plan.checkpoint:
        plan.workload.initialize(model)
    elif plan.initial_weights:
        notice = initialize(model, plan.workload, Checkpoint(plan.initial_weights))
        if notice and channel.rank == 0:
            channel.send(Notice(notice))
    state = TrainingState(model, build_optimizer(plan.workload, model), device)
    if plan.checkpoint:
        state.restore(Checkpoint(plan.checkpoint))
    elif plan.initial_weights and plan.workload.config.run.init_optimizer:
        state.take_optimizer(Checkpoint(plan.initial_weights))
    return state
