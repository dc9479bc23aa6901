"""A worker's life: say who it is, train as the driver plans, and outlive any error."""

import os
from collections.abc import Callable

import torch

from orchestra.errors import users_traceback
from orchestra.storage import cache
from orchestra.training.link import Exchange, Halting, Link
from orchestra.training.loop import train
from orchestra.training.messages import Begin, Failed, Stage, Started, kinds_of
from orchestra.training.replica import Replica


def work(
    rank: int,
    workers: int,
    device: torch.device,
    node: str,
    exchange: Exchange,
    meet: Callable[[], object] = lambda: None,
    on_quit: Callable[[], object] = lambda: None,
) -> None:
    """`meet` forms the process group, if that has not been done."""
    link = Link(rank, exchange, on_quit)
    link.send(Started(os.getpid(), node))
    try:
        plan = link.expect(Begin).plan
        link.mark(Stage.SETUP)
        cache.configure(plan.workload.config.cluster)
        meet()
        train(plan, link, Replica(plan, link, workers, device))
    except Halting:
        pass
    except (Exception, SystemExit) as error:
        link.send(_describe(error, link))
    else:
        link.close()
        return
    # Outside the handler, so that the failed step's memory is free for the rescue.
    link.stand_by()


def _describe(error: BaseException, link: Link) -> Failed:
    return Failed(
        kinds=kinds_of(error),
        message=str(error),
        traceback=users_traceback(error),
        step=link.step + (link.stage not in (Stage.EVALUATE, Stage.SAVE)),
        stage=link.stage,
        rows=[] if link.rows is None else link.rows.tolist(),
        block=getattr(error, "block", None),
    )
