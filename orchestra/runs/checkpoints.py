"""Choosing among a run's checkpoints, and clearing old ones."""

import logging
from collections.abc import Iterator

from orchestra.errors import ConfigError, InputError
from orchestra.runs.journal import Journal, Ranks, Record, ranks, read_metrics
from orchestra.runs.summary import SUMMARY, read_summary
from orchestra.storage import Location
from orchestra.training.checkpoint import Checkpoint, DamagedCheckpointError

log = logging.getLogger(__name__)


def checkpoint_to_resume(run: Location, journal: Journal) -> Checkpoint | None:
    """The newest whole one. Damaged ones are set aside, so they never push a good one out."""
    for checkpoint in reversed(Checkpoint.all_of(run)):
        try:
            checkpoint.verify()
        except DamagedCheckpointError as error:
            log.warning("%s Falling back to what came before it.", error)
            journal.event(
                "fault", kind="damaged_checkpoint", step=checkpoint.step, detail=str(error)
            )
            checkpoint.set_aside()
        else:
            return checkpoint
    return None


def checkpoint_to_load(run: Location, which: str | int) -> Checkpoint:
    """`which` is `last`, `best` or a step. This changes nothing in the run."""
    found = Checkpoint.all_of(run)
    if not found:
        raise InputError(f"{run} has no checkpoint yet. Let it train for longer.")
    if which == "last":
        return next(_readable(found), found[-1])
    step: object = which
    if which == "best":
        step = best_step(found, ranks(evaluations(run)))
        if step is None:
            raise ConfigError(
                f"{run} has no evaluated checkpoint, or only ones with a collapsed codebook, "
                "so none is best. Choose last."
            )
    for checkpoint in found:
        if str(checkpoint.step) == str(step):
            return checkpoint
    steps = ", ".join(str(checkpoint.step) for checkpoint in found)
    raise ConfigError(f"{run} has no checkpoint '{which}'. Choose last, best, or one of {steps}.")


def last_saved(run: Location) -> int:
    return max((checkpoint.step for checkpoint in Checkpoint.all_of(run)), default=0)


def prune(run: Location, keep: int, ranked: Ranks, before_decay: int | None = None) -> None:
    found = Checkpoint.all_of(run)
    kept = best_step(found, ranked), before_decay
    for checkpoint in found[:-keep]:
        if checkpoint.step not in kept:
            checkpoint.remove()


def is_whole(checkpoint: Checkpoint) -> bool:
    try:
        checkpoint.verify()
    except DamagedCheckpointError:
        return False
    return True


def _readable(found: list[Checkpoint]) -> Iterator[Checkpoint]:
    for checkpoint in reversed(found):
        try:
            checkpoint.verify(weights_only=True)
        except DamagedCheckpointError as error:
            log.warning("%s Falling back to what came before it.", error)
        else:
            yield checkpoint


def evaluations(run: Location) -> list[Record]:
    """A journal that was cut short lacks the last one, which the summary also has."""
    last = read_summary(run).get("valid") if (run / SUMMARY).exists() else None
    found = [record for record in read_metrics(run) if record["split"] == "valid"]
    return [{**last, "split": "valid"}, *found] if last else found


def evaluation_at(run: Location, step: int | None) -> Record:
    return next((one for one in reversed(evaluations(run)) if one["step"] == step), {})


def best_step(found: list[Checkpoint], ranked: Ranks) -> int | None:
    evaluated = [checkpoint.step for checkpoint in found if checkpoint.step in ranked]
    return min(evaluated, key=ranked.__getitem__, default=None)
