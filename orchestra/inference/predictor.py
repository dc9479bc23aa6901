"""Checked nodes that run a saved model over blocks. Nothing here writes to the run."""

import secrets
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from orchestra.blocks.manifest import Manifest
from orchestra.cluster.base import Cluster, Process
from orchestra.cluster.connect import open_cluster
from orchestra.cluster.shipping import require_picklable
from orchestra.config.schema import NO_CLUSTER
from orchestra.inference.load import Saved
from orchestra.inference.settings import ANY_BATCH, with_batch_size
from orchestra.inference.sharing import shared_out
from orchestra.nodes.pool import NodePool
from orchestra.preparation.input import blocks_root, for_every_node
from orchestra.runs.progress import Progress
from orchestra.runs.record import RECORD
from orchestra.runs.stopping import StopRequest
from orchestra.runs.summary import SUMMARY
from orchestra.storage import Location
from orchestra.supervision.watchdog import Watchdog
from orchestra.training.checkpoint import Checkpoint

_MOST_BATCHES, _TASKS_PER_WORKER = 32, 4


@dataclass(frozen=True)
class Predictor:
    cluster: Cluster
    progress: Progress
    saved: Saved
    weights: Location
    pool: NodePool
    _stop: StopRequest
    batch_size: int

    def map(
        self, label: str, manifest: Manifest | None, rows: int, cut: Callable[[int], Iterable[Any]]
    ) -> Generator[Any]:
        """The result of each task, in order. `cut` makes tasks of about so many of the rows.

        If it gives no list, each task but the last has exactly so many.
        """
        from orchestra.inference.worker import Inference

        workload, size = self.saved.workload, self.batch_size
        if (placement := self.pool.place(self._stop)) is None:
            raise KeyboardInterrupt
        batches = rows // (size * placement.workers * _TASKS_PER_WORKER)
        tasks = cut(each := size * max(1, min(batches, _MOST_BATCHES)))
        count = len(tasks) if isinstance(tasks, Sized) else -(-rows // each)
        inference = Inference(
            workload,
            self.weights,
            self.saved.step or 0,
            manifest.directory if manifest else None,
            placement.device,
            placement.threads,
            self.pool.precision(workload.config.train.precision),
            size,
        )
        settings, unused = workload.config.cluster, [placement]

        def workers() -> list[Process]:
            if (placed := unused.pop() if unused else self.pool.place(self._stop)) is None:
                raise KeyboardInterrupt
            return self.cluster.processes(placed, inference)

        limit_s = Watchdog(settings.stall_timeout_s).long_s
        with closing(shared_out(tasks, workers, limit_s, settings.max_restarts)) as results:
            for done, result in enumerate(results, 1):
                self.progress.advance(label, rows * done // count, rows, "rows")
                yield result
                if done < count and self._stop.reason:  # The time limit.
                    raise KeyboardInterrupt


@contextmanager
def open_predictor(
    saved: Saved, batch_size: int, progress: Progress, input_required: bool = True
) -> Iterator[Predictor]:
    config, root = saved.workload.config, blocks_root(saved.workload)
    if config.cluster.address != NO_CLUSTER:
        require_picklable(saved.workload)
    with ExitStack() as stack:
        stop = stack.enter_context(StopRequest(config.run))
        weights = for_every_node(saved.place, saved.weights, saved.workload)
        weights = stack.enter_context(_kept_weights(weights, root))
        cluster = stack.enter_context(
            open_cluster(config.cluster, root / "ray.log", saved.workload)
        )
        unlimited = with_batch_size(saved.workload, ANY_BATCH)
        pool = stack.enter_context(NodePool(cluster, unlimited, collectives=False))
        pool.admit(resumed=not input_required, stop=stop)
        yield Predictor(cluster, progress, saved, weights, pool, stop, batch_size)


@contextmanager
def temporary_directory(root: Location) -> Iterator[Location]:
    """On storage that every node sees."""
    directory = root / f".temporary-{secrets.token_hex(6)}"
    try:
        yield directory
    finally:
        directory.remove()


@contextmanager
def _kept_weights(weights: Location, root: Location) -> Iterator[Location]:
    """A run that is still training may clear its checkpoint before a worker has read it."""
    run = weights.parent.parent
    if (
        weights.parent.name != "checkpoints"
        or not (run / RECORD).exists()
        or (run / SUMMARY).exists()
    ):
        yield weights
        return
    with temporary_directory(root) as directory:
        copy = Checkpoint(directory / weights.name)
        Checkpoint(weights).copy_weights_to(copy)
        yield copy.directory
