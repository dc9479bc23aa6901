"""The verb `estimate`: what a run would cost, from its first steps."""

import math
import secrets
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from orchestra.blocks.manifest import Manifest
from orchestra.cluster.connect import open_cluster
from orchestra.config.schema import Config
from orchestra.contract.workload import Workload
from orchestra.nodes.pool import NodePool
from orchestra.preparation import resume
from orchestra.preparation.input import blocks_root
from orchestra.preparation.mixture import check_input, input_of, repair
from orchestra.runs.journal import Journal
from orchestra.runs.origin import counted_from, inherited_by
from orchestra.runs.progress import Progress, notices_shown
from orchestra.runs.record import RunRecord
from orchestra.runs.settings import Overrides, Subject, configure, storage_of
from orchestra.runs.stopping import StopRequest
from orchestra.runs.summary import summarize
from orchestra.supervision.run_progress import RunProgress
from orchestra.supervision.supervisor import FINISHED, Supervisor
from orchestra.training.checkpoint import SHORTEST_INTERVAL_S, Checkpoint
from orchestra.training.messages import Measured, Report, Started, Trained

_TIMED_S = 10.0
# A step of hundreds of micro-batches could take many minutes, and each takes as long as the last.
_MICRO_BATCHES = 4


def estimate(recipe: Subject, settings: Overrides = None) -> dict[str, Any]:
    """Time a few real steps, and keep no run. Returns what `orchestra estimate --json` prints."""
    with notices_shown():
        return run_estimate(configure(recipe, settings), Progress())


def run_estimate(workload: Workload, progress: Progress) -> dict[str, Any]:
    config = workload.config
    check_input(workload)
    first = counted_from(config)
    config.run.init_optimizer = False  # A few steps take as long from any.
    saves = config.eval.every, config.checkpoint.every, config.checkpoint.every_s
    config.eval.every = config.checkpoint.every = config.checkpoint.every_s = 0
    config.log.every, config.log.profile, config.run.time_limit = 1, [], None
    # In the storage, where every node sees it.
    trial = storage_of(workload) / f".estimate-{secrets.token_hex(6)}"
    with _Enough(config.run) as stop, ExitStack() as stack:
        stack.callback(trial.remove)
        journal, log = Journal(trial), blocks_root(workload) / "ray.log"
        cluster = stack.enter_context(open_cluster(config.cluster, log, workload))
        pool = stack.enter_context(NodePool(cluster, workload))
        pool.admit(stop=stop)
        manifest = input_of(workload, inherited_by(workload)).blocks(cluster, progress, stop)
        workload.dataset = manifest.dataset
        record = RunRecord(code="", **resume.planned(config, manifest))
        pool.rehearse(manifest.directory)
        timer = _Timer(stop, trial, workload, manifest, record, journal, _Silent())
        mend = partial(repair, workload, manifest, cluster=cluster, progress=progress)
        parts = cluster, pool, timer, journal, mend, _MICRO_BATCHES
        with stop.deferred():
            status = Supervisor(workload, trial, record, *parts).supervise(stop)
        if status != FINISHED and not stop.is_enough:
            raise KeyboardInterrupt
        saved = max((one.size() for one in Checkpoint.all_of(trial)), default=0)
    config.eval.every, config.checkpoint.every, config.checkpoint.every_s = saves
    return _figures(
        config, manifest, max(0, record.steps - first), journal, timer.seconds_a_step, saved
    )


def _figures(
    config: Config, manifest: Manifest, steps: int, journal: Journal, timed_s: float, saved: int
) -> dict[str, Any]:
    summary = summarize("", 0, journal.events, {})
    group = next(one for one in reversed(journal.events) if one["event"] == "group_started")
    batch = config.train.batch_size
    share = math.ceil(batch / group["workers"])
    step_s = timed_s * max(1.0, share / (_MICRO_BATCHES * group["micro_batch_size"]))
    blocks = sum(block.size for split in manifest.blocks.values() for block in split)
    chosen = "workers", "device", "precision", "compile", "micro_batch_size"
    return {
        **{name: summary[name] for name in ("parameters", "peak_memory_bytes")},
        **{name: group[name] for name in chosen},
        "steps": steps,
        "steps_per_s": 1 / step_s,
        "hours": steps * step_s / 3600,
        "epochs": steps / (manifest.dataset.rows["train"] // batch),
        "disk_bytes": blocks + saved * _checkpoints_kept(config, steps, step_s),
        "blocks_bytes": blocks,
        "checkpoint_bytes": saved,
    }


def _checkpoints_kept(config: Config, steps: int, step_s: float) -> int:
    """The newest and the best, unless the run is too short to write so many."""
    settings = config.checkpoint
    by_default = settings.every is None and settings.every_s is None
    every_s = SHORTEST_INTERVAL_S if by_default else settings.every_s
    intervals = config.eval.every, settings.every, every_s and every_s / step_s
    written = 1 + sum(int((steps - 1) / every) for every in intervals if every)
    return min(written, settings.keep + 1) + (config.optim.schedule == "wsd")


class _Enough(StopRequest):
    is_enough = False

    @property
    def reason(self) -> str | None:
        return "the estimate" if self.is_enough else super().reason


class _Silent(Progress):
    def trained(self, record: Mapping[str, Any], steps: int, batch_size: int) -> None:
        """Its figures would be those of whole batches."""


class _Timer(RunProgress):
    """Ends the run once it has timed enough of one group's steps."""

    def __init__(self, stop: _Enough, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stop = stop
        self._times: list[float] = []

    @property
    def seconds_a_step(self) -> float:
        """The first steps compile and fill caches, so a fifth of the steps are left out."""
        times = self._times[len(self._times) // 5 + 1 :] or self._times
        return sum(times) / len(times)

    def enter(self, rank: int, report: Report) -> None:
        super().enter(rank, report)
        if isinstance(report, Started):
            self._times = []
        elif isinstance(report, Trained):
            self._times.append(self._config.train.batch_size / report.record["rows_per_s"])
            self._stop.is_enough |= len(self._times) > 2 and sum(self._times[1:]) >= _TIMED_S

    def conclude_evaluation(self, parts: Sequence[Measured]) -> bool:
        """A very short run gets to its end. `after_evaluation` is for real runs."""
        return True
