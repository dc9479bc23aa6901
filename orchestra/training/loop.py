"""The training loop: step, save, evaluate."""

from contextlib import closing

from orchestra.training.link import Link
from orchestra.training.messages import Evaluated, Plan, Stage
from orchestra.training.meter import DATA_WAIT, SAVE_WAIT
from orchestra.training.odometer import Odometer
from orchestra.training.replica import Replica
from orchestra.training.tracing import Tracer


def train(plan: Plan, link: Link, replica: Replica) -> None:
    """Go on from the replica's step, until the plan's last or until the driver ends the run."""
    state, recorder = replica.state, replica.recorder
    # A group that ended between a step and its evaluation left this undone.
    if state.step == plan.steps:
        recorder.require_learning()
    if state.step > plan.evaluated_step and _save_and_evaluate(plan, link, replica):
        return

    steps, tracer = range(state.step + 1, plan.steps + 1), Tracer(plan, link, replica.device)
    with closing(replica.shares(steps)) as shares, closing(Odometer(plan.run)) as odometer:
        for step in steps:
            with tracer.around(step):
                link.proceed(Stage.DATA)
                with recorder.meter.waiting(DATA_WAIT):
                    share = next(shares)
                replica.learn_from(share)
                link.completed(step)
                if link.rank == 0:
                    odometer.set(step)
            recorder.require_learning()
            if _save_and_evaluate(plan, link, replica):
                return


def _save_and_evaluate(plan: Plan, link: Link, replica: Replica) -> bool:
    """Do what is due after this step. True if the driver then ends the run."""
    step, saver, meter = replica.state.step, replica.saver, replica.recorder.meter
    every = plan.workload.config.eval.every if replica.held_out_rows else None
    milestone = step == plan.steps or bool(every and step % every == 0)
    if saver.lacks_space:
        with meter.waiting(SAVE_WAIT):
            saver.wait()
    if link.rank == 0 and (milestone or saver.is_due()):
        with meter.waiting(SAVE_WAIT):
            saver.save()
            if milestone:  # Whatever the evaluation does, this step is safe.
                saver.wait()
    if not milestone:
        return False
    link.send(replica.evaluate())
    verdict = link.expect(Evaluated)
    meter.restart(step)
    return verdict.end_run
