"""All that a checkpoint holds, kept so that it can be saved whole at any moment."""

import json
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
import torch.distributed as dist

from orchestra.blocks.trees import join_arrays, split_arrays
from orchestra.errors import ConfigError
from orchestra.storage import Bytes
from orchestra.training.channel import Halting
from orchestra.training.checkpoint import OPTIMIZER, STATE, WEIGHTS, Checkpoint
from orchestra.training.guards import Guards
from orchestra.training.optimizer import Optimizers
from orchestra.training.stock_models import STOCK_CONFIG, stock_config
from orchestra.training.tensor_files import TensorFiles
from orchestra.training.weights import load_weights, read_tensors

_RECENT_RECORDS = 256


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint's files, on the host. The next snapshot overwrites them."""

    step: int
    train_seconds: float
    files: dict[str, Bytes]


class TrainingState:
    """Between two `advancing` blocks, the weights and the kept buffers are those of `step`."""

    def __init__(self, model: torch.nn.Module, optimizer: Optimizers, device: torch.device) -> None:
        self.model, self.optimizer = model, optimizer
        self.step = 0
        self.train_seconds = 0.0
        self.guards = Guards()
        self.records: deque[dict[str, Any]] = deque(maxlen=_RECENT_RECORDS)
        """The latest journal records, which may not have reached the driver."""
        self.buffers = Buffers(model)
        self.device = device
        self._weight_files, self._moment_files = TensorFiles(WEIGHTS), TensorFiles(OPTIMIZER)
        self._lock = threading.Lock()
        self._frozen = self._torn = False
        self._updated = torch.cuda.Event() if device.type == "cuda" else None

    @contextmanager
    def advancing(self) -> Iterator[None]:
        """The only place where the state changes."""
        with self._lock:
            if self._frozen:
                raise Halting
            self._torn = True
            yield
            if self._updated:
                self._updated.record()
            self._torn = False

    def freeze(self, timeout_s: float) -> int | None:
        self._frozen = True
        if not self._lock.acquire(timeout=timeout_s):
            return None
        self._lock.release()
        return None if self._torn else self.step

    def size(self) -> int:
        """Roughly, in bytes: the weights and two moments."""
        return 3 * sum(one.nbytes for one in self.model.parameters())

    def snapshot(self) -> Snapshot:
        moments: dict[str, Any] = {}
        rest = {
            "step": self.step,
            "train_seconds": self.train_seconds,
            "guards": asdict(self.guards),
            "records": list(self.records),
            "optimizer": split_arrays(self.optimizer.state_dict(), moments, "optimizer"),
        }
        rest |= {STOCK_CONFIG: config} if (config := stock_config(self.model)) else {}
        weights = {**self.model.state_dict(), **self.buffers.kept}
        with self._copy_stream():
            files: dict[str, Bytes] = {
                **self._weight_files.fill(weights),
                **self._moment_files.fill({k: torch.as_tensor(v) for k, v in moments.items()}),
                STATE: json.dumps(rest).encode(),
            }
        return Snapshot(self.step, self.train_seconds, files)

    def restore(self, checkpoint: Checkpoint) -> None:
        rest = checkpoint.state()
        load_weights(self.model, checkpoint)
        self._load(checkpoint, rest, own_settings=False)
        self.train_seconds = rest["train_seconds"]
        self.records.extend(rest["records"])
        self.buffers.keep()

    def take_optimizer(self, checkpoint: Checkpoint) -> None:
        """Another run's moments and step, under this run's `optim.*`."""
        refusal = ConfigError(
            f"The optimiser in {checkpoint.directory} is for other parameters than this model "
            "trains. Leave out run.init_optimizer."
        )
        try:
            self._load(checkpoint, checkpoint.state(), own_settings=True)
        except (ConfigError, ValueError):
            raise refusal from None
        for part in self.optimizer.parts:
            for parameter, moments in part.state.items():
                first = moments.get("exp_avg", moments.get("momentum_buffer"))
                if first is not None and first.shape != parameter.shape:
                    raise refusal

    def _load(self, checkpoint: Checkpoint, rest: dict[str, Any], own_settings: bool) -> None:
        moments = read_tensors(checkpoint, OPTIMIZER)
        self.optimizer.load_state_dict(join_arrays(rest["optimizer"], moments), own_settings)
        self.step, known = rest["step"], {field.name for field in fields(Guards)}
        self.guards = Guards(**{k: v for k, v in rest["guards"].items() if k in known})

    def _copy_stream(self) -> AbstractContextManager[Any]:
        """In a rescue the default stream may be stuck behind an all-reduce that never ends."""
        if self._updated is None or not self._frozen:
            return nullcontext()
        # A new thread has GPU 0, which may be the broken one.
        torch.cuda.set_device(self.device)
        stream = torch.cuda.Stream(self.device)
        stream.wait_event(self._updated)
        return torch.cuda.stream(stream)


class Buffers:
    """A copy of the saved buffers as of the last completed step; a forward pass changes them."""

    def __init__(self, model: torch.nn.Module) -> None:
        saved = model.state_dict().keys()
        names = [name for name, _ in model.named_buffers(remove_duplicate=False) if name in saved]
        # By owner and name, because a module may replace its buffer with a new tensor.
        self._places = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name in names
        }
        self.kept = {name: buffer.detach().clone() for name, buffer in self._live()}

    @torch.no_grad()
    def keep(self) -> None:
        for name, buffer in self._live():
            if buffer.shape != self.kept[name].shape:
                raise ConfigError(
                    f"The buffer '{name}' changed its shape in a step, so it could not be "
                    "restored. Give it one shape, or register it with persistent=False."
                )
            self.kept[name].copy_(buffer)

    @torch.no_grad()
    def restore(self) -> None:
        for name, buffer in self._live():
            buffer.copy_(self.kept[name])

    @torch.no_grad()
    def take_from_rank_zero(self) -> None:
        by_type = defaultdict(list)
        for _, buffer in self._live():
            by_type[buffer.dtype].append(buffer)
        for buffers in by_type.values():
            flat = torch.cat([buffer.flatten() for buffer in buffers])
            dist.broadcast(flat.view(torch.uint8), 0)
            for buffer, part in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_(part.view(buffer.shape))

    def _live(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, getattr(*place)) for name, place in self._places.items())
