"""The verb `pretrain`: check nodes, prepare, train, evaluate."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestra.blocks.manifest import Manifest
from orchestra.cluster.base import Cluster
from orchestra.cluster.connect import open_cluster
from orchestra.cluster.shipping import require_picklable
from orchestra.commands.report import report
from orchestra.config.mix import stored_mix
from orchestra.config.schema import NO_CLUSTER, Config
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, OrchestraError, StorageError, TrainingError
from orchestra.nodes.arrivals import working_nodes
from orchestra.nodes.pool import NodePool
from orchestra.preparation import resume
from orchestra.preparation.input import warn_of_small_cache
from orchestra.preparation.lookup import Found, find_run
from orchestra.preparation.mixture import check_input, input_of, repair
from orchestra.preparation.shares import announce_shares
from orchestra.runs.checkpoints import last_saved
from orchestra.runs.claim import claim
from orchestra.runs.followers import followed
from orchestra.runs.in_use import hold_run
from orchestra.runs.journal import Journal
from orchestra.runs.moves import StopOnMove
from orchestra.runs.origin import begin_stage, counted_from, inherited_by, starting_revision
from orchestra.runs.progress import Progress, notices_shown
from orchestra.runs.record import RECORD, RunRecord, begun_record
from orchestra.runs.settings import (
    Overrides,
    Request,
    Subject,
    require_uploaded_input,
    write_config,
)
from orchestra.runs.stages import announce_rate, lengthen, step_to_go_back_to
from orchestra.runs.stopping import StopRequest
from orchestra.runs.summary import SUMMARY, summarize
from orchestra.runs.trackers.tracking import require_trackers
from orchestra.runs.versions import Version
from orchestra.storage import Location
from orchestra.supervision.run_progress import RunProgress
from orchestra.supervision.supervisor import FAILED, FINISHED, STOPPED, Supervisor
from orchestra.training.failures import Kind
from orchestra.training.step_file import read_step_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What `orchestra.pretrain` returns."""

    path: str
    summary: dict[str, Any]
    """As in `summary.json`."""

    def __fspath__(self) -> str:
        return self.path


Test = Callable[[Location, Cluster, NodePool, StopRequest], dict[str, Any]]
"""Measures a run that has made its last step, on the nodes that trained it."""


def pretrain(recipe: Subject, settings: Overrides = None) -> Run:
    """Train a workload, or a recipe given by name or file. The same call again resumes.

    `settings` maps keys such as "train.steps" to values. A run that a signal or the time limit
    ends is returned with the status "stopped"; one that fails raises an `OrchestraError`.
    """
    with notices_shown():
        return run_pretrain(Request(recipe, settings), Progress())


def run_pretrain(request: Request, progress: Progress, test: Test | None = None) -> Run:
    since, workload = time.time(), request.workload
    with Version.of(workload) as version:
        found = find_run(request, version, progress)
        if found.summary:
            return Run(str(found.run), found.summary)
        stop = StopOnMove(workload.config.run, found.run)
        try:
            summary = _run(request, found, version, progress, stop, since, test)
        except OrchestraError:
            if not stop.moved:
                raise
            summary = {"status": FAILED}
        if stop.moved:
            return _conclude_moved(found.run, stop.moved_to, summary["status"])
        return Run(str(found.run), summary)


