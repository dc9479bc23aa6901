"""A run's rate from start to end, and making a `wsd` run longer from before its decay."""

import copy
import logging
from contextlib import suppress

from orchestra.config.recipes import RUN_CONFIG
from orchestra.config.schema import Config, OptimSettings
from orchestra.contract.workload import Workload
from orchestra.runs.checkpoints import best_step, is_whole, last_saved
from orchestra.runs.journal import EVENTS, METRICS, Journal
from orchestra.runs.lines import stored_lines
from orchestra.runs.record import RunRecord, shorter_run
from orchestra.runs.summary import SUMMARY, summarize
from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint
from orchestra.training.schedule import rate_multiplier
from orchestra.training.step_file import reset_step_file

log = logging.getLogger(__name__)


def carry_over(record: RunRecord, config: Config, steps: int) -> None:
    """Let a command of `steps` fit a run whose decay has moved, or is about to."""
    optim = config.optim
    if record.shorter:
        optim.warmup = optim.warmup_steps(record.shorter[0])
    moves = optim.schedule == "wsd" and record.decay_steps == record.steps
    if optim.decay_steps in record.shorter or (moves and optim.decay_steps == steps):
        optim.decay_steps = None


def step_to_go_back_to(
    run: Location, record: RunRecord, workload: Workload, steps: int
) -> int | None:
    """The last step that a run of `steps` shares with this one. None if its decay stays."""
    held = workload.config.optim.step_before_decay(record.decay_steps, record.decay_from)
    if held is None or not record.decay_steps == record.steps < steps:
        return None
    if _has_own_schedule(workload, steps):
        return None
    last = last_saved(run)
    if held < last and not is_whole(Checkpoint.at(run, held)):
        log.warning(
            "The run has no checkpoint of step %d, before its decay, so it goes on from step %d "
            "with the rate that it has come to.",
            held,
            last,
        )
        return None
    return held


def lengthen(
    run: Location, record: RunRecord, config: Config, steps: int, back: int, journal: Journal
) -> None:
    """Move the decay to the new end. What came after step `back` becomes a run of its own."""
    if later := [one for one in Checkpoint.all_of(run) if one.step > back]:
        kept = _keep_shorter(run, record, later, journal)
        journal.rewind(back)
        reset_step_file(run)
        journal.event("extended", step=back, from_steps=record.steps, steps=steps, kept=kept.name)
        log.info("Going back to step %d, before the decay. The shorter run is in %s", back, kept)
    config.optim.warmup = config.optim.warmup_steps(record.steps)
    record.shorter, record.decay_steps = [*record.shorter, record.steps], steps


def _keep_shorter(
    run: Location, record: RunRecord, later: list[Checkpoint], journal: Journal
) -> Location:
    """The last checkpoint moves last, so that doing this again after a crash ends the same."""
    kept, last = shorter_run(run, record.steps), later[-1]
    journal.flush()
    record.write(kept)
    if (run / RUN_CONFIG).exists():
        (kept / RUN_CONFIG).write_bytes((run / RUN_CONFIG).read_bytes())
    (kept / METRICS).write_bytes(stored_lines(run / METRICS))
    (kept / EVENTS).write_bytes(stored_lines(run / EVENTS))
    status = "finished" if last.step == record.steps else "stopped"
    own = Journal(kept)
    own.event("ended", status=status, step=last.step)
    own.flush()
    (kept / SUMMARY).write_json(summarize(status, last.step, own.events, own.latest))
    best = best_step(later, journal.ranks)
    for checkpoint in later:
        if checkpoint.step in (best, last.step):
            checkpoint.move_to(kept)
        else:
            checkpoint.remove()
    return kept


def announce_rate(workload: Workload, record: RunRecord, step: int) -> None:
    """What the rate will do after `step`."""
    optim, steps, end = workload.config.optim, record.steps, record.decay_steps
    if step >= steps or _has_own_schedule(workload, steps):
        return
    log.info("The learning rate %s.", _course(optim, record, step))
    if optim.warmup > steps:
        log.warning(
            "optim.warmup=%d is longer than the run's %d steps, so the rate never reaches "
            "optim.lr. For a short run, set optim.warmup=0.05.",
            optim.warmup,
            steps,
        )
    if steps > end and optim.min_lr == 0 and optim.schedule != "constant":
        log.warning(
            "With optim.min_lr=0 the steps after %d change nothing. "
            "To train further, start a new run with run.init_from.",
            end,
        )


def _has_own_schedule(workload: Workload, steps: int) -> bool:
    with suppress(Exception, SystemExit):  # It may need a worker, which also reports any error.
        return copy.copy(workload).schedule(steps) is not None
    return True


def _course(optim: OptimSettings, record: RunRecord, step: int) -> str:
    steps, end = record.steps, record.decay_steps
    warmup, floor = optim.warmup_steps(end), optim.lr / 10 if optim.min_lr is None else optim.min_lr
    held = steps if optim.schedule == "constant" else optim.held_steps(end, record.decay_from)
    now = optim.lr * rate_multiplier(optim, end, max(step, held) + 1, record.decay_from)
    phases = [
        (0, warmup, f"rises to {optim.lr:g} by step"),
        (warmup, held, f"stays at {optim.lr:g} until step"),
        (held, end, f"falls from {now:.3g} to {floor:g} by step"),
        (max(held, end), steps, f"stays at its lowest, {floor:g}, until step"),
    ]
    ahead = [
        f"{what} {stop:,}" for start, stop, what in phases if max(start, step) < min(stop, steps)
    ]
    return ", then ".join(ahead)
