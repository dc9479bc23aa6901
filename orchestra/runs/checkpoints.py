"""Choosing among a run's checkpoints, and clearing old ones."""

import logging
from collections.abc import Iterator

from orchestra.errors import ConfigError, InputError
from orchestra.runs.journal import Journal, read_metrics, valid_losses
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
        step = _best_step(found, _evaluations(run))
        if step is None:
            raise ConfigError(f"{run} has no evaluated checkpoint, so none is best. Choose last.")
    for checkpoint in found:
        if str(checkpoint.step) == str(step):
            return checkpoint
    steps = ", ".join(str(checkpoint.step) for checkpoint in found)
    raise ConfigError(f"{run} has no checkpoint '{which}'. Choose last, best, or one of {steps}.")


def prune(run: Location, keep: int, losses: dict[int, float]) -> None:
    found = Checkpoint.all_of(run)
    best_step = _best_step(found, losses)
    for checkpoint in found[:-keep]:
        if checkpoint.step != best_step:
            checkpoint.remove()


def _readable(found: list[Checkpoint]) -> Iterator[Checkpoint]:
    for checkpoint in reversed(found):
        try:
            checkpoint.verify(weights_only=True)
        except DamagedCheckpointError as error:
            log.warning("%s Falling back to what came before it.", error)
        else:
            yield checkpoint


def _evaluations(run: Location) -> dict[int, float]:
    """A journal that was cut short lacks the last one, which the summary also has."""
    last = read_summary(run).get("valid") if (run / SUMMARY).exists() else None
    return valid_losses([*([{**last, "split": "valid"}] if last else []), *read_metrics(run)])


def _best_step(found: list[Checkpoint], losses: dict[int, float]) -> int | None:
    evaluated = [checkpoint.step for checkpoint in found if checkpoint.step in losses]
    return min(evaluated, key=losses.__getitem__, default=None)
