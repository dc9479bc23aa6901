"""Checked nodes that run a saved model over blocks. Nothing here writes to the run."""

import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from orchestra.blocks.manifest import Manifest
from orchestra.cluster.base import Cluster
from orchestra.cluster.connect import open_cluster
from orchestra.cluster.shipping import require_picklable
from orchestra.config.schema import NO_CLUSTER
from orchestra.driver.job.input import blocks_root
from orchestra.driver.job.progress import Progress
from orchestra.driver.job.stopping import StopRequest
from orchestra.driver.load import Saved
from orchestra.driver.nodes.roster import Roster
from orchestra.driver.reuse.settings import ANY_BATCH, with_batch_size
from orchestra.driver.supervision.watchdog import Watchdog
from orchestra.runs.record import RECORD
from orchestra.runs.summary import SUMMARY
from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint

_MOST_BATCHES, _TASKS_PER_WORKER = 32, 4


@dataclass(frozen=True)
class Crew:
    cluster: Cluster
    progress: Progress
    _saved: Saved
    _weights: Location
    _roster: Roster
    _stop: StopRequest
    _batch_size: int

    def map(
        self, label: str, manifest: Manifest, rows: int, cut: Callable[[int], Sequence[Any]]
    ) -> Generator[Any]:
        """The result of each task, in order. `cut` makes tasks of about so many of the rows."""
        from orchestra.training.inference import Inference

        workload, size = self._saved.workload, self._batch_size
        if (placement := self._roster.place(self._stop)) is None:
            raise KeyboardInterrupt
        batches = rows // (size * placement.workers * _TASKS_PER_WORKER)
        tasks = cut(size * max(1, min(batches, _MOST_BATCHES)))
        inference = Inference(
            workload,
            self._weights,
            self._saved.step or 0,
            manifest.directory,
            placement.device,
            placement.threads,
            self._roster.precision(),
            size,
        )
        with ExitStack() as stack:
            results: Any = map(inference, tasks)
            if self.cluster.isolated:
                from orchestra.cluster.pool import pooled_map

                gpus_on = {node.id: node.gpus for node in self.cluster.nodes()}
                settings = workload.config.cluster
                limit_s = Watchdog(settings.stall_timeout_s).long_s
                results = pooled_map(inference, tasks, placement, settings, gpus_on, limit_s)
                stack.callback(results.close)
            for done, result in enumerate(results, 1):
                self.progress.advance(label, rows * done // len(tasks), rows, "rows")
                yield result


@contextmanager
def open_crew(
    saved: Saved, batch_size: int, progress: Progress, input_required: bool = True
) -> Iterator[Crew]:
    config, root = saved.workload.config, blocks_root(saved.workload)
    if config.cluster.address != NO_CLUSTER:
        require_picklable(saved.workload)
    with ExitStack() as stack:
        stop = stack.enter_context(StopRequest(config.run))
        weights = stack.enter_context(_kept_weights(saved.weights, root))
        cluster = stack.enter_context(open_cluster(config.cluster, root / "ray.log"))
        unlimited = with_batch_size(saved.workload, ANY_BATCH)
        roster = stack.enter_context(Roster(cluster, unlimited))
        roster.admit(resumed=not input_required, stop=stop)
        yield Crew(cluster, progress, saved, weights, roster, stop, batch_size)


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
