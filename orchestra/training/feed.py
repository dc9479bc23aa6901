"""Batches made ready ahead of the step that needs them."""

import queue
import threading
from collections.abc import Generator, Iterator
from typing import NamedTuple

import torch

from orchestra.blocks.loader import HostBatch
from orchestra.contract.batch import Batch

_CHUNKS_AHEAD = 2


class Share(NamedTuple):
    """A rank's rows of one batch. The ids stay on the host, where a lost device leaves them."""

    ids: torch.Tensor
    columns: dict[str, torch.Tensor]

    def batch(
        self, device: torch.device, step: int, training: bool, key: int, rows: slice = slice(None)
    ) -> Batch:
        columns = {
            name: values[rows].to(device, non_blocking=True)
            for name, values in self.columns.items()
        }
        ids = self.ids[rows].to(device, non_blocking=True)
        return Batch(columns, ids, step=step, training=training, key=key)

    def copy(self) -> "Share":
        return Share(self.ids, {name: values.clone() for name, values in self.columns.items()})


def prefetch(
    chunks: Iterator[list[HostBatch]], device: torch.device, to_device: bool = False
) -> Generator[Share]:
    """Gather on another thread, into pinned memory when the device is a GPU.

    With `to_device` that thread also copies the columns there, while earlier steps compute.
    """
    consumer = torch.cuda.current_stream(device) if to_device and device.type == "cuda" else None
    ready: queue.Queue[list[Share] | Exception | None] = queue.Queue(_CHUNKS_AHEAD)
    closed = threading.Event()

    tensor = _pinned if device.type == "cuda" else torch.from_numpy

    def fill() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            if consumer is not None:  # For this thread only.
                torch.cuda.set_stream(torch.cuda.Stream(device))
            for chunk in chunks:
                shares = [
                    Share(tensor(b.ids), {k: tensor(v) for k, v in b.columns.items()})
                    for b in chunk
                ]
                ready.put(shares if consumer is None else _uploaded(shares, consumer))
                if closed.is_set():
                    return
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=fill, name="orchestra-prefetch", daemon=True).start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield from item
    finally:
        closed.set()
        while not ready.empty():
            ready.get()


def _pinned(array: object) -> torch.Tensor:
    return torch.from_numpy(array).pin_memory()


def _uploaded(shares: list[Share], consumer: torch.cuda.Stream) -> list[Share]:
    """Copy on the calling thread's stream, and wait for it, so that the consumer need not."""

    def upload(values: torch.Tensor) -> torch.Tensor:
        copy = values.to(consumer.device, non_blocking=True)
        copy.record_stream(consumer)  # Or a later copy could reuse memory that is still being read.
        return copy

    copies = [Share(s.ids, {k: upload(v) for k, v in s.columns.items()}) for s in shares]
    torch.cuda.current_stream().synchronize()
    return copies
