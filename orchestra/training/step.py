"""One step: the gradient of the whole batch, confirmed by every rank, and then the update."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from orchestra.blocks.order import derive_key
from orchestra.contract.batch import Batch
from orchestra.errors import ConfigError
from orchestra.training.channel import DriverChannel
from orchestra.training.feed import Share
from orchestra.training.forward import Forward, reseed, where
from orchestra.training.guards import power_of_two
from orchestra.training.messages import Plan, Stage
from orchestra.training.schedule import rate_multiplier
from orchestra.training.state import TrainingState

_DROPOUT_STREAM, _DATA_STREAM = 1, 2
_TALLY_SIZE = 5
# Older torch has one switch for this and for the first broadcast, which `Stepper` makes anyway.
_NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers": False
}


class PeerLostError(RuntimeError):
    """An all-reduce ended without every rank's part."""


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    lr: float
    skipped: str | None


class HostReader:
    """Reads a few numbers from the device, and lets other threads use it while it waits.

    `tolist` copies to pageable memory, which holds up their CUDA calls, on any stream.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self._pinned = None
        if device.type == "cuda":
            self._pinned = torch.empty(size, dtype=torch.float64, pin_memory=True)
            self._copied = torch.cuda.Event()

    def read(self, values: torch.Tensor) -> list[float]:
        if self._pinned is None:
            return values.tolist()
        self._pinned.copy_(values, non_blocking=True)
        self._copied.record()
        self._copied.synchronize()
        return self._pinned.tolist()


class _StepModule(torch.nn.Module):
    """What DDP wraps, so that no way of calling the model can bypass the all-reduce."""

    def __init__(
        self,
        model: torch.nn.Module,
        forward: Forward,
        device: torch.device,
        on_backward_done: Callable[[], None],
    ) -> None:
        super().__init__()
        # Always in the graph, so that a rank with no target still joins the all-reduce.
        self.anchor = torch.nn.Parameter(torch.zeros((), device=device))
        self.model = model
        self._forward, self._on_backward_done = forward, on_backward_done

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, bool]:
        # Made first, so autograd reaches it last: from then on this rank only waits.
        zero = self.anchor * 0
        zero.register_hook(lambda _: self._on_backward_done())
        loss = self._forward(self.model, batch)["loss"].arrays
        total, count = (torch.as_tensor(loss[n]).to(zero.device, non_blocking=True) for n in loss)
        return total.float() + zero, count.detach(), total.requires_grad


class Stepper:
    def __init__(
        self,
        state: TrainingState,
        forward: Forward,
        plan: Plan,
        channel: DriverChannel,
        workers: int,
        device: torch.device,
    ) -> None:
        self._state, self._plan, self._channel = state, plan, channel
        self._workers, self._device = workers, device
        self._config = plan.workload.config
        self._parameters = [p for p in state.model.parameters() if p.requires_grad]
        self._module: torch.nn.Module = _StepModule(
            state.model, forward, device, lambda: channel.mark(Stage.WAIT)
        )
        if workers > 1:
            # Looking for unused parameters also stops DDP from laying its buckets out anew after
            # the first step, which would make a resumed run add in another order.
            self._module = DistributedDataParallel(
                self._module,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
                **_NO_BUFFER_SYNC,
            )
            state.buffers.take_from_rank_zero()
            state.buffers.keep()
        self._host = HostReader(_TALLY_SIZE, device)
        widest = max(math.prod(shape) for shape in plan.workload.dataset.shapes.values())
        self._first_nominal = power_of_two(self._config.train.batch_size * widest)

    def run(self, share: Share, epoch: int, finish: Callable[[Outcome], None]) -> Outcome:
        """Make the next step. `finish` is called as part of the change of state."""
        state, started = self._state, time.perf_counter()
        step, scaled = state.step + 1, self._plan.precision == "fp16"
        nominal = state.guards.nominal_count or self._first_nominal
        weight = (state.guards.loss_scale if scaled else 1.0) / nominal
        tally = self._accumulate(share, step, epoch, weight)
        total, count, connected, raw_norm = self._confirm(tally, step)
        if count and not connected:
            raise ConfigError(
                f"The loss from {where(self._plan.workload.step)} has no gradient. "
                "Give Mean a tensor that is not detached, and do not call .item() on it."
            )
        # DDP averaged over ranks, and the loss was over the nominal count.
        correction = self._workers / (weight * count) if count else math.nan
        loss, norm = total / count if count else math.nan, raw_norm * correction
        lr = self._set_rate(step)
        with state.advancing():
            skipped = state.guards.reason_to_skip(
                count, loss, norm, scaled, self._config.optim.skip_spikes
            )
            if skipped:
                state.buffers.restore()
            else:
                self._update(correction, norm)
                state.buffers.keep()
            state.step = step
            state.train_seconds += time.perf_counter() - started
            finish(outcome := Outcome(loss, norm, lr, skipped))
        return outcome

    def _accumulate(self, share: Share, step: int, epoch: int, weight: float) -> torch.Tensor:
        """Backpropagate this rank's rows. Only the last micro-batch is all-reduced."""
        seed, size, rows = self._config.run.seed, self._plan.micro_batch_size, len(share.ids)
        reseed(derive_key(seed, _DROPOUT_STREAM, step, self._channel.rank), self._device)
        key = derive_key(seed, _DATA_STREAM, epoch)
        for parameter in self._parameters:
            parameter.grad = None
        tally = torch.zeros(_TALLY_SIZE, dtype=torch.float64, device=self._device)
        totals, counts, with_gradient, _, _ = tally.unbind()
        for start in range(0, rows, size):
            self._channel.proceed(Stage.COMPUTE)
            batch = share.batch(self._device, step, True, key, slice(start, start + size))
            ddp = self._module if isinstance(self._module, DistributedDataParallel) else None
            with ddp.no_sync() if ddp and start + size < rows else nullcontext():
                total, count, connected = self._module(batch)
                (total * weight).backward()
            totals += total.detach()
            counts += count
            with_gradient += connected
        return tally

    def _confirm(self, tally: torch.Tensor, step: int) -> list[float]:
        """The step's one synchronisation. Nothing advances unless every rank has confirmed it.

        Each sends the step's number, since an aborted all-reduce may add an earlier step's values.
        """
        # Rank 0's norm serves all, so unlike devices cannot round to different decisions.
        if self._channel.rank == 0:
            tally[-2] = torch.nn.utils.get_total_norm(self._gradients())
        tally[-1].fill_(step)
        if self._workers > 1:
            self._state.buffers.take_from_rank_zero()
            dist.all_reduce(tally)
        *values, numbers = self._host.read(tally)
        if (present := numbers / step) != self._workers:
            raise PeerLostError(f"{present:g} of {self._workers} ranks completed the all-reduce")
        self._channel.mark(Stage.COMPUTE)
        return values

    def _set_rate(self, step: int) -> float:
        multiplier = self._plan.workload.schedule(step)
        if multiplier is None:
            multiplier = rate_multiplier(
                self._config.optim, self._plan.decay_steps, step, self._plan.decay_from
            )
        groups = self._state.optimizer.param_groups
        for group in groups:
            group["lr"] = group["peak_lr"] * multiplier
        return float(groups[0]["lr"])

    def _update(self, correction: float, norm: float) -> None:
        clip = self._config.optim.clip
        factor = correction * (min(1.0, clip / (norm + 1e-6)) if clip else 1.0)
        if gradients := self._gradients():
            torch._foreach_mul_(gradients, factor)
        self._state.optimizer.step()

    def _gradients(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]
