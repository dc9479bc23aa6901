"""A worker's part in applying a saved model: its results on some rows of blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from orchestra.blocks.loader import HostBatch, Reader, held_out_batches
from orchestra.blocks.manifest import Manifest
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError, OrchestraError, users_code
from orchestra.inference.tasks import (
    APPLIED,
    PREDICTED,
    SIMPLE,
    SIMPLE_POSITIONS,
    UNTRAINED,
    Application,
    Embedding,
    Evaluation,
)
from orchestra.inference.tuning.workload import Tuned
from orchestra.storage import Location, cache
from orchestra.training.evaluation import measure, measure_source
from orchestra.training.feed import Share, prefetch
from orchestra.training.forward import make_forward, where
from orchestra.training.memory import may_have_run_out, ran_out
from orchestra.training.messages import Measured, kinds_of
from orchestra.training.weights import saved_model, unweighted_model

T = TypeVar("T")


@dataclass
class Inference:
    """Call it with a task. The model is built at the first, in the process that runs it."""

    workload: Workload
    weights: Location
    step: int
    blocks: Location | None
    device_type: str
    threads: int
    precision: str
    batch_size: int

    def __call__(self, task: Evaluation | Embedding | Application) -> Any:
        """An error is returned, so that it keeps its class on the way to the driver."""
        try:
            cache.configure(self.workload.config.cluster)
            with users_code(f"Running the model failed, in {task}"), self._torch_settings():
                if isinstance(task, Evaluation):
                    return self._within_memory(lambda: self._evaluate(task))
                if isinstance(task, Application):
                    return self._within_memory(lambda: self._apply(task))
                return self._within_memory(lambda: self._embed(task))
        except OrchestraError as error:
            return error

    @cached_property
    def _device(self) -> torch.device:
        return torch.device("cuda:0" if self.device_type == "cuda" else "cpu")

    @cached_property
    def _model(self) -> torch.nn.Module:
        return saved_model(self.workload, self.weights, self._device)

    @cached_property
    def _untrained(self) -> torch.nn.Module:
        return unweighted_model(self.workload, self.weights, self._device).eval()

    @cached_property
    def _manifest(self) -> Manifest:
        assert self.blocks
        return Manifest.read(self.blocks)

    @cached_property
    def _first_held_out(self) -> list[int]:
        return list(accumulate(self._manifest.source_rows("valid"), initial=0))

    @cached_property
    def _readers(self) -> dict[str, Reader]:
        return {split: Reader(self._manifest, split) for split in self._manifest.blocks}

    def _evaluate(self, task: Evaluation) -> Measured:
        if task.source is None:
            return self._measure(task, 0, self.workload)
        first = self._first_held_out[task.source]
        run = partial(self._measure, task, first)
        return measure_source(self.workload, self._manifest, task.source, run)

    def _measure(self, task: Evaluation, first: int, workload: Workload) -> Measured:
        share = task.rows, task.limit, task.part, task.parts
        chunks = held_out_batches(self._readers[task.split], *share, self.batch_size, first)
        model, device = self._model, self._device
        forward = make_forward(self.workload, device, self.precision)
        with closing(prefetch(chunks, device)) as shares:
            return measure(workload, model, forward, shares, self.step, device, lambda _: None)

    def _embed(self, task: Embedding) -> dict[str, NDArray[np.float32]]:
        reader, size = self._readers["train"], self.batch_size
        groups = (np.array(task.rows[at : at + size]) for at in range(0, len(task.rows), size))
        vectors = defaultdict(list)
        chunks = ([HostBatch(rows, reader.gather(rows))] for rows in groups)
        with closing(prefetch(chunks, self._device)) as shares:
            for share in shares:
                for kind in task.kinds:
                    vectors[kind].append(self._vectors(kind, share.copy()))
        return {kind: np.concatenate(parts) for kind, parts in vectors.items()}

    def _apply(self, task: Application) -> dict[str, NDArray[Any]]:
        size, parts = self.batch_size, []
        for rows in (task.rows[at : at + size] for at in range(0, len(task.rows), size)):
            given = self._called(task.function, len(rows), self._model, rows, self._device)
            parts.append(given.to(torch.promote_types(given.dtype, torch.float32)).cpu().numpy())
        return {APPLIED: np.concatenate(parts)}

    def _vectors(self, kind: str, share: Share) -> NDArray[np.float32]:
        batch, workload = share.batch(self._device, self.step, False, 0), self.workload
        hook: Callable[..., Any] = workload.simple_features if kind == SIMPLE else workload.embed
        if isinstance(workload, Tuned):
            hook = workload.predict if kind == PREDICTED else hook
            hook = workload.flat_input if kind == SIMPLE_POSITIONS else hook
        is_simple = kind in (SIMPLE, SIMPLE_POSITIONS)
        model = [] if is_simple else [self._untrained if kind == UNTRAINED else self._model]
        return self._called(hook, len(share.ids), *model, batch).float().cpu().numpy()

    def _called(self, hook: Callable[..., Any], rows: int, *arguments: Any) -> torch.Tensor:
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)
        with torch.no_grad(), torch.autocast(self.device_type, dtype, enabled=dtype is not None):
            given = hook(*arguments)
        if not (isinstance(given, torch.Tensor) and given.ndim == 2 and given.numel()) or (
            len(given) != rows
        ):
            what = list(given.shape) if torch.is_tensor(given) else type(given).__name__
            raise ConfigError(
                f"{where(hook)} returned {what} for {rows} rows. Return a tensor of "
                "shape (rows, width); average over any positions, leaving out the padding."
            )
        return given.detach()

    def _within_memory(self, work: Callable[[], T]) -> T:
        suspected = False
        while True:
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                said = kinds_of(error), str(error)
                if not ran_out(*said):
                    if suspected or self.batch_size == 1 or not may_have_run_out(*said):
                        raise
                    suspected = True
            if self.batch_size == 1:
                raise OrchestraError(
                    "One row does not fit in a worker's memory. Set train.precision=bf16, use "
                    "shorter rows, or give each worker more memory."
                )
            self.batch_size //= 2

    @contextmanager
    def _torch_settings(self) -> Iterator[None]:
        """They are put back, since this may be the caller's own process."""
        threads, tf32 = torch.get_num_threads(), torch.backends.cudnn.allow_tf32
        torch.set_num_threads(self.threads)
        # With TF32, which kernel a batch's size selects would show in the third digit.
        torch.backends.cudnn.allow_tf32 = False
        try:
            with torch.random.fork_rng(devices=[]):
                yield
        finally:
            torch.set_num_threads(threads)
            torch.backends.cudnn.allow_tf32 = tf32
