"""The training loop: step, save, evaluate."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext

import torch

from orchestra.blocks.loader import Reader, held_out_batches, training_batches, training_order
from orchestra.blocks.manifest import Manifest
from orchestra.blocks.order import share as share_of
from orchestra.errors import TrainingError
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.evaluation import measure
from orchestra.training.feed import Share, prefetch
from orchestra.training.flops import peak_rows_per_s
from orchestra.training.forward import build_model, make_forward
from orchestra.training.guards import NON_FINITE, SPIKE
from orchestra.training.link import Link
from orchestra.training.messages import (
    Built,
    Evaluated,
    Notice,
    Plan,
    Stage,
    Trained,
    UpdateSkipped,
)
from orchestra.training.meter import DATA_WAIT, SAVE_WAIT, Meter, tokens_in_a_row
from orchestra.training.odometer import Odometer
from orchestra.training.optimizer import build_optimizer
from orchestra.training.saver import Saver
from orchestra.training.state import TrainingState
from orchestra.training.step import Outcome, Stepper
from orchestra.training.tracing import traced
from orchestra.training.tuning import tune_process
from orchestra.training.weights import initialize

_LONG_STREAK = 10


class Loop:
    def __init__(self, plan: Plan, link: Link, workers: int, device: torch.device) -> None:
        self.current: Share | None = None
        """The rows in hand, for the report of an error."""
        self._plan, self._link, self._workers, self._device = plan, link, workers, device
        self._config = plan.workload.config
        self._manifest = Manifest.read(plan.blocks)
        self._order = training_order(
            self._manifest, self._config.run.seed, self._config.train.batch_size
        )
        self._valid = Reader(self._manifest, "valid", link.tick)
        self._train = Reader(self._manifest, "train", link.tick)
        _configure_torch(plan)
        tune_process(plan, device)
        peak = peak_rows_per_s(plan, self._train, workers, device)
        model = build_model(plan.workload, device).train()
        if plan.initial_weights:
            notice = initialize(model, plan.workload, Checkpoint(plan.initial_weights))
            if notice and link.rank == 0:
                link.send(Notice(notice))
        self._state = TrainingState(model, build_optimizer(plan.workload, model), device)
        if plan.checkpoint:
            self._state.restore(Checkpoint(plan.checkpoint))
        forward = make_forward(plan.workload, device, plan.precision, plan.compile)
        self._stepper = Stepper(self._state, forward, plan, link, workers, device)
        self._saver = link.rescuable = Saver(self._state, plan, link)
        link.step = self._state.step
        length = self._config.data.length or tokens_in_a_row(self._manifest.dataset)
        self._meter = Meter(link.step, self._order.batch_size, length, peak)
        link.send(Built(sum(p.numel() for p in model.parameters() if p.requires_grad)))

    def run(self) -> None:
        state, link = self._state, self._link
        if state.step == self._plan.steps:
            self._require_learning()
        if state.step > self._plan.evaluated_step and self._save_and_evaluate():
            return
        steps = range(state.step + 1, self._plan.steps + 1)
        slots = share_of(self._order.batch_size, link.rank, self._workers)
        chunks = training_batches(self._train, self._order, steps, slots)
        profiled = self._profiled(steps)
        with (
            closing(prefetch(chunks, self._device, to_device=True)) as shares,
            closing(Odometer(self._plan.run)) as odometer,
        ):
            for step in steps:
                with self._trace(step) if step in profiled else nullcontext():
                    self._step(step, shares, odometer)
                self._require_learning()
                if self._save_and_evaluate():
                    return

    def _step(self, step: int, shares: Iterator[Share], odometer: Odometer) -> None:
        self._link.proceed(Stage.DATA)
        with self._meter.waiting(DATA_WAIT):
            self.current = next(shares)
        self._stepper.run(self.current, self._order.epoch(step), self._record)
        self.current = None
        self._link.completed(step)
        if self._link.rank == 0:
            odometer.set(step)

    def _profiled(self, steps: range) -> set[int]:
        chosen = set(self._config.log.profile)
        if self._link.rank == 0 and (late := sorted(step for step in chosen if step >= steps.stop)):
            self._link.send(
                Notice(f"log.profile has {late}, but the run ends at step {self._plan.steps}.")
            )
        return chosen

    def _trace(self, step: int) -> AbstractContextManager[None]:
        return traced(self._plan.run, step, self._link, self._device)

    def _require_learning(self) -> None:
        step, guards = self._state.step, self._state.guards
        if guards.non_finite_streak >= _LONG_STREAK:
            raise TrainingError(
                f"The loss or gradient was not finite in {guards.non_finite_streak} steps in a "
                f"row, up to step {step}; events.jsonl lists their rows. Resume with "
                "train.precision=fp32, or start a new run with a lower optim.lr or mended data."
            )
        if guards.no_target_streak == min(_LONG_STREAK, self._plan.steps) and self._link.rank == 0:
            self._link.send(
                Notice(
                    f"The {guards.no_target_streak} batches up to step {step} had no target, so "
                    "they changed no weight. Check the data, and the count that is given to Mean."
                )
            )

    def _save_and_evaluate(self) -> bool:
        """Do what is due after this step. True if the driver then ends the run."""
        step, every = self._state.step, self._config.eval.every
        has_valid = self._manifest.dataset.rows["valid"] > 0
        milestone = step == self._plan.steps or bool(has_valid and every and step % every == 0)
        if self._link.rank == 0 and (milestone or self._saver.is_due()):
            with self._meter.waiting(SAVE_WAIT):
                self._saver.save()
                if milestone:  # Whatever the evaluation does, this step is safe.
                    self._saver.wait()
        if not milestone:
            return False
        self._evaluate()
        verdict = self._link.expect(Evaluated)
        self._meter.restart(step)
        return verdict.end_run

    def _evaluate(self) -> None:
        plan, state, link = self._plan, self._state, self._link

        def before_batch(share: Share) -> None:
            self.current = share
            link.proceed(Stage.EVALUATE)

        link.proceed(Stage.EVALUATE)
        rows, limit = self._manifest.dataset.rows["valid"], self._config.eval.max_rows
        chunks = held_out_batches(
            self._valid, rows, limit, link.rank, self._workers, plan.eval_micro_batch_size
        )
        forward = make_forward(plan.workload, self._device, plan.precision)
        with closing(prefetch(chunks, self._device)) as shares:
            link.send(
                measure(
                    plan.workload,
                    state.model,
                    forward,
                    shares,
                    state.step,
                    self._device,
                    before_batch,
                )
            )
        self.current = None
        state.buffers.restore()

    def _record(self, outcome: Outcome) -> None:
        step, leader = self._state.step, self._link.rank == 0
        if leader and outcome.skipped in (NON_FINITE, SPIKE):
            self._link.send(UpdateSkipped(step, outcome.skipped))
        if step % self._config.log.every and step != self._plan.steps:
            return
        record = {
            "step": step,
            "split": "train",
            "loss": outcome.loss if math.isfinite(outcome.loss) else None,
            "time": time.time(),
            "lr": outcome.lr,
            "grad_norm": outcome.grad_norm if math.isfinite(outcome.grad_norm) else None,
            "epoch": step / self._order.steps_per_epoch,
            **self._meter.read(step),
        }
        if outcome.skipped:
            record["skipped"] = outcome.skipped
        self._state.records.append(record)
        if leader:
            self._link.send(Trained(record), urgent=False)


def _configure_torch(plan: Plan) -> None:
    torch.set_num_threads(plan.threads)
    if plan.workload.config.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
