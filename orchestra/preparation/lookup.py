"""Which run a command means: a finished one that still holds, an unfinished one, or a new one."""

import itertools
import logging
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from orchestra.blocks.manifest import Manifest
from orchestra.cluster.base import Cluster
from orchestra.cluster.connect import open_cluster
from orchestra.contract.registry import is_users
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, StorageError
from orchestra.preparation import resume
from orchestra.preparation.input import Input
from orchestra.preparation.mixture import MixInput
from orchestra.runs.first_release import first_run
from orchestra.runs.origin import origin_has_moved
from orchestra.runs.progress import Progress
from orchestra.runs.record import RunRecord, begun_record, runs_named
from orchestra.runs.settings import Request
from orchestra.runs.versions import Version
from orchestra.storage import Location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    run: Location
    summary: dict[str, Any] | None = None
    """Only if it is finished, and there is nothing to do."""
    manifest: Manifest | None = None
    """The input's blocks, if they had to be made to tell that it has changed."""


def find_run(request: Request, version: Version, progress: Progress) -> Found:
    """Leaves the workload with that run's config."""
    workload, unfinished, stale = request.workload, [], ""
    with ExitStack() as stack:
        inputs = {first: _InputNow(workload, progress, stack) for first in (False, True)}
        for run, record in _candidates(request):
            workload.config = request.config(run.name, record.first_release)
            resume.require_same_run(run, record, workload.config)
            if not (summary := resume.finished_summary(run, record, workload.config)):
                unfinished.append((run, record))
                continue
            now = inputs[record.first_release]
            changed = version.change_since(record)
            if not changed and origin_has_moved(workload.config, record):
                changed = f"{workload.config.run.init_from} has gone on since it gave its weights"
            if not changed:
                version.require_known(run)
                changed = "its input has changed" if now.differs(run, record) else ""
            if not changed:
                _note_finished(run, record, version, now)
                return Found(run, summary)
            stale = f"{run} is finished, but {changed}, so its result is stale."
            if request.name:
                raise ConfigError(f"{stale} Choose another run.name, or delete that directory.")
    if unfinished:
        run, record = next(
            (u for u in unfinished if not version.change_since(u[1])), unfinished[-1]
        )
        workload.config = request.config(run.name, record.first_release)
        return Found(run)
    run = request.storage / (request.name or _free_name(request))
    workload.config = request.config(run.name)
    if stale:
        log.warning("%s Starting a new run, %s.", stale, run.name)
    return Found(run, manifest=inputs[False].manifest)


def _candidates(request: Request) -> list[tuple[Location, RunRecord]]:
    """Oldest first."""
    storage = request.storage
    if request.name:
        record = begun_record(storage / request.name)
        return [(storage / request.name, record)] if record else []
    runs = runs_named(storage, re.escape(request.default_name) + r"(-\d+)?")
    own = [
        (run, record)
        for run in sorted(runs, key=lambda run: (len(run.name), run.name))
        # Under other defaults, the same name stood for other settings.
        if (record := begun_record(run)) and not record.first_release
    ]
    return [first, *own] if (first := first_run(request, storage)) else own


def _free_name(request: Request) -> str:
    numbered = (f"{request.default_name}-{number}" for number in itertools.count(2))
    names = itertools.chain([request.default_name], numbered)
    return next(name for name in names if not begun_record(request.storage / name))


def _note_finished(run: Location, record: RunRecord, version: Version, now: "_InputNow") -> None:
    log.info("%s is already finished.", run)
    if record.first_release:
        log.warning(
            "An earlier release made it, with its own defaults, and kept too little to be sure "
            "that the code and input were as now. To train afresh, choose another run.name."
        )
    if not record.code_versions:  # So that the next change is seen.
        version.enter(record, record.steps + 1)
        record.input = record.input or now.name
        with suppress(StorageError):
            record.write(run)


class _InputNow:
    """The workload's input, looked at only when it must be, and only once."""

    def __init__(self, workload: Workload, progress: Progress, stack: ExitStack) -> None:
        self._workload, self._progress, self._stack = workload, progress, stack
        self._given: list[Input | MixInput | None] = []
        self.manifest: Manifest | None = None

    @property
    def name(self) -> str:
        given = self._given[0]
        return self.manifest.fingerprint if self.manifest else (given and given.fingerprint) or ""

    def differs(self, run: Location, record: RunRecord) -> bool:
        if not self._given:
            self._log = run / "ray.log"
            if is_users(self._workload):  # Only a user's source() may need Ray.
                _ = self._cluster
            self._given.append(resume.input_if_any(self._workload, record))
        if (given := self._given[0]) is None:
            return False
        if (verdict := resume.input_differs(run, record, given)) is not None:
            return verdict
        if self.manifest is None:
            log.info("Reading the input again, to tell whether it is the one of %s.", run.name)
            self.manifest = given.blocks(self._cluster, self._progress)
        return resume.rows_differ(record, self.manifest)

    @cached_property
    def _cluster(self) -> Cluster:
        return self._stack.enter_context(open_cluster(self._workload.config.cluster, self._log))
