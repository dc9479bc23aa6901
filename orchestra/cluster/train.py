"""Hosts that each reserve a device: the workers of a Ray Train group.

When one dies, a callback holds Ray's controller, so the others live while one of them saves. If
the next attempt is placed alike, Ray then replaces just that one; otherwise the group is ended.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orchestra.cluster.base import Placement, StartError, among, in_thread
from orchestra.cluster.fork_server import ForkServer
from orchestra.cluster.host import serve
from orchestra.cluster.hosts import Host, Hosts
from orchestra.cluster.mailbox import DRIVER, Broken, Close

# Ray picks its Train API when it is imported, and type checkers see the older one.
train: Any = ray.train
_FINISH_S = 3.0
_MOST_BREAKS = 3
_TEARDOWN_S = 90.0  # Longer than Ray Train tries to place a group.


class TrainGroup:
    def __init__(self, hosts: Hosts, placement: Placement, size: int, private: bool) -> None:
        self.size = size
        self.nodes = placement.nodes
        """Where its workers are; until they have started, where they may be."""
        self._hosts, self._placement = hosts, placement
        self._name = f"orchestra-{secrets.token_hex(6)}"
        self._members: dict[int, Host] = {}
        self._reservation: Any = None
        self._breaks: list[str] = []
        """Ray's errors since the group was last ready."""
        self._started = self._held = self._ended = False
        # Ray Train wants a place for its own notes. Checkpoints do not go there.
        self._notes = os.path.join(tempfile.gettempdir(), self._name)
        hosts.groups[self._name] = self._hear
        self._fit: Future[Any] = in_thread(self._trainer(private).fit)
        self._fit.add_done_callback(self._fitted)

    def suits(self, placement: Placement) -> bool:
        mine = self._placement
        alike = (mine.device, mine.cpus_per_worker) == (placement.device, placement.cpus_per_worker)
        over = self._hosts.failure or (self._started and self._fit.done())
        fits = self.nodes <= placement.nodes and self.size >= placement.workers
        return alike and fits and not over

    def idle_hosts(self, timeout_s: float) -> list[Host] | None:
        """All of them, by rank, once each is there and has no job."""
        with self._hosts.changed:
            self._hosts.changed.wait_for(
                lambda: self._held or self._is_ready() or self._fit.done(), timeout_s
            )
            held, self._held = self._held, False
            if self._is_ready():
                self._breaks = []
                return [self._members[rank] for rank in range(self.size)]
        if len(self._breaks) > _MOST_BREAKS:
            raise StartError(self._breaks[-1])
        if held:
            self._hosts.post([(self._name, True)])
        elif self._fit.done() and not self._started:
            raise StartError(self._fit.exception())
        return None

    def end(self) -> None:
        """Its devices are free at once, whatever Ray's controller is doing."""
        with self._hosts.changed:
            self._ended = True
            self._hosts.lose(list(self._members.values()), "its group was ended")
        self._hosts.post([(self._name, False)])
        self._unreserve()

    def finish(self) -> None:
        """As `end`, but a sound group is let return, so that Ray logs no errors."""
        members = list(self._members.values())
        if self._started and not any(host.loss for host in members):
            self._hosts.post((host.name, Close()) for host in members)
            wait([self._fit], _FINISH_S)
        self.end()

    def join(self) -> None:
        """Ray must not be shut down under a thread that waits in it: the process would crash."""
        wait([self._fit], _TEARDOWN_S)
        shutil.rmtree(self._notes, ignore_errors=True)

    def _is_ready(self) -> bool:
        return sum(map(self._hosts.is_idle, self._members.values())) == self.size

    def _hear(self, news: Host | Broken) -> None:
        if isinstance(news, Broken):
            self._held = True
            self._breaks.append(next(iter(news.errors.values())))
            for rank in news.errors.keys() & self._members.keys():
                self._hosts.lose([self._members[rank]], news.errors[rank])
            return
        hello = news.hello.result()
        if replaced := self._members.get(hello.rank):
            self._hosts.lose([replaced], "Ray has replaced it")
        self._members[hello.rank], self._reservation = news, hello.reservation
        if len(self._members) == self.size:
            self._started, self.nodes = True, frozenset(one.node for one in self._members.values())
        if self._ended:
            self._unreserve()

    def _unreserve(self) -> None:
        if reservation := self._reservation:
            self._reservation = None
            ray.util.remove_placement_group(reservation)

    def _fitted(self, fit: Future[Any]) -> None:
        with self._hosts.changed:
            self._hosts.lose(list(self._members.values()), str(fit.exception()))

    def _trainer(self, private: bool) -> Any:
        placement, mailbox = self._placement, self._hosts.mailbox
        on_gpu, cpus = placement.device == "cuda", placement.cpus_per_worker
        # A private Ray's CPUs stay free for Ray Data. A worker must reserve something.
        reserved = {"CPU": 0, "memory": 1 << 20} if private else {"CPU": cpus}
        work = partial(_work, mailbox, self._hosts.server, self._name)
        return _Trainer(
            lambda: work(),
            backend_config=_HostsConfig(),
            scaling_config=train.ScalingConfig(
                num_workers=self.size,
                use_gpu=on_gpu,
                resources_per_worker={**reserved, "GPU": int(on_gpu)},
                label_selector=among(placement.nodes),
            ),
            run_config=train.RunConfig(
                name=self._name,
                storage_path=self._notes,
                failure_config=train.FailureConfig(
                    max_failures=-1, max_preemption_failures=-1, controller_failure_limit=0
                ),
                callbacks=[_HoldController(mailbox, self._name)],
            ),
        )


class _Trainer(DataParallelTrainer):
    """Without three helper actors, which cost seconds to start and have nothing to do here.

    One shards datasets, one frees a reservation that ends with its controller anyway, and one asks
    the autoscaler for nodes that the driver has already checked.
    """

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        parts["scaling_policy"] = _PresentNodes(parts["scaling_policy"].scaling_config)
        return super()._initialize_and_run_controller(**parts)

    def _create_default_callbacks(self) -> list[Any]:
        idle = DatasetsCallback, PlacementGroupCleanerCallback
        kept = [one for one in super()._create_default_callbacks() if not isinstance(one, idle)]
        return [*kept, _NoDatasets()]


class _PresentNodes(FixedScalingPolicy):
    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class _Hosts(Backend):
    """The jobs form their own process groups, so no host and no controller imports torch."""

    has_replica_groups = True  # Each worker is one, so Ray replaces only those that died.


class _HostsConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _Hosts


class _HoldController(train.UserCallback):  # type: ignore[misc]
    def __init__(self, mailbox: Any, group: str) -> None:
        self._mailbox, self._group = mailbox, group

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        broken = Broken(self._group, {rank: str(e) for rank, e in worker_exceptions.items()})
        ray.get(self._mailbox.post.remote([(DRIVER, broken)]))
        if not all(ray.get(self._mailbox.take.remote(self._group))):
            raise RuntimeError("Orchestra has ended this group of workers.")


def _work(mailbox: Any, server: Callable[[str], ForkServer], group: str) -> None:
    serve(mailbox, secrets.token_hex(8), server, group, train.get_context().get_world_rank())
