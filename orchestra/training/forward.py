"""Calling `Workload.step`: precision, compilation, seeds, and checks on what it returns."""

import inspect
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from orchestra.contract.batch import Batch
from orchestra.contract.metrics import Mean, MetricState
from orchestra.contract.workload import Workload
from orchestra.errors import ConfigError

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_RESERVED_NAMES = {"step", "split", "time", "rows", "baselines"}

Metrics = Mapping[str, MetricState]
Forward = Callable[[torch.nn.Module, Batch], Metrics]


def build_model(workload: Workload, device: torch.device) -> torch.nn.Module:
    reseed(workload.config.run.seed, device)
    model = workload.model(workload.dataset)
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(
            f"{where(workload.model)} returned {type(model).__name__}. Return a torch.nn.Module."
        )
    return model.to(device)


def make_forward(
    workload: Workload, device: torch.device, precision: str, compiled: bool = False
) -> Forward:
    step: Forward = torch.compile(workload.step) if compiled else workload.step
    dtype = _AUTOCAST.get(precision)

    def forward(model: torch.nn.Module, batch: Batch) -> Metrics:
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            metrics = step(model, batch)
        require_states(metrics, workload.step)
        loss = metrics.get("loss")
        if not isinstance(loss, Mean) or any(np.ndim(part) for part in loss.arrays.values()):
            raise ConfigError(
                f"{where(workload.step)} returned no usable 'loss'. Return "
                "{'loss': orchestra.Mean(total, count)}: the sum over targets and their number, "
                "each a single value."
            )
        return metrics

    return forward


def require_states(metrics: Any, method: Callable[..., Any]) -> None:
    if not isinstance(metrics, Mapping):
        raise ConfigError(
            f"{where(method)} returned {type(metrics).__name__}. "
            "Return a dict such as {'loss': orchestra.Mean(total, count)}."
        )
    for name, state in metrics.items():
        if not isinstance(state, MetricState):
            raise ConfigError(
                f"{where(method)} returned a bare {type(state).__name__} for '{name}', which "
                "cannot be merged across workers. Wrap it: orchestra.Mean(total, count)."
            )
        if name in _RESERVED_NAMES:
            raise ConfigError(
                f"{where(method)} returned a metric called '{name}', "
                "which the journal uses. Rename it."
            )


def where(method: Callable[..., Any]) -> str:
    """A method's name, file and line."""
    with suppress(AttributeError):
        code = inspect.unwrap(method).__code__
        return f"{method.__qualname__} ({code.co_filename}, line {code.co_firstlineno})"
    return repr(method)


def reseed(seed: int, device: torch.device) -> None:
    """Cheaper than `torch.manual_seed`, which visits every kind of device."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
