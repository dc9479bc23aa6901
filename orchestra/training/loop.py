"""A training job: say who it is, then step, save and evaluate as the driver plans."""

import os
import pickle
from collections.abc import Callable
from contextlib import closing

import torch

from orchestra.errors import users_traceback
from orchestra.storage import cache
from orchestra.training.channel import DriverChannel, Halting
from orchestra.training.messages import (
    Begin,
    Command,
    Evaluated,
    Failed,
    Plan,
    Report,
    Stage,
    Started,
    kinds_of,
)
from orchestra.training.process_group import join_group, listen
from orchestra.training.recorder import DATA_WAIT, SAVE_WAIT, Tracer
from orchestra.training.replica import Replica
from orchestra.training.step_file import StepFile


def work(
    rank: int,
    workers: int,
    device_type: str,
    node: str,
    send: Callable[[list[Report]], object],
    receive: Callable[[], Command],
    address: str | None = None,
) -> None:
    """Given its node's `address`, it forms the process group too."""
    device = torch.device("cuda:0" if device_type == "cuda" else "cpu")
    with closing(DriverChannel(rank, send, receive)) as channel:
        if not _completes(channel, workers, device, node, address):
            # Not in the error's handler, so that the failed step's memory is free for the rescue.
            channel.stand_by()


def _completes(
    channel: DriverChannel, workers: int, device: torch.device, node: str, address: str | None
) -> bool:
    rank = channel.rank
    try:
        channel.send(Started(os.getpid(), node, listen(address) if address and not rank else None))
        begin = channel.expect(Begin)
        channel.mark(Stage.SETUP)
        plan = pickle.loads(begin.plan) if isinstance(begin.plan, bytes) else begin.plan
        if begin.meeting:
            channel.mark(Stage.CONNECT)
            join_group(begin.meeting, rank, workers, device)
            channel.mark(Stage.SETUP)
        cache.configure(plan.workload.config.cluster)
        train(plan, channel, Replica(plan, channel, workers, device))
    except Halting:
        return False
    except (Exception, SystemExit) as error:
        channel.send(_describe(error, channel))
        return False
    return True


def _describe(error: BaseException, channel: DriverChannel) -> Failed:
    return Failed(
        kinds=kinds_of(error),
        message=str(error),
        traceback=users_traceback(error),
        step=channel.step + (channel.stage not in (Stage.EVALUATE, Stage.SAVE)),
        stage=channel.stage,
        rows=[] if channel.rows is None else channel.rows.tolist(),
        block=getattr(error, "block", None),
    )


def train(plan: Plan, channel: DriverChannel, replica: Replica) -> None:
    """Go on from the replica's step, until the plan's last or until the driver ends the run."""
    state, recorder = replica.state, replica.recorder
    # A group that ended between a step and its evaluation left this undone.
    if state.step == plan.steps:
        recorder.require_learning()
    if state.step > plan.evaluated_step and _save_and_evaluate(plan, channel, replica):
        return

    steps, tracer = range(state.step + 1, plan.steps + 1), Tracer(plan, channel, replica.device)
    with closing(replica.shares(steps)) as shares, closing(StepFile(plan.run)) as step_file:
        for step in steps:
            with tracer.around(step):
                channel.proceed(Stage.DATA)
                with recorder.meter.waiting(DATA_WAIT):
                    share = next(shares)
                replica.learn_from(share)
                channel.completed(step)
                if channel.rank == 0:
                    step_file.set(step)
            recorder.require_learning()
            if _save_and_evaluate(plan, channel, replica):
                return


def _save_and_evaluate(plan: Plan, channel: DriverChannel, replica: Replica) -> bool:
    """Do what is due after this step. True if the driver then ends the run."""
    step, saver, meter = replica.state.step, replica.saver, replica.recorder.meter
    config = plan.workload.config
    every = config.eval.every if replica.held_out_rows else None
    milestone = step == plan.steps or bool(every and step % every == 0)
    must_save = milestone or step == config.optim.step_before_decay(
        plan.decay_steps, plan.decay_from
    )
    if saver.lacks_space:
        with meter.waiting(SAVE_WAIT):
            saver.wait()
    if channel.rank == 0 and (must_save or saver.is_due()):
        with meter.waiting(SAVE_WAIT):
            saver.save()
            if must_save:  # Whatever comes next, this step is safe.
                saver.wait()
    if not milestone:
        return False
    channel.send(replica.evaluate())
    verdict = channel.expect(Evaluated)
    meter.restart(step)
    return verdict.end_run