def _run(
    request: Request,
    found: Found,
    version: Version,
    progress: Progress,
    stop: StopOnMove,
    since: float,
    test: Test | None,
) -> dict[str, Any]:
    workload = request.workload
    run, config = found.run, workload.config
    require_trackers(config.log.trackers, run)
    if begun := begun_record(run):
        if config.mix:
            check_input(workload, known=stored_mix(begun.settings, config.mix) or ())
    else:
        if not (run / RECORD).exists():
            resume.require_vacant(run)
        require_uploaded_input(workload)
        check_input(workload)
        _require_steps_ahead(config, counted_from(config), config.train.steps)
    if config.cluster.address != NO_CLUSTER:
        require_picklable(workload)
    with stop, claim(run), ExitStack() as running:
        stop.watch()
        hold_run(run)
        if record := begun_record(run):
            resume.require_same_run(run, record, config)
        log.info("Run: %s", run)
        journal = Journal(run)
        was_finished = bool(journal.events) and journal.events[-1].get("status") == FINISHED
        _note_start(run, journal, since)
        tell_followers = running.enter_context(followed(run, journal, config))

        def work_on(cluster: Cluster, pool: NodePool) -> str:
            earlier = begun_record(run)
            pool.admit(resumed=earlier is not None, stop=stop)
            if earlier:
                manifest, record = _go_on(workload, run, earlier, journal, cluster, progress, stop)
            else:
                manifest, record = _begin(request, found, cluster, progress, stop)
            _write_plan(workload, run, manifest, record, version)
            status = _train(workload, run, record, manifest, cluster, pool, journal, progress, stop)
            if test and status == FINISHED:
                journal.flush()
                journal.event("tested", step=last_saved(run), test=test(run, cluster, pool, stop))
            return status

        try:
            status = _on_cluster(work_on, workload, run, journal, running)
        except KeyboardInterrupt:
            status = STOPPED
        except Exception as error:
            with suppress(StorageError):
                # A change that is refused, such as a bad new source, leaves the run as it was.
                is_intact = was_finished and RunRecord.read(run).steps == last_saved(run)
                ending = (FINISHED, "") if is_intact else (FAILED, str(error))
                tell_followers(_conclude(run, journal, *ending))
            raise
        if status == STOPPED and not stop.moved:
            log.warning("Stopped by %s. The same command resumes.", stop.reason or "an interrupt")
        # Before the cluster is let go: whoever stopped the run may not wait for that.
        tell_followers(summary := _conclude(run, journal, status))
        return summary


def _on_cluster(
    work: Callable[[Cluster, NodePool], str],
    workload: Workload,
    run: Location,
    journal: Journal,
    running: ExitStack,
) -> str:
    """The cluster stays open in `running`. If a private Ray dies, the work goes on in another."""
    settings, deaths = workload.config.cluster, Counter[int]()
    while True:
        held = running.enter_context(ExitStack())
        cluster = held.enter_context(open_cluster(settings, run / "ray.log", workload))
        try:
            return work(cluster, held.enter_context(NodePool(cluster, workload, journal.event)))
        except Exception as error:
            if not cluster.explains(error):
                raise
        deaths[step := last_saved(run)] += 1
        detail = "The private Ray died"
        reached = max(step, read_step_file(run))
        journal.event(
            "fault", kind=Kind.RAY_DIED, step=reached + 1, detail=detail, since=time.time()
        )
        if deaths[step] > settings.max_restarts:
            raise TrainingError(
                f"{detail}, and cluster.max_restarts={settings.max_restarts} allows no more "
                f"restarts without progress. See {run / 'ray.log'}. The same command resumes."
            )
        log.warning("%s. Starting another.", detail)
        journal.event("restart", step=step)
        held.close()


def _begin(
    request: Request, found: Found, cluster: Cluster, progress: Progress, stop: StopRequest
) -> tuple[Manifest, RunRecord]:
    """Find or make a new run's blocks."""
    workload, config, content = request.workload, request.workload.config, ""
    stage = begin_stage(config)
    if found.manifest:
        manifest = found.manifest
    else:
        given = input_of(workload, inherited_by(workload))
        manifest, content = given.blocks(cluster, progress, stop), given.content
    workload.dataset = manifest.dataset
    request.settle(manifest.dataset)
    fields = resume.planned(config, manifest)
    record = RunRecord(code="", input=manifest.fingerprint, content=content, **fields)
    record = replace(record, started_from=starting_revision(config), **stage)
    _require_steps_ahead(config, record.first_step, record.steps)
    return manifest, record


