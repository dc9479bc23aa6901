"""Keeping the run's books as reports come in: journals, evaluations and old checkpoints."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

import numpy as np

from orchestra.blocks.loader import Reader, order_of
from orchestra.blocks.manifest import Manifest
from orchestra.blocks.order import ROW_BITS
from orchestra.contract.workload import Workload
from orchestra.errors import DamagedBlockError, StorageError, TrainingError, users_code
from orchestra.runs.checkpoints import checkpoint_to_resume, prune
from orchestra.runs.journal import Journal, Record
from orchestra.runs.progress import Progress
from orchestra.runs.record import RunRecord
from orchestra.storage import Location
from orchestra.supervision.mix_progress import MixProgress
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.failures import Kind
from orchestra.training.figures import figures
from orchestra.training.guards import NON_FINITE
from orchestra.training.messages import (
    Built,
    Measured,
    Notice,
    PeakMemory,
    Report,
    Saved,
    SaveFailed,
    Started,
    Trained,
    UpdateSkipped,
    merged,
)
from orchestra.training.step_file import read_step_file, reset_step_file

log = logging.getLogger(__name__)
_MAX_FAILED_SAVES = 5
_BAD_EVALUATION = "The held-out loss is not finite"


class RunProgress:
    def __init__(
        self,
        run: Location,
        workload: Workload,
        manifest: Manifest,
        record: RunRecord,
        journal: Journal,
        progress: Progress,
    ) -> None:
        self.step = 0
        """The last completed step."""
        self.saved_step = 0
        self.save_errors: list[str] = []
        """Since the last good save."""
        self.cannot_save = False
        kinds = [event["kind"] for event in journal.events if event["event"] == "fault"]
        by_ray = kinds[-1:] == [Kind.RAY_DIED]
        self.why_lost = "every worker ended with Ray" if by_ray else "the last command did not save"
        """If the next `rewind` finds that steps are."""
        self.steps, self._first_step = record.steps, record.first_step
        self._run, self._workload, self._journal, self._progress = run, workload, journal, progress
        self._config = workload.config
        self._has_valid = manifest.dataset.rows["valid"] > 0
        self._order = order_of(manifest, self._config, Reader(manifest, "train"))
        self._mix = MixProgress(manifest, self._config, record, journal) if manifest.mix else None
        self._before_decay = self._config.optim.step_before_decay(
            record.decay_steps, record.decay_from
        )
        self._to_pass: int | None = None
        self._peak = 0

    def rewind(self) -> Checkpoint | None:
        """Find where the next group starts, and own up to any step that is lost."""
        Checkpoint.remove_unfinished(self._run)
        self._peak = 0
        known = (self.step, self._journal.last_step("train"), read_step_file(self._run))
        saved = max((found.step for found in Checkpoint.all_of(self._run)), default=0)
        reached = max(*known, saved)
        checkpoint = checkpoint_to_resume(self._run, self._journal)
        self.step = self.saved_step = checkpoint.step if checkpoint else self._first_step
        self._journal.rewind(self.step)
        if checkpoint:
            self._catch_up(checkpoint)
        if reached:
            lost = max(0, reached - self.step)
            cause = "a checkpoint was damaged" if self.step < saved else self.why_lost
            why = {"lost_because": cause} if lost else {}
            self._journal.event("resumed", step=self.step, steps_lost=lost, **why)
            note = f", since {cause}" if lost else ""
            log.info("Resuming after step %d; steps lost: %d%s", self.step, lost, note)
        reset_step_file(self._run)
        if any(event["event"] == "group_started" for event in self._journal.events):
            self._to_pass = max(reached, self._to_pass or 0)
        return checkpoint

    @property
    def is_complete(self) -> bool:
        evaluated = not self._has_valid or self._journal.last_step("valid") >= self.steps
        return self.saved_step >= self.steps and evaluated

    def require_finite_end(self) -> None:
        """One bad batch at the very end is forgiven, if the held-out loss vouches for the model."""
        step, valid = self.saved_step, self._journal.latest.get("valid")
        bad = [e.get("step") for e in self._journal.events if e.get("detail") == _BAD_EVALUATION]
        if valid and valid["loss"] is None and step in bad:
            what = "held-out loss"
        elif Checkpoint.at(self._run, step).state()["guards"]["non_finite_streak"] > bool(valid):
            what = "training loss or gradient"
        else:
            return
        raise TrainingError(
            f"The {what} is not finite at the last step, {step:,}. Start a new run with a lower "
            "optim.lr, train.precision=fp32 or mended data. The checkpoints are kept, and "
            "`--checkpoint best` chooses the best that was evaluated."
        )

    def reach(self, step: int) -> None:
        self.step = max(self.step, step)
        if self._mix:
            self._mix.reach(self.step)
        if self._to_pass is not None and self.step > self._to_pass:
            self._to_pass = None
            self._journal.event("recovered", step=self.step)

    def enter(self, rank: int, report: Report) -> None:
        match report:
            case Started(pid, node):
                self._journal.event("worker_started", rank=rank, pid=pid, node=node)
            case Built(parameters) if rank == 0:
                self._journal.event("model_built", parameters=parameters)
            case Notice(text):
                log.warning("%s", text)
            case PeakMemory(peak) if peak > self._peak:
                self._peak = peak
                self._journal.event("peak_memory", rank=rank, bytes=peak)
            case Trained(record):
                self._journal.metric(record := self._with_mix(record))
                self._progress.trained(record, self.steps, self._order.batch_size)
            case UpdateSkipped(step, reason):
                self._journal.event("fault", kind=reason, step=step, rows=self._rows_of(step))
                log.warning("Step %d was skipped (%s); events.jsonl has its rows", step, reason)
            case Saved(step, seconds, train_seconds):
                self.saved_step = max(step, self.saved_step)
                self.save_errors, self.cannot_save = [], False
                self._journal.event("checkpoint", step=step, seconds=seconds, train_s=train_seconds)
                if rank != 0:  # A rescuer may be a step ahead of rank 0, which sends the records.
                    self._catch_up(Checkpoint.at(self._run, step))
                self._prune()
            case SaveFailed(step, error, final):
                self.save_errors.append(error)
                self.cannot_save = final or len(self.save_errors) >= _MAX_FAILED_SAVES
                self._journal.event("fault", kind="storage", step=step, rank=rank, detail=error)
                log.warning("Step %d was not saved. %s", step, error)

    def conclude_evaluation(self, parts: Sequence[Measured]) -> bool:
        """Merge the workers' states. True if the workload wants the run to end here."""
        step, rows = parts[0].step, sum(part.rows for part in parts)
        if not rows:
            return False
        with users_code(f"The evaluation at step {step} failed on the driver"):
            total = reduce(merged, parts)
            record = {"step": step, "split": "valid", "loss": None, "time": time.time()}
            record |= figures(total, self._mix.weights(step) if self._mix else None)
            if not all(np.isfinite(part) for part in total.metrics["loss"].arrays.values()):
                self._journal.event("fault", kind=NON_FINITE, step=step, detail=_BAD_EVALUATION)
            self._progress.evaluated(record)
            # Before the journal has it, so that a callback that fails is called again.
            end_run = self._workload.after_evaluation(step, dict(record))
            self._journal.metric(record)
        self._prune()
        return bool(end_run)

    def _catch_up(self, checkpoint: Checkpoint) -> None:
        for record in checkpoint.state()["records"]:
            if record["step"] > self._journal.last_step("train"):
                self._journal.metric(self._with_mix(record))

    def _with_mix(self, record: Record) -> Record:
        return self._mix.added_to(record) if self._mix else record

    def _rows_of(self, step: int) -> list[int]:
        with suppress(DamagedBlockError):  # Grouping reads blocks; the workers report the damage.
            ids = self._order.rows(range(step, step + 1), range(self._order.batch_size))[0]
            return list(ids & ROW_BITS)
        return []

    def _prune(self) -> None:
        try:
            prune(self._run, self._config.checkpoint.keep, self._journal.ranks, self._before_decay)
        except StorageError as error:
            log.warning("Old checkpoints are kept for now. %s", error)
