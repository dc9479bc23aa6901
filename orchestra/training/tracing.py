"""`log.profile`: a torch profiler trace of one step, from each rank."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile

from orchestra.errors import StorageError
from orchestra.storage import Location
from orchestra.training.link import Link
from orchestra.training.messages import Notice, Stage


@contextmanager
def traced(run: Location, step: int, link: Link, device: torch.device) -> Iterator[None]:
    """A trace that cannot be written costs a notice, not the run."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    link.mark(Stage.SETUP)  # The profiler may take seconds to start, and to stop.
    with profile(activities=activities, record_shapes=True, acc_events=True) as profiler:
        yield
        link.mark(Stage.SAVE)
    try:
        with (run / f"profiles/step-{step}-rank-{link.rank}.json").staged() as path:
            profiler.export_chrome_trace(str(path))
    except (StorageError, OSError, RuntimeError) as error:
        link.send(Notice(f"Rank {link.rank} could not write its trace of step {step}. {error}"))