def _go_on(
    workload: Workload,
    run: Location,
    earlier: RunRecord,
    journal: Journal,
    cluster: Cluster,
    progress: Progress,
    stop: StopRequest,
) -> tuple[Manifest, RunRecord]:
    """Nothing of the run changes before the blocks of any new source are there."""
    config, workload.dataset = workload.config, earlier.dataset
    steps, step = resume.length_in_steps(config, earlier.dataset), _reached(run, earlier)
    if (back := step_to_go_back_to(run, earlier, workload, steps)) is not None:
        step = min(step, back)
    manifest = resume.blocks_to_resume(run, earlier, workload, step, cluster, progress, stop)
    workload.dataset = manifest.dataset
    if back is not None:
        lengthen(run, earlier, config, steps, back, journal)
    return manifest, replace(earlier, **resume.planned(config, manifest, earlier))


def _write_plan(
    workload: Workload, run: Location, manifest: Manifest, record: RunRecord, version: Version
) -> None:
    announce_rate(workload, record, step := _reached(run, record))
    announce_shares(manifest, workload.config, step, record.steps)
    version.enter(record, step + 1)
    write_config(run, workload.config)
    record.write(run)


def _train(
    workload: Workload,
    run: Location,
    record: RunRecord,
    manifest: Manifest,
    cluster: Cluster,
    pool: NodePool,
    journal: Journal,
    progress: Progress,
    stop: StopRequest,
) -> str:
    warn_of_small_cache(manifest, workload.config, len(working_nodes(cluster)) or 1)
    pool.rehearse(manifest.directory)
    ledger = RunProgress(run, workload, manifest, record, journal, progress)
    mend = partial(repair, workload, manifest, cluster=cluster, progress=progress)
    with stop.deferred():
        supervisor = Supervisor(workload, run, record, cluster, pool, ledger, journal, mend)
        return supervisor.supervise(stop)


def _require_steps_ahead(config: Config, first: int, steps: int | None) -> None:
    if steps and steps <= first:
        raise ConfigError(
            f"With run.init_optimizer the steps count on from {config.run.init_from}'s "
            f"{first:,}, so a length of {steps:,} leaves none. Raise train.steps."
        )


def _note_start(run: Location, journal: Journal, since: float) -> None:
    if journal.events and journal.events[-1]["event"] != "ended":
        detail = "The driver died"
        journal.event(
            "fault", kind="driver_died", detail=detail, since=since, time=journal.last_time
        )
    journal.event("started", since=since)
    (run / SUMMARY).remove()


def _conclude(run: Location, journal: Journal, status: str, error: str = "") -> dict[str, Any]:
    step = last_saved(run)
    why = {"error": error} if error else {}
    journal.event("ended", status=status, step=step, **why)
    journal.flush()
    summary = {**summarize(status, step, journal.events, journal.latest), **why}
    # The journal gets these when the run is resumed.
    summary["steps_lost"] += max(read_step_file(run), journal.last_step("train"), step) - step
    (run / SUMMARY).write_json(summary)
    return summary


def _conclude_moved(old: Location, new: Location | None, status: str) -> Run:
    if new is None:
        (old / SUMMARY).remove()
        raise StorageError(
            f"{old} was deleted, or moved to another disk, while the run trained, so it has ended. "
            "Remove what is now there; then move the run back, or start it afresh."
        )
    # The first conclusion saw only the checkpoints under the old name.
    summary = _conclude(new, Journal(new), FINISHED if status == FINISHED else STOPPED)
    with suppress(OrchestraError):
        report(new.uri)
    if status != FINISHED:
        raise StorageError(
            f"{old} was moved to {new} while it trained, so it has stopped, and is whole there up "
            f"to step {summary['step']:,}. Resume it with run.storage={new.parent} "
            f"run.name={new.name}."
        )
    log.warning("%s was moved to %s while it trained, and is whole there.", old, new)
    return Run(str(new), summary)


def _reached(run: Location, record: RunRecord) -> int:
    return max(record.first_step, last_saved(run))
