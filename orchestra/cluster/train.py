"""Groups of DDP workers, on Ray Train.

When a worker dies, a callback holds Ray's controller, so the survivors live until the driver has
had one of them save. If the next group is placed alike, Ray's own retry starts it, which saves
starting a controller; otherwise that `fit()` is ended and another begins.
"""

import gc
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import ray
import ray.train
from ray import cloudpickle
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestra.cluster.base import NO_RANK, Group, Placement
from orchestra.cluster.in_process import in_thread
from orchestra.cluster.mailbox import Mailbox
from orchestra.cluster.ray_cluster import among
from orchestra.cluster.shipping import dumps, dumps_whole
from orchestra.training.messages import Beat, Command, Lost, Quit, Report, Trained

# Ray picks its Train API when it is imported, and type checkers see the older one.
train: Any = ray.train
T = TypeVar("T")
_TEARDOWN_S = 90.0  # Longer than Ray Train tries to place a group.
# Our watchdog finds a stuck rank; torch's time-out could only blame those who wait for it.
_COLLECTIVE_TIMEOUT_S = 24 * 3600


class Launcher(Group):
    """Also stands for the latest group."""

    def __init__(self, private_directory: str | None) -> None:
        name = secrets.token_hex(4)
        self._meeting_place = private_directory and f"{private_directory}/group-{name}"
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._mailbox: Any = (
            ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        )
        # Ray Train wants a place for its own notes. Checkpoints do not go there.
        self._notes = os.path.join(tempfile.gettempdir(), f"orchestra-train-{name}")
        self._placement: Placement | None = None
        self._fit: Future[Any] | None = None

    def launch(self, placement: Placement) -> Group:
        alike = placement == self._placement
        if self._release(retry=alike) and alike:
            return self
        if self._fit:  # A new mailbox is open already, and starts while the controller does.
            wait([self._fit], _TEARDOWN_S)
            ray.get(self._mailbox.open.remote())
        self._placement, self._fit = placement, in_thread(self._trainer(placement).fit)
        return self

    def attend(self, watch: Callable[[], T]) -> T:
        return watch()

    def receive(self, timeout_s: float) -> list[tuple[int, Report]]:
        error = self._fit.exception() if self._fit and self._fit.done() else None
        mail = ray.get(self._mailbox.receive.remote(timeout_s))
        reports = [(rank, report) for rank, packed in mail for report in cloudpickle.loads(packed)]
        return [*reports, (NO_RANK, Lost(str(error)))] if error else reports

    def send(self, command: Command) -> None:
        ray.get(self._mailbox.send.remote(dumps(command)))

    def close(self) -> None:
        """Ray must not be shut down under a thread that waits in it: the process would crash."""
        self._mailbox.close.remote()
        if self._fit:
            wait([self._fit], _TEARDOWN_S)
        shutil.rmtree(self._notes, ignore_errors=True)

    def _release(self, retry: bool) -> bool:
        """Wait for the controller to see that the last group has quit, and let it go on."""
        deadline = time.monotonic() + _TEARDOWN_S
        while self._fit and not self._fit.done() and time.monotonic() < deadline:
            if ray.get(self._mailbox.release.remote(retry)):
                return True
            time.sleep(0.02)
        return False

    def _trainer(self, placement: Placement) -> Any:
        on_gpu, mailbox = placement.device == "cuda", self._mailbox
        trainer: Callable[..., Any]
        if meeting_place := self._meeting_place:
            trainer = partial(DataParallelTrainer, backend_config=_NoStoreConfig())
        else:
            ray_torch = import_module("ray.train.torch")
            config = ray_torch.TorchConfig(timeout_s=_COLLECTIVE_TIMEOUT_S)
            trainer = partial(ray_torch.TorchTrainer, torch_config=config)
        return trainer(
            lambda: _work(mailbox, meeting_place),
            scaling_config=train.ScalingConfig(
                num_workers=placement.workers,
                use_gpu=on_gpu,
                resources_per_worker={"CPU": placement.cpus_per_worker, "GPU": int(on_gpu)},
                label_selector=among(placement.nodes),
            ),
            run_config=train.RunConfig(
                name=f"orchestra-{secrets.token_hex(4)}",
                storage_path=self._notes,
                failure_config=train.FailureConfig(
                    max_failures=-1, max_preemption_failures=-1, controller_failure_limit=0
                ),
                callbacks=[_HoldTeardown(mailbox)],
                # Ray's choice would end the survivors before they could save.
                worker_runtime_env={"env_vars": {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}}
                if on_gpu
                else None,
            ),
        )


class _NoStore(Backend):
    share_cuda_visible_devices = True


class _NoStoreConfig(BackendConfig):
    """torch's TCP store listens on every interface, so a private group meets through a file.

    Neither the driver nor Ray's controller then has to import torch, which takes seconds.
    """

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoStore


class _HoldTeardown(train.UserCallback):  # type: ignore[misc]
    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        lost = {rank: cloudpickle.dumps([Lost(str(e))]) for rank, e in worker_exceptions.items()}
        if not ray.get(self._mailbox.hold.remote(lost)):
            raise RuntimeError("Orchestra has ended this group of workers.")


def _import_torch() -> None:
    """A quarter of the time would go to the collector, walking objects that never die."""
    gc.disable()
    try:
        import_module("torch._dynamo")  # Any optimiser imports it.
    finally:
        gc.freeze()
        gc.enable()


def _work(mailbox: Any, meeting_place: str | None) -> None:
    _import_torch()
    import torch
    import torch.distributed as dist

    from orchestra.training.loop import work

    context, group, seen = train.get_context(), ray.get(mailbox.join.remote()), 0
    rank, workers = context.get_world_rank(), context.get_world_size()
    device = import_module("ray.train.torch").get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)

    def meet() -> None:
        if meeting_place:
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                f"file://{meeting_place}-{group}",
                timedelta(seconds=_COLLECTIVE_TIMEOUT_S),
                workers,
                rank,
            )

    def exchange(reports: list[Report]) -> list[Command]:
        nonlocal seen
        packed: Any = dumps_whole(reports)
        urgent = not all(isinstance(report, Beat | Trained) for report in reports)
        if urgent:
            # Through the object store. An object dies with its worker, so the mailbox must have
            # its value before this call returns.
            packed = ray.put(packed)
        commands = ray.get(mailbox.exchange.remote(group, rank, packed, seen, urgent))
        if commands is None:
            return [Quit()]
        seen += len(commands)
        return list(map(cloudpickle.loads, commands))

    node = ray.get_runtime_context().get_node_id()
    # A worker that is stuck in a collective can leave only with its process.
    work(rank, workers, device, node, exchange, meet, on_quit=lambda: os._exit(1))
