"""The verb `pretrain`: check nodes, prepare, train, evaluate."""

import logging
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestra.blocks.fingerprint import code_digest
from orchestra.blocks.manifest import Manifest
from orchestra.cluster.base import Cluster
from orchestra.cluster.connect import open_cluster
from orchestra.cluster.shipping import require_picklable
from orchestra.config.merge import flat_settings
from orchestra.config.schema import NO_CLUSTER
from orchestra.contract.workload import Workload
from orchestra.driver.job import resume
from orchestra.driver.job.input import Input, repair_block, warn_of_small_cache
from orchestra.driver.job.origin import inherited_by, initial_weights
from orchestra.driver.job.progress import Progress, notices_shown
from orchestra.driver.job.settings import Overrides, Subject, configure, storage_of, write_config
from orchestra.driver.job.stopping import StopRequest
from orchestra.driver.nodes.arrivals import working_nodes
from orchestra.driver.nodes.roster import Roster
from orchestra.driver.supervision.ledger import Ledger
from orchestra.driver.supervision.supervisor import FAILED, FINISHED, STOPPED, Supervisor
from orchestra.errors import StorageError
from orchestra.runs.claim import claim
from orchestra.runs.followers import followed
from orchestra.runs.journal import Journal
from orchestra.runs.record import RECORD, RunRecord
from orchestra.runs.summary import SUMMARY, read_summary, summarize
from orchestra.runs.trackers.tracking import require_trackers
from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.odometer import read_odometer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """What `orchestra.pretrain` returns."""

    path: str
    summary: dict[str, Any]
    """As in `summary.json`."""

    def __fspath__(self) -> str:
        return self.path


def pretrain(recipe: Subject, settings: Overrides = None) -> Run:
    """Train a workload, or a recipe given by name or file. The same call again resumes.

    `settings` maps keys such as "train.steps" to values. A run that a signal or the time limit
    ends is returned with the status "stopped"; one that fails raises an `OrchestraError`.
    """
    with notices_shown():
        return run_pretrain(configure(recipe, settings), Progress())


def run_pretrain(workload: Workload, progress: Progress) -> Run:
    since, config = time.time(), workload.config
    run = storage_of(workload) / str(config.run.name)
    require_trackers(config.log.trackers, run)
    if not (run / RECORD).exists():
        resume.require_vacant(run)
        workload.check_input()
        initial_weights(config)
    if config.cluster.address != NO_CLUSTER:
        require_picklable(workload)
    with StopRequest(config.run) as stop, claim(run), ExitStack() as running:
        record = RunRecord.read(run) if (run / RECORD).exists() else None
        if record:
            resume.require_same_run(run, record, config)
            if summary := _finished_summary(run, record, workload):
                return Run(str(run), summary)
        log.info("Run: %s", run)
        journal = Journal(run)
        _note_start(run, journal, since)
        tell_followers = running.enter_context(followed(run, journal, config))
        try:
            cluster = running.enter_context(open_cluster(config.cluster, run / "ray.log"))
            roster = running.enter_context(Roster(cluster, workload, journal.event))
            status = _train(workload, run, record, cluster, roster, journal, progress, stop)
        except KeyboardInterrupt:
            status = STOPPED
        except Exception as error:
            with suppress(StorageError):
                tell_followers(_conclude(run, journal, FAILED, str(error)))
            raise
        if status == STOPPED:
            log.warning("Stopped by %s. The same command resumes.", stop.reason or "an interrupt")
        # Before the cluster is let go: whoever stopped the run may not wait for that.
        tell_followers(summary := _conclude(run, journal, status))
        return Run(str(run), summary)


def _train(
    workload: Workload,
    run: Location,
    record: RunRecord | None,
    cluster: Cluster,
    roster: Roster,
    journal: Journal,
    progress: Progress,
    stop: StopRequest,
) -> str:
    roster.admit(resumed=record is not None, stop=stop)
    if record:
        manifest = resume.blocks_to_resume(record, workload, cluster, progress)
    else:
        manifest = Input(workload, inherited_by(workload.config)).blocks(cluster, progress, stop)
    workload.dataset = manifest.dataset
    record = _write_record(run, workload, manifest, record)
    warn_of_small_cache(manifest, workload.config, len(working_nodes(cluster)) or 1)
    roster.rehearse(manifest.directory)
    ledger = Ledger(run, workload, manifest, record.steps, journal, progress)
    repair = partial(repair_block, workload, manifest, cluster=cluster, progress=progress)
    with stop.deferred():
        supervisor = Supervisor(workload, run, record, cluster, roster, ledger, journal, repair)
        return supervisor.supervise(stop)


def _finished_summary(
    run: Location, record: RunRecord, workload: Workload
) -> dict[str, Any] | None:
    longer = resume.length_in_steps(workload.config, record.dataset) > record.steps
    if longer or not (run / SUMMARY).exists():
        return None
    summary = read_summary(run)
    if summary["status"] != FINISHED or resume.is_damaged(Checkpoint.at(run, summary["step"])):
        return None
    resume.require_fresh_result(run, record, workload)
    log.info("%s is already finished.", run)
    return summary


def _write_record(
    run: Location, workload: Workload, manifest: Manifest, earlier: RunRecord | None
) -> RunRecord:
    config, code = workload.config, code_digest(workload)
    steps = resume.length_in_steps(config, manifest.dataset)
    decay_steps = earlier.decay_steps if earlier else config.optim.decay_steps or steps
    config.optim.decay_steps = decay_steps
    _warn_of_useless_schedule(workload, steps, decay_steps)
    if earlier and earlier.code != code:
        log.warning("The source of %s has changed since the run began.", type(workload).__name__)
    record = RunRecord(
        workload=config.workload,
        code=code,
        settings=flat_settings(config),
        blocks=manifest.fingerprint,
        source=manifest.source,
        inherits_metadata=manifest.inherits_metadata,
        dataset=manifest.dataset,
        steps=steps,
        decay_steps=decay_steps,
        choices=earlier.choices if earlier else {},
    )
    write_config(run, config)
    record.write(run)
    return record


def _warn_of_useless_schedule(workload: Workload, steps: int, decay_steps: int) -> None:
    optim = workload.config.optim
    if optim.warmup > steps and workload.schedule(steps) is None:
        log.warning(
            "optim.warmup=%d is longer than the run's %d steps, so the rate never reaches "
            "optim.lr. For a short run, set optim.warmup=0.05.",
            optim.warmup,
            steps,
        )
    decays_to_zero = optim.min_lr == 0 and optim.schedule != "constant"
    if steps > decay_steps and decays_to_zero and workload.schedule(steps) is None:
        log.warning(
            "With optim.min_lr=0 the steps after %d change nothing. "
            "To train further, start a new run with run.init_from.",
            decay_steps,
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
    step = max((checkpoint.step for checkpoint in Checkpoint.all_of(run)), default=0)
    why = {"error": error} if error else {}
    journal.event("ended", status=status, step=step, **why)
    journal.flush()
    summary = {**summarize(status, step, journal.events, journal.latest), **why}
    # The journal gets these when the run is resumed.
    summary["steps_lost"] += max(read_odometer(run), journal.last_step("train"), step) - step
    (run / SUMMARY).write_json(summary)
    return summary
