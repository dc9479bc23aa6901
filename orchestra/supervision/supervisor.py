"""Group after group until the run is done, and the response to each kind of fault."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace

from orchestra.cluster.base import Cluster, Placement
from orchestra.config.schema import AUTO
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, InputError, StorageError, TrainingError
from orchestra.nodes.facts import Footprint
from orchestra.nodes.pool import NodePool
from orchestra.preparation.input import weights_to_start_from
from orchestra.runs.journal import Journal
from orchestra.runs.progress import size as size_of
from orchestra.runs.record import RunRecord
from orchestra.runs.stopping import StopRequest
from orchestra.storage import Location
from orchestra.supervision.attempt import Attempt, Ending
from orchestra.supervision.choices import Hardware, blames_compiler, choose
from orchestra.supervision.faults import Fault
from orchestra.supervision.run_progress import RunProgress
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.failures import Kind, may_be_device
from orchestra.training.memory import may_have_run_out
from orchestra.training.messages import Plan, Stage

log = logging.getLogger(__name__)
FINISHED, STOPPED, FAILED = "finished", "stopped", "failed"
_FINAL_ERRORS = (ConfigError, InputError, TrainingError)
_NODE_FAULTS = (Kind.WORKER_DIED, Kind.HANG, Kind.DEVICE)
_ROWS_SHOWN = 64


class Supervisor:
    def __init__(
        self,
        workload: Workload,
        run: Location,
        record: RunRecord,
        cluster: Cluster,
        pool: NodePool,
        ledger: RunProgress,
        journal: Journal,
        repair: Callable[[str], None],
        sampled_micro_batches: int | None = None,
    ) -> None:
        """With `sampled_micro_batches`, a worker makes no more than so many in a step."""
        self._sampled = sampled_micro_batches
        self._workload, self._config = workload, workload.config
        self._run, self._record, self._journal = run, record, journal
        self._cluster, self._pool, self._ledger, self._repair = (
            cluster,
            pool,
            ledger,
            repair,
        )
        self._errors: set[tuple[str, int, Stage]] = set()
        self._fruitless = self._furthest = 0
        self._repaired: set[str] = set()
        self._halved_on_suspicion = False
        self._eager_trial: int | None = None
        """The step that failed when compiled, until it has been completed eagerly."""

    def supervise(self, stop: StopRequest) -> str:
        if (status := self._run_groups(stop)) == FINISHED:
            self._ledger.require_finite_end()
        return status

    def _run_groups(self, stop: StopRequest) -> str:
        while True:
            checkpoint = self._ledger.rewind()
            if self._ledger.is_complete:
                return FINISHED
            if (placement := self._pool.place(stop)) is None:
                return STOPPED
            plan = self._plan(placement, checkpoint)
            ending = Attempt(
                self._cluster,
                placement,
                plan,
                self._pool,
                self._ledger,
                stop,
                self._judge_trial,
            ).run()
            self._judge_trial()
            if isinstance(ending, Fault):
                self._cluster.require_alive()
            match ending:
                case Ending.FINISHED:
                    return FINISHED
                case Ending.STOPPED:
                    return STOPPED
                case Ending.GROWING:
                    log.info("There is room for more workers; saved at step %d", self._ledger.step)
                case Ending.UNSAVED if self._ledger.save_errors:
                    with suppress(StorageError):  # A worker may have ended in mid-write.
                        Checkpoint.remove_unfinished(self._run)
                    raise StorageError(self._ledger.save_errors[-1])
                case Fault() as fault:
                    self._respond(fault, plan, placement)

    def _judge_trial(self) -> None:
        """A step that fails eagerly too says nothing against the compiler."""
        if self._eager_trial is not None and self._ledger.step >= self._eager_trial:
            self._eager_trial, self._record.choices["compile"] = None, False
            self._record.write(self._run)

    def _plan(self, placement: Placement, checkpoint: Checkpoint | None) -> Plan:
        train, record, pool = self._config.train, self._record, self._pool
        fitting, footprint = pool.tightest_memory(placement) or (None, None)
        devices = pool.hardware(), pool.gpus(), pool.cpus_have_bf16()
        hardware = Hardware(*devices, fitting, pool.torch_version())
        share = math.ceil(train.batch_size / placement.workers)
        choices = choose(self._workload, record.steps, hardware, record.choices) | {"share": share}
        size = min(share, choices["micro_batch_size"])
        if choices != record.choices:
            if footprint and fitting:
                self._note_memory(footprint, fitting, size, share)
            record.choices = choices
            record.write(self._run)
        initial = None if checkpoint else weights_to_start_from(self._workload, record.first_step)
        plan = Plan(
            workload=self._workload,
            blocks=self._run.parent / "blocks" / record.blocks,
            run=self._run,
            steps=record.steps,
            decay_steps=record.decay_steps,
            decay_from=record.decay_from,
            micro_batch_size=size,
            eval_micro_batch_size=min(share, record.choices["eval_micro_batch_size"]),
            precision=record.choices["precision"],
            compile=record.choices["compile"] and self._eager_trial is None,
            threads=placement.threads,
            checkpoint=checkpoint.directory if checkpoint else None,
            initial_weights=initial,
            evaluated_step=self._journal.last_step("valid"),
            sampled_rows=self._sampled and min(share, self._sampled * size),
        )
        self._journal.event(
            "group_started",
            step=self._ledger.step,
            workers=placement.workers,
            device=placement.device,
            threads=plan.threads,
            precision=plan.precision,
            micro_batch_size=plan.micro_batch_size,
            compile=plan.compile,
        )
        how = plan.precision + ", compiled" * plan.compile
        log.info("Starting workers: %d on %s, %s", placement.workers, placement.device, how)
        return plan

    def _note_memory(self, footprint: Footprint, fitting: int, size: int, share: int) -> None:
        measured = {f"{name}_bytes": value for name, value in asdict(footprint).items()}
        self._journal.event("memory_measured", **measured, rows_that_fit=fitting)
        if fitting < share:
            sizes = map(size_of, (footprint.per_row, footprint.room))
            log.info("A row takes %s, and %s is free: %d rows at a time", *sizes, size)

    def _respond(self, fault: Fault, plan: Plan, placement: Placement) -> None:
        """Make ready for another group, or raise."""
        fault = self._suspect_memory(fault, plan)
        optional = plan.compile and self._config.train.compile == AUTO
        gives_up = optional and blames_compiler(fault)
        self._journal.event("fault", **fault.fields())
        if fault.kind is Kind.ERROR and not gives_up:
            self._allow_one_retry(fault)
        log.warning("%s, at step %d", fault.detail.rstrip("."), fault.step)
        block = fault.failure.block if fault.kind is Kind.DAMAGED_BLOCK and fault.failure else None
        if gives_up:
            self._eager_trial = max(fault.step, self._ledger.saved_step + 1)
            log.warning("Going on without torch.compile. train.compile=true shows the whole error.")
        elif fault.kind is Kind.OUT_OF_MEMORY:
            self._halve(fault, plan)
        elif block:
            if block in self._repaired:
                self._spend_restart(fault)
            self._cluster.release()  # Or Ray Data might find no CPU free.
            self._repair(block)
            self._repaired.add(block)
        elif fault.kind is not Kind.PREEMPTED:
            self._spend_restart(fault)
        if fault.node and fault.kind in _NODE_FAULTS and not gives_up:
            self._pool.blame(fault.node, fault.detail, certain=fault.kind is Kind.DEVICE)
        elif (
            fault.node
            and fault.kind is Kind.ERROR
            and fault.failure
            and may_be_device(fault.failure)
        ):
            self._pool.check_again([fault.node])
        elif fault.kind is Kind.NETWORK and (
            placement.device == "cuda" or fault.stage is Stage.CONNECT
        ):
            # A rank whose kernel hangs looks like those that wait for it. And a node that came
            # late has not yet tried NCCL with the others.
            self._pool.check_again(placement.nodes)
        self._journal.event("restart", step=self._ledger.saved_step, workers=placement.workers)

    def _suspect_memory(self, fault: Fault, plan: Plan) -> Fault:
        """An error that may mean too little memory is worth one halving."""
        failure, can_halve = fault.failure, _rows_in_hand(fault, plan) > 1
        if fault.kind is not Kind.ERROR or self._halved_on_suspicion or not (failure and can_halve):
            return fault
        if fault.stage is Stage.SETUP or not may_have_run_out(failure.kinds, failure.message):
            return fault
        self._halved_on_suspicion = True
        return replace(fault, kind=Kind.OUT_OF_MEMORY)

    def _allow_one_retry(self, fault: Fault) -> None:
        failure = fault.failure
        assert failure
        for final in _FINAL_ERRORS:
            if final.__name__ in failure.kinds:
                raise final(failure.message)
        key = failure.kinds[0], failure.step, failure.stage
        if key in self._errors or not self._cluster.isolated:
            rows = ", ".join(map(str, failure.rows[:_ROWS_SHOWN]))
            more = ", ... (all are in events.jsonl)" if len(failure.rows) > _ROWS_SHOWN else ""
            raise TrainingError(
                f"Rank {fault.rank} failed at step {failure.step} while {failure.stage}"
                + (", twice." if key in self._errors else ".")
                + (f" Its row ids: {rows}{more}." if rows else "")
                + f"\n{failure.traceback}"
            )
        self._errors.add(key)

    def _halve(self, fault: Fault, plan: Plan) -> None:
        evaluating, size = fault.stage is Stage.EVALUATE, _rows_in_hand(fault, plan)
        if size == 1 or (fault.failure and fault.stage is Stage.SETUP):
            when = (
                "while building the model" if fault.stage is Stage.SETUP else "at one row a worker"
            )
            raise TrainingError(
                f"Memory ran out {when}. Shorten data.length, make the model smaller, set "
                f"train.precision=bf16, or give each worker more memory. {fault.detail}"
            )
        choices, size = self._record.choices, math.ceil(size / 2)
        choices["eval_micro_batch_size"] = min(size, choices["eval_micro_batch_size"])
        if not evaluating:
            choices["micro_batch_size"] = size
        self._record.write(self._run)
        log.warning("Going on with %d rows at a time%s", size, " in evaluation" * evaluating)

    def _spend_restart(self, fault: Fault) -> None:
        if self._ledger.saved_step > self._furthest:
            self._furthest, self._fruitless = self._ledger.saved_step, 0
        self._fruitless += 1
        if self._fruitless > (limit := self._config.cluster.max_restarts):
            hint = {
                Kind.HANG: " If a step really takes that long, raise cluster.stall_timeout_s.",
            }.get(fault.kind, "")
            hint += f" See {self._run / 'ray.log'}." * self._cluster.isolated
            raise (StorageError if fault.kind is Kind.STORAGE else TrainingError)(
                f"{fault.detail.rstrip('.')}, at step {fault.step}, and cluster.max_restarts="
                f"{limit} allows no more restarts without progress.{hint} "
                "The same command resumes." + (f"\n{fault.stack}" if fault.stack else "")
            )


def _rows_in_hand(fault: Fault, plan: Plan) -> int:
    return plan.eval_micro_batch_size if fault.stage is Stage.EVALUATE else plan.micro_batch_size
