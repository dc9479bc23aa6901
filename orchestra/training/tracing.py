"""`log.profile`: a torch profiler trace of chosen steps, from each rank."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.profiler import ProfilerActivity, profile

from orchestra.errors import StorageError
from orchestra.training.channel import DriverChannel
from orchestra.training.messages import Notice, Plan, Stage


class Tracer:
    def __init__(self, plan: Plan, channel: DriverChannel, device: torch.device) -> None:
        self._run, self._channel = plan.run, channel
        self._steps = set(plan.workload.config.log.profile)
        self._activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            self._activities.append(ProfilerActivity.CUDA)
        if channel.rank == 0 and (
            late := sorted(step for step in self._steps if step > plan.steps)
        ):
            channel.send(Notice(f"log.profile has {late}, but the run ends at step {plan.steps}."))

    def around(self, step: int) -> AbstractContextManager[None]:
        return self._traced(step) if step in self._steps else nullcontext()

    @contextmanager
    def _traced(self, step: int) -> Iterator[None]:
        """A trace that cannot be written costs a notice, not the run."""
        channel = self._channel
        channel.mark(Stage.SETUP)  # The profiler may take seconds to start, and to stop.
        with profile(activities=self._activities, record_shapes=True, acc_events=True) as profiler:
            yield
            channel.mark(Stage.SAVE)
        try:
            with (self._run / f"profiles/step-{step}-rank-{channel.rank}.json").staged() as path:
                profiler.export_chrome_trace(str(path))
        except (StorageError, OSError, RuntimeError) as error:
            channel.send(
                Notice(f"Rank {channel.rank} could not write its trace of step {step}. {error}")
            )
