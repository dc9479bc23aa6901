"""A step of the user's model on one device: that it runs, what memory it takes, and its sums."""

import gc
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from orchestra.blocks.loader import Reader
from orchestra.blocks.manifest import Manifest
from orchestra.blocks.stand_ins import stand_in
from orchestra.config.schema import AUTO
from orchestra.contract.workload import Workload
from orchestra.nodes.facts import Footprint, Rehearsed
from orchestra.nodes.gather import torch_device, unpack
from orchestra.nodes.sums import misreported_sums
from orchestra.storage import Location, cache
from orchestra.training import memory
from orchestra.training.feed import Share
from orchestra.training.forward import Metrics, build_model, make_forward, where
from orchestra.training.messages import kinds_of
from orchestra.training.state import Buffers
from orchestra.training.work import largest_micro_batch

_FEWEST_ROWS = 2  # Batch normalisation refuses one.
_SAMPLED_ROWS = 256
# With so little of the memory in question, a rough figure for a row is as good as an exact one.
_SMALL_SHARE = 1 / 8
# Gradients are measured. Then come two moments and DDP's buckets; on a CPU, a checkpoint too.
_MORE_COPIES = {"cuda": 3, "cpu": 6}


def rehearse(packed: Any, blocks: Location, precision: str, name: str) -> Rehearsed:
    """As step 0 of a model that is then thrown away."""
    given, device = unpack(packed), torch_device(name)
    cache.configure(given.config.cluster)
    most = min(largest_micro_batch(given, device.type), given.config.train.batch_size)
    try:
        # Without Ray this is the very workload that will train.
        with stand_in(given) if given is packed else nullcontext(given) as workload:
            return _Trial(workload, Manifest.read(blocks), precision, device).run(most)
    finally:
        if device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()


class _Trial:
    def __init__(
        self, workload: Workload, manifest: Manifest, precision: str, device: torch.device
    ) -> None:
        self._workload, self._device = workload, device
        self._rows = _fullest_first(manifest)
        self._room = memory.free_bytes(device)
        self._model = build_model(workload, device).train()
        self._forward = make_forward(workload, device, precision)

    def run(self, most: int) -> Rehearsed:
        """Training would never take more than `most` rows at once."""
        rows, buffers, footprint = min(_FEWEST_ROWS, most), Buffers(self._model), None
        try:
            if self._workload.config.train.micro_batch_size == AUTO:
                footprint = self._footprint(rows, most)
            else:
                self._backpropagate(rows)
            return Rehearsed(footprint, self._misreported_sums(rows))
        finally:  # `Workload.model` may give the same module again.
            buffers.restore()
            self._model.zero_grad()

    def _footprint(self, rows: int, most: int) -> Footprint:
        """A line through the peaks of ever larger batches, for as long as it matters."""
        trained = [one for one in self._model.parameters() if one.requires_grad]
        for parameter in trained:  # As in every micro-batch but the first.
            parameter.grad = torch.zeros_like(parameter)
        fixed = sum(one.nbytes for one in self._model.state_dict().values())
        fixed += (1 + _MORE_COPIES[self._device.type]) * sum(one.nbytes for one in trained)
        if self._device.type != "cuda":
            fixed += psutil.Process().memory_info().rss
        peak, small = self._peak(rows), _SMALL_SHARE * (self._room - fixed)
        per_row = peak // rows
        # The first peak also has what is allocated once, so the line needs two more.
        while 2 * rows <= most and peak < small < per_row * most and rows < 4 * _FEWEST_ROWS:
            earlier, rows = peak, 2 * rows
            peak = self._peak(rows)
            per_row = (peak - earlier) // (rows // 2) if rows > 2 * _FEWEST_ROWS else peak // rows
        per_row = max(1, per_row)
        return Footprint(fixed + max(0, peak - per_row * rows), per_row, self._room)

    def _peak(self, rows: int) -> int:
        """What a forward and backward pass adds. If they do not fit, all that there is."""
        try:
            return _added_bytes(lambda: self._backpropagate(rows), self._device)
        except (MemoryError, RuntimeError) as error:
            if not memory.ran_out(kinds_of(error), str(error)):
                raise
        return self._room

    def _backpropagate(self, rows: int) -> None:
        total = self._step(torch.arange(rows))["loss"].arrays["total"]
        if isinstance(total, torch.Tensor) and total.requires_grad:
            total.backward()
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # CUDA reports errors late.

    def _step(self, places: torch.Tensor) -> Metrics:
        places = places % len(self._rows.ids)
        columns = {name: values[places] for name, values in self._rows.columns.items()}
        share = Share(self._rows.ids[places], columns)
        return self._forward(self._model, share.batch(self._device, 0, True, 0))

    def _misreported_sums(self, rows: int) -> str:
        modes = {module: module.training for module in self._model.modules()}
        self._model.eval()
        refusal = ""
        with suppress(Exception), torch.no_grad():  # The workers report a step that fails.
            refusal = misreported_sums(self._step, rows, where(self._workload.step))
        for module, mode in modes.items():
            module.training = mode
        return refusal


def _fullest_first(manifest: Manifest) -> Share:
    """Rows of the first block. A step that trims its padding needs most for the least padded."""
    rows = next(filter(None, manifest.block_rows("train")))
    ids = np.unique(np.linspace(0, rows - 1, _SAMPLED_ROWS, dtype=np.int64))
    columns = Reader(manifest, "train").gather(ids)
    filled = sum(np.count_nonzero(one.reshape(len(ids), -1), axis=1) for one in columns.values())
    order = np.argsort(-filled, kind="stable")
    ordered = {name: torch.from_numpy(values[order]) for name, values in columns.items()}
    return Share(torch.from_numpy(ids[order]), ordered)


def _added_bytes(work: Callable[[], None], device: torch.device) -> int:
    """The most that torch's allocator held during the call, over what it held before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    counter = _StorageCounter()
    with counter:
        work()
    return counter.peak


class _StorageCounter(TorchDispatchMode):
    """A CPU's allocator keeps no figures, and the resident size is too coarse for a few rows."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = self._held = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or it would import the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for storage in _storages(result) - given:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (one for one in tree_leaves(values) if isinstance(one, torch.Tensor))
    return {one.untyped_storage() for one in tensors if one.layout == torch.strided}
