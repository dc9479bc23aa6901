"""A worker's life: say who it is, train as the driver plans, and outlive any error."""

import os
from collections.abc import Callable

import torch

from orchestra.errors import users_traceback
from orchestra.storage import cache
from orchestra.training.link import Exchange, Halting, Link
from orchestra.training.loop import Loop
from orchestra.training.messages import Begin, Failed, Stage, Started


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
    loop = None
    try:
        plan = link.expect(Begin).plan
        link.mark(Stage.SETUP)
        settings = plan.workload.config.cluster
        cache.configure(settings.scratch_dir, settings.cache_gb)
        meet()
        loop = Loop(plan, link, workers, device)
        loop.run()
    except Halting:
        pass
    except (Exception, SystemExit) as error:
        link.send(_describe(error, link, loop))
    else:
        link.close()
        return
    # Outside the handler, so that the failed step's memory is free for the rescue.
    link.stand_by()


def _describe(error: BaseException, link: Link, loop: Loop | None) -> Failed:
    return Failed(
        kinds=tuple(kind.__name__ for kind in type(error).__mro__),
        message=str(error),
        traceback=users_traceback(error),
        step=link.step + (link.stage not in (Stage.EVALUATE, Stage.SAVE)),
        stage=link.stage,
        rows=loop.current.ids.tolist() if loop and loop.current else [],
        block=getattr(error, "block", None),
    )
